"""What the trace and `explain` say about refused joins, interruptions, overruled tests and majority votes."""

import threading

import pytest

import cellfed
from cellfed.runtime import simulator
from cellfed.traces.explain import explain_subnode
from cellfed.traces.trace_index import TraceIndex
from cellfed.viewer.learning import MAX_GAP, build_global_curve
from cellfed.viewer.run_view import RunView
from cellfed_core.coordination.loop import RoundLoop
from cellfed_core.protocol import pb
from cellfed_core.protocol.framing import FramedMessage
from cellfed_core.storage.run_directory import RunDirectory
from tests.cellfed.traces.test_explain import create_run_with_event
from tests.cluster import Cluster, read_trace_records


def explain_as_text(run_directory, subnode, round_number):
    answers = explain_subnode(TraceIndex(run_directory), subnode, round_number)
    return " ".join(reason for answer in answers for reason in answer.reasons)


def test_a_refused_join_is_traced_without_adding_a_subnode(tmp_path):
    cluster = Cluster(tmp_path, settings={"rounds": 30, "federation.subnodes": 2, "model.megabytes": 0.01})

    async def join_with_old_protocol(_):
        await cluster.wait_for_round(2)
        link = await cluster.create_connector("central")()
        await link.send(FramedMessage.from_body(pb.JoinRequest(subnode="outdated", protocol_version=999)))
        assert isinstance((await link.receive_message()).body, pb.Refusal)

    result = cluster.run(join_with_old_protocol)
    (record,) = result.trace("JoinRefused")
    assert record["fields"]["subnode"] == "outdated" and "999" in record["fields"]["reason"]
    assert len(TraceIndex(result.directory).subnodes) == 2


@pytest.mark.parametrize("central_node_count", [1, 2])
def test_an_interruption_is_not_traced_as_departures(central_node_count, tmp_path, monkeypatch):
    run_round, is_interrupted = RoundLoop._run_round, threading.Event()

    async def signal_third_round(loop):
        if loop.progress.finished_rounds == 2:
            is_interrupted.set()
        await run_round(loop)

    def interrupt_in_third_round(_):
        assert is_interrupted.wait(60)
        raise KeyboardInterrupt

    monkeypatch.setattr(RoundLoop, "_run_round", signal_third_round)
    monkeypatch.setattr(simulator, "wait_for_first_future", interrupt_in_third_round)
    settings = {"rounds": 10**6, "federation.subnodes": 4, "federation.central_nodes": central_node_count}
    with pytest.raises(KeyboardInterrupt):
        cellfed.simulate("echo", set=settings, out=tmp_path / "run")
    directory = RunDirectory(tmp_path / "run")
    assert not {record["message"] for record in read_trace_records(directory.path)} & {"Left", "CellLost"}
    assert [subnode["is_member"] for subnode in RunView(directory).build_overview()["subnodes"]] == [True] * 4


@pytest.mark.parametrize(("pooled_gain", "model_type"), [(-0.1, "global"), (0.1, "individualized")])
def test_explanation_says_when_the_pooled_gain_overrules_the_losses(pooled_gain, model_type, tmp_path):
    fields = {"rule": "compare", "previous": "global", "type": model_type, "margin": 0.02, "pooled_gain": pooled_gain}
    result = {"global_loss": 2.0, "individualized_loss": 1.5, "gain": 0.25}
    text = explain_as_text(
        create_run_with_event(tmp_path, "TypeDecision", "S703", ["a"], **fields, result=result), "a", 1
    )
    assert ("favoured the individualized model, but the pooled gain overruled" in text) == (model_type == "global")


@pytest.mark.parametrize(("aggregator", "expected_rule"), [("mean", "by a majority vote"), ("median", "by median")])
def test_explanation_names_the_majority_vote_unless_an_aggregator_replaces_it(aggregator, expected_rule):
    settings = {"rounds": 2, "federation.subnodes": 3, "model.megabytes": 0.01, "uplink.compression": "sign"}
    result = cellfed.simulate("echo", set=settings | {"federation.aggregator": aggregator})
    assert expected_rule in explain_as_text(result.directory, "ue-001", 2)


def test_global_curve_is_interrupted_where_only_other_models_were_measured():
    last_round = MAX_GAP + 7
    global_means = {1: 7.0, 6: 5.0, last_round: 2.0}
    rows = [
        {"round": number, "mean": 1, "global_mean": global_means.get(number)} for number in range(1, last_round + 1)
    ]
    assert build_global_curve(rows) == [(2, 7.0), (7, 5.0), (8, None), (last_round + 1, 2.0)]
