"""Under `privacy.epsilon`, nothing that a subnode can receive depends on another subnode's losses, tests or type."""

import numpy as np
import pytest

import cellfed
from cellfed_core.privacy import secure_random
from cellfed_core.protocol import pb
from central_node.link.publisher import Publisher
from subnode.client.node import Subnode
from tests.central_node.privacy.runs import zero_subnode_terms

CHANGED_SUBNODE = "a"
SETTINGS = {
    "privacy.epsilon": 400,
    "rounds": 9,
    "training.iterations": 4,
    "model.structure": "mlp",
    "model.hidden": [4],
    "tests.every": 3,
    "tests.min_rounds": 1,
    "tests.standard_errors": 0,
    "tests.anomaly_factor": 1.001,
    "federation.groups": "cell",
    "radio.cells": 2,
    "selection.policy": "paoi",
    "radio.resource_blocks": 3,
}
CASES = {
    "groups": {},
    "differences": {"downlink.form": "difference", "downlink.compression": "int8"},
    "piggybacked": {"tests.configured": True, "downlink.compression": "topk", "downlink.form": "difference"},
    "silent": {"tests.result": "silent", "radio.resource_blocks": 6},
    "staged": {"tests.rule": "threshold_then_compare", "tests.threshold": 1.0},
    "packet errors": {"radio.packet_errors": True, "radio.broadcast_loss": 0.3, "selection.policy": "random"},
}


def make_rows(rng, slope, row_count):
    features = rng.normal(size=(row_count, 2)).astype("float32")
    return features, slope * features[:, :1]


def observe_run(settings, changed_rows):
    """Simulate with fixed noisy sums. Return the messages visible to other subnodes, and CHANGED_SUBNODE's
    decisions.
    """
    original_handle, original_publish = (
        Subnode._handle_message,
        Publisher._publish_message,
    )
    rng, messages, published = np.random.default_rng(0), {}, []

    async def record_message(self, connection, message):
        await original_handle(self, connection, message)
        if self.id != CHANGED_SUBNODE and not isinstance(message.body, pb.ResourceConfiguration):
            content = message.body.SerializeToString(deterministic=True), bytes(message.payload)
            messages.setdefault(self.id, []).append((type(message.body).__name__, *content))

    async def record_publication(self, channel, sessions, message, step, group):
        if channel:
            published.append((group, message.body.SerializeToString(deterministic=True), bytes(message.payload)))
        await original_publish(self, channel, sessions, message, step, group)

    data = {name: make_rows(rng, 1, 60) for name in "bcdef"} | {CHANGED_SUBNODE: changed_rows}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(secure_random, "draw_normal", rng.standard_normal)
        zero_subnode_terms(patch, CHANGED_SUBNODE)
        patch.setattr(Subnode, "_handle_message", record_message)
        patch.setattr(Publisher, "_publish_message", record_publication)
        result = cellfed.simulate(data=data, set=SETTINGS | settings)
    decisions = [
        (record["round"], record["fields"]["trigger"], record["fields"]["type"])
        for record in result.trace("TypeDecision")
        if record["destinations"] == [CHANGED_SUBNODE]
    ]
    return (messages, published), decisions


@pytest.mark.parametrize(
    "case", [pytest.param(name, marks=() if name == "groups" else pytest.mark.thorough) for name in CASES]
)
def test_anomalies_and_types_do_not_reach_other_subnodes(case):
    rng = np.random.default_rng(1)
    expected, similar_decisions = observe_run(CASES[case], make_rows(rng, 1, 60))
    observed, opposite_decisions = observe_run(CASES[case], make_rows(rng, -1, 200))
    assert similar_decisions != opposite_decisions
    assert "anomaly" in [trigger for _, trigger, _ in similar_decisions + opposite_decisions]
    assert observed == expected
