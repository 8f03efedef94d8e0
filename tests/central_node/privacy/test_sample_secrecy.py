"""Nothing that a subnode can receive depends on other subnodes' Poisson draws."""

import numpy as np
import pytest

from cellfed_core.privacy import secure_random
from cellfed_core.privacy.budget import PrivacyBudget
from cellfed_core.protocol import pb
from central_node.selection import private as sampling
from tests.central_node.privacy.runs import SMALL_ECHO, RecordingCluster

ROUND_COUNT = 5
SETTINGS = SMALL_ECHO | {
    "rounds": ROUND_COUNT,
    "privacy.epsilon": 8,
    "federation.subnodes": 4,
    "federation.measure_every": 1,
    "federation.groups": "cell",
    "radio.cells": 2,
    "radio.speed_spread": 1,
    "selection.policy": "random",
    "selection.fraction": 0.25,
}


@pytest.mark.parametrize(
    "downlink",
    [
        {"downlink.compression": "topk"},
        pytest.param({"downlink.form": "difference", "downlink.compression": "int8"}, marks=pytest.mark.thorough),
    ],
    ids=["topk", "int8 differences"],
)
def test_received_messages_do_not_depend_on_other_subnodes_draws(tmp_path, monkeypatch, downlink):
    def release_fixed_sum(self, total, *arguments, **fields):
        return np.random.default_rng(self.progress.round).normal(size=len(total))

    def record_observations(others_are_sampled):
        draws = iter([[local_draw, *[1 - others_are_sampled] * 3] for local_draw in (0, 1, 0, 0, 1)])
        monkeypatch.setattr(secure_random, "draw_uniform", lambda count: np.array(next(draws)))
        cluster = RecordingCluster(tmp_path / str(others_are_sampled), "echo", SETTINGS | downlink)
        result = cluster.run()
        assert len(cluster.list_uploads()) == 3 + 3 * ROUND_COUNT * others_are_sampled
        messages = [
            (message.header, bytes(message.payload))
            for subnode, message in cluster.sent
            if subnode == "ue-001" and not isinstance(message.body, pb.ResourceConfiguration)
        ]
        published = [
            (record["round"], record["message"], record["destinations"])
            for record in result.trace()
            if record["mode"] in ("multicast", "broadcast")
        ]
        return messages, published, planned_lengths_s[-ROUND_COUNT:]

    def record_plan(*arguments):
        plan = create_plan(*arguments)
        planned_lengths_s.append(plan.length_s)
        return plan

    planned_lengths_s, create_plan = [], sampling.PoissonPlanner.plan_round
    monkeypatch.setattr(sampling.PoissonPlanner, "plan_round", record_plan)
    monkeypatch.setattr(PrivacyBudget, "release_noisy_sum", release_fixed_sum)
    assert record_observations(others_are_sampled=False) == record_observations(others_are_sampled=True)
