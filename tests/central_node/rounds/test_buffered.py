"""Buffered timing: scheduling, the weight of stale uploads, and the state preserved across restarts."""

import asyncio
import itertools
import random

import numpy as np
import pytest
from safetensors.numpy import load_file

import cellfed
from ai_mgmt_node.aggregation.outliers import DecodedUpload
from ai_mgmt_node.aggregation.staleness import rebase_stale_upload
from cellfed_core.protocol import pb
from cellfed_core.protocol.layout import PartLayout
from tests.cluster import LINEAR, Cluster, make_linear_data, read_model_bytes

BUFFERED = {"federation.timing": "buffered"}
ECHO = BUFFERED | {"model.megabytes": 0.001, "federation.subnodes": 8, "radio": {"speed_spread": 100}}
SLOPES = {"a": 1, "b": 1, "c": 1, "d": 1, "y": -1, "z": -1}


def iterate_staleness(result):
    for record in result.trace("Aggregation"):
        staleness = record["fields"].get("staleness", itertools.repeat(0))
        yield dict(zip(record["destinations"], staleness, strict=False))


@pytest.mark.parametrize("method", ["fedavgm", "adaptive"])
def test_full_buffer_equals_synchronous_timing(method):
    settings = {"rounds": 5, "federation.method": method, "federation.server_momentum": 0.5, "radio.speed_spread": 1}
    settings |= {"tests.every": 2 * (method == "adaptive"), "radio.samples_per_s": 1000}
    synchronous, buffered = (
        cellfed.simulate(LINEAR, data=make_linear_data(SLOPES), set=settings | timing)
        for timing in ({}, BUFFERED | {"federation.buffer": 6})
    )
    assert read_model_bytes(buffered.path) == read_model_bytes(synchronous.path)
    assert buffered.summary["emulated_s"] == pytest.approx(synchronous.summary["emulated_s"], rel=0.01)


def test_stale_update_is_weighted_and_added_to_the_current_model(tmp_path):
    """Each update is 1. The fast subnode uploads after 1, 2 and 3 s, and the slow one after 3.5 s."""

    @cellfed.method
    class PlusOne(cellfed.Method):
        def train(self, local, received):
            local.fit(received["model"])
            return {"model": received["model"] + 1}

    (tmp_path / "rates.csv").write_text(
        "subnode,uplink_gbps,downlink_gbps,samples_per_s\nue-001,9,9,70\nue-002,9,9,20\n"
    )
    settings = ECHO | {"federation.subnodes": 2, "federation.buffer": 1, "federation.method": "plusone"}
    settings |= {"radio.rate_table": str(tmp_path / "rates.csv"), "training.iterations": 70}
    three_round_run, four_round_run = (cellfed.simulate("echo", set=settings | {"rounds": rounds}) for rounds in (3, 4))
    del cellfed.method.entries["plusone"]
    assert list(iterate_staleness(four_round_run)) == [{"ue-001": 0}] * 3 + [{"ue-002": 3}]
    assert [row["emulated_s"] for row in four_round_run.rounds] == pytest.approx([1, 2, 3, 3.5], abs=1e-3)
    before, after = (load_file(result.directory.get_model_path(None)) for result in (three_round_run, four_round_run))
    name = max(after, key=lambda name: after[name].size)
    np.testing.assert_allclose(after[name] - before[name], 0.5, atol=1e-5)


def test_staleness_does_not_change_buffers_or_personalized_model():
    specs = [pb.TensorSpec(name=name, dtype="float32", shape=[1], buffer=name == "mean") for name in ("w", "mean")]

    def make_bundles(value):
        layout = {pb.PART_WHOLE: PartLayout(pb.TensorList(tensors=specs))}
        return dict.fromkeys(("model", "own"), cellfed.Weights(layout, {pb.PART_WHOLE: np.full(2, value, "f4")}))

    rebased = rebase_stale_upload(
        DecodedUpload(pb.LocalModelRelay(), make_bundles(5), make_bundles(1), 4.0, 0.0), make_bundles(10), staleness=3
    )
    values = {name: bundle.vectors[pb.PART_WHOLE].tolist() for name, bundle in rebased.bundles.items()}
    assert values == {"model": [10 + 4 / 2, 5], "own": [5, 5]}


