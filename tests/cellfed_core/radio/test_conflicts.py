import pytest

import cellfed

ANALOG, BUFFERED = {"uplink.access": "analog", "radio": {}}, {"federation.timing": "buffered"}


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"uplink.access": "analog"}, r"needs a \[radio\]"),
        (ANALOG | BUFFERED, "analog.*fixed before the uploads.*buffered"),
        (ANALOG | {"uplink.compression": "topk"}, "analog.*uplink.compression"),
        (ANALOG | {"radio.packet_errors": True}, "radio.packet_errors.*analog"),
        (ANALOG | {"radio.rate_table": "rates.csv"}, "analog.*radio.rate_table"),
        (ANALOG | {"federation.method": "fedamp"}, "'fedamp' needs individual uploads.*analog"),
        (ANALOG | {"federation.aggregator": "median"}, "'median' needs individual uploads"),
        (BUFFERED | {"federation.buffer": 3, "radio.resource_blocks": 2}, "buffer exceeds radio.resource_blocks"),
        (BUFFERED | {"federation.buffer": 999}, "federation.buffer is 999"),
        (BUFFERED | {"federation.buffer": 1, "federation.quorum": 2}, "quorum exceeds federation.buffer"),
        ({"selection.policy": "joint"}, r"'joint'.*needs a \[radio\]"),
        ({"radio.selective_blocks": True}, "selective_blocks needs resource_blocks"),
        ({"radio.packet_errors": True, "radio.resource_blocks": 999}, "at most 275"),
        ({"radio.packet_errors": True, "radio.rate_table": "rates.csv"}, "packet_errors.*rate_table"),
        ({"radio.drive_test": "log.csv", "radio.cells": 2}, "drive_test.*cells"),
    ],
)
def test_conflicting_settings_are_rejected_by_name_before_the_run(settings, expected_message, tmp_path):
    with pytest.raises(cellfed.CellfedError, match=expected_message):
        cellfed.simulate("echo", set=settings, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
