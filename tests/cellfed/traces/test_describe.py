"""Tests of the one-line message summaries in the ladder diagram."""

import pytest

from cellfed.traces.describe import describe_record

DELIVERY, UPLOAD, INSTRUCTION = "FederatedModelDelivery", "LocalModelUpload", "TrainingInstruction"


@pytest.mark.parametrize(
    ("message", "fields", "expected_summary"),
    [
        (DELIVERY, {"type": "MODEL_TYPE_GLOBAL", "header": {"version": 3}}, "global v3"),
        (DELIVERY, {"type": "MODEL_TYPE_GLOBAL", "header": {"version": 3, "name": "cluster2"}}, "cluster2 v3"),
        (DELIVERY, {"header": {"version": 3, "name": "own"}}, "individualized v3"),
        (DELIVERY, {"header": {"version": 3, "name": "trial_own"}}, "trial (own) v3"),
        (DELIVERY, {"header": {"version": 3, "name": "trial_own"}}, "trial (own) v3"),
        (
            UPLOAD,
            {"sample_count": 9, "steps": 1, "parts": [{}, {"name": "control"}]},
            "9 samples, 1 step, model + control",
        ),
        (UPLOAD, {"sample_count": 9, "failure": "ValueError: no"}, "failed: ValueError: no"),
        (
            INSTRUCTION,
            {"type": "MODEL_TYPE_LOCAL", "version": 4, "parameters": {}, "acknowledged_round": 2},
            "local v4, no training, acknowledges round 2",
        ),
    ],
)
def test_message_summary_describes_payload(message, fields, expected_summary):
    assert describe_record({"message": message, "fields": fields}) == expected_summary