def test_test_period_scales_with_rounds_per_pass():
    settings = BUFFERED | {"rounds": 14, "federation.buffer": 2, "tests.every": 2, "radio.speed_spread": 1}
    result = cellfed.simulate(LINEAR, data=make_linear_data(SLOPES), set=settings)
    assert next(result.trace("TestSignalling"))["round"] == 2 * 3 + 1


@pytest.mark.parametrize("max_staleness", [0, 3])
def test_round_waits_for_upload_at_max_staleness(max_staleness):
    result = cellfed.simulate("echo", set=ECHO | {"rounds": 20, "federation.max_staleness": max_staleness})
    rounds = list(iterate_staleness(result))
    assert max(max(staleness_by_id.values()) for staleness_by_id in rounds) == max_staleness and min(
        map(len, rounds)
    ) == (2 if max_staleness else 8)
    assert all(subnode["rounds_selected"] >= 20 // (max_staleness + 1) for subnode in result.subnodes)


@pytest.mark.parametrize("policy", ["all", "paoi", "joint"])
def test_block_is_reserved_from_instruction_until_upload(policy):
    radio = {"resource_blocks": 4, "packet_errors": True, "waterfall_db": 10, "speed_spread": 100}
    result = cellfed.simulate("echo", set=ECHO | {"rounds": 25, "radio": radio, "selection.policy": policy})
    granted_blocks, max_granted_count = {}, 0
    for record in result.trace():
        if record["message"] == "TrainingInstruction" and "resource_block" in record["fields"]:
            (subnode,), block = record["destinations"], record["fields"]["resource_block"]
            assert subnode not in granted_blocks and block not in granted_blocks.values() and block < 4
            granted_blocks[subnode], max_granted_count = block, max(max_granted_count, len(granted_blocks) + 1)
        elif record["message"] == "UploadLost":
            del granted_blocks[record["destinations"][0]]
        elif record["message"] == "LocalModelUpload" and not record.get("lost"):
            del granted_blocks[record["source"]]
    assert max_granted_count == 4 and any(
        any(staleness_by_id.values()) for staleness_by_id in iterate_staleness(result)
    )


@pytest.mark.parametrize("radio", [{"radio.speed_spread": 30}, {}], ids=["radio", "no radio"])
def test_subnodes_attach_individualize_and_leave(radio):
    events = [{"round": 9, "subnode": "y", "action": "attach"}, {"round": 20, "subnode": "d", "action": "leave"}]
    settings = BUFFERED | radio | {"rounds": 60, "tests.every": 4, "events": events, "training.epochs": 2}
    settings |= {"attach.catch_up_cap": 4}
    data = make_linear_data(SLOPES) | make_linear_data({"c": 1}, row_count=600)
    result = cellfed.simulate(LINEAR, data=data, set=settings)
    assert [result.summary["subnodes"][subnode_id]["type"] for subnode_id in "yz"] == ["individualized"] * 2
    assert result.summary["metric"]["worst"] < 0.5 and any(
        any(staleness_by_id.values()) for staleness_by_id in iterate_staleness(result)
    )


@pytest.mark.parametrize("method", ["adaptive", pytest.param("ditto", marks=pytest.mark.slow)])
def test_restarts_preserve_uploads_in_flight(method, tmp_path):
    settings = BUFFERED | {"rounds": 24, "federation.method": method, "federation.server_momentum": 0.5}
    settings |= {"uplink.compression": "topk", "uplink.keep": 0.7, "tests.every": 3 * (method == "adaptive")}
    settings |= {"radio": {"resource_blocks": 5, "packet_errors": True, "waterfall_db": 8, "samples_per_s": 1000}}
    baseline, rng = Cluster(tmp_path / "calm", LINEAR, settings, make_linear_data(SLOPES)).run(), random.Random(0)

    async def crash_nodes(cluster):
        for node in ["central", "manager"] * 3:
            await asyncio.sleep(0.2 + rng.random() * baseline.summary["emulated_s"] / 6)
            if cluster.directory.summary.exists():
                break
            await cluster.crash_node(node)
            getattr(cluster, f"start_{node}")()

    restarted = Cluster(tmp_path / "disturbed", LINEAR, settings, make_linear_data(SLOPES)).run(crash_nodes)
    assert len(list(restarted.trace("Resumed"))) >= 4 and any(
        any(staleness_by_id.values()) for staleness_by_id in iterate_staleness(baseline)
    )
    assert read_model_bytes(restarted.path) == read_model_bytes(baseline.path)
