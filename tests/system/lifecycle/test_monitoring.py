"""Arriving rows, drift reports, retraining and replay, in whole runs."""

import asyncio

import numpy as np
import pytest

import cellfed
from cellfed.scenarios import load_scenario
from cellfed.traces.explain import explain_subnode
from cellfed.traces.trace_index import TraceIndex
from cellfed_core.config.loading import format_scenario
from cellfed_core.errors import CellfedError
from subnode.client import row_sources
from tests.cellfed.runtime.commands import CommandProcess, RunProcess
from tests.cluster import Cluster, read_model_bytes

MOVE = {"round": 12, "subnode": "*", "action": "move", "surroundings": "c"}
STREAM = {
    "rounds": 8,
    "data": {"source": "clusters", "task": "regression", "generated": {"rows": 300, "rows_per_round": 60}},
    "model": {"hidden": [16]},
    "federation": {"subnodes": 2, "method": "local"},
    "training": {"iterations": 15},
    "lifecycle": {"enabled": True, "retraining_rounds": 4, "growth_factor": 1.2, "last_round": 22},
    "events": [MOVE | {"subnode": "ue-002"}],
}
TABLE = {
    "rounds": 4,
    "data": {"task": "regression", "features": ["x"], "targets": ["y"], "subnode_by": "site", "split": "random"},
    "model": {"structure": "svm"},
    "federation": {"method": "fedavg", "server_momentum": 0},
    "training": {"iterations": 10, "learning_rate": 0.2},
    "lifecycle": {"retraining_rounds": 4},
}


def format_rows(row_count, slope=1.0, month=1, offset=0.0, is_labelled=True):
    rng = np.random.default_rng([row_count, month])
    lines = []
    for site in "ab":
        for x in rng.normal(offset, 1, row_count):
            lines.append(f"{site},{month},{x},{slope * x + rng.normal(0, 0.1) if is_labelled else ''}\n")
    return "".join(lines)


def list_rounds(result, message, node=None):
    return [record["round"] for record in result.trace(message, node=node)]


@pytest.fixture(scope="module")
def drift_run(tmp_path_factory):
    return cellfed.simulate(STREAM, out=tmp_path_factory.mktemp("drift") / "run")


def test_drift_is_reported_at_once_and_only_that_subnode_is_retrained(drift_run):
    assert [(record["source"], record["round"]) for record in drift_run.trace("DriftReport")] == [("ue-002", 12)]
    assert list_rounds(drift_run, "LocalTraining", "ue-001") == list(range(1, 9))
    assert list_rounds(drift_run, "LocalTraining", "ue-002")[8:12] == [12, 13, 14, 15]
    worst_errors = {row["round"]: row["worst"] for row in drift_run.rounds}
    assert worst_errors[22] < 0.6 * worst_errors[12]
    assert [row["selected"] for row in drift_run.rounds[7:12]] == [2, 0, 0, 0, 1]


def test_explanation_covers_drift_retraining_and_idling(drift_run):
    def get_verdicts(subnode, round_number):
        answers = explain_subnode(TraceIndex(drift_run.directory), subnode, round_number)
        return {answer.topic: answer.verdict for answer in answers}

    assert get_verdicts("ue-002", 12)["Monitoring"] == "Drift, with 60 new rows."
    assert get_verdicts("ue-002", 14)["Retraining"] == "In round 12 it reported drift."
    assert get_verdicts("ue-001", 14)["Selection"] == get_verdicts("ue-002", 10)["Selection"] == "Idle."


def test_resumed_run_equals_an_uninterrupted_one(drift_run, tmp_path):
    cellfed.simulate(STREAM, set={"lifecycle.last_round": 13}, out=tmp_path / "run")
    resumed = cellfed.simulate(STREAM, set={"lifecycle.last_round": 22}, out=tmp_path / "run", resume=True)
    assert resumed.summary["lifecycle"] == drift_run.summary["lifecycle"]
    assert read_model_bytes(resumed.directory.path) == read_model_bytes(drift_run.directory.path)


def test_replay_scores_each_period_before_training_on_it(tmp_path):
    months = [format_rows(100), format_rows(100, -1, month=2), format_rows(100, -1, month=3)]
    (tmp_path / "rows.csv").write_text("site,month,x,y\n" + "".join(reversed(months)))
    settings = {"data.path": str(tmp_path / "rows.csv"), "data.replay_by": "month"}
    scores = {}
    for is_enabled in (False, True):
        result = cellfed.simulate(
            TABLE, set=settings | {"lifecycle.enabled": is_enabled}, out=tmp_path / f"{is_enabled}"
        )
        scores[is_enabled] = [record["fields"]["mean"] for record in result.trace("PrequentialScore")]
        assert result.summary["stopped_by"] == "replay"
        assert result.summary["lifecycle"]["prequential_mean"] == pytest.approx(np.mean(scores[is_enabled]))
    assert scores[False] == pytest.approx([2, 2], rel=0.3)
    assert scores[True] == [pytest.approx(2, rel=0.3), pytest.approx(0.1, rel=0.5)]


@pytest.mark.parametrize("is_enabled", [False, True])
def test_appended_rows_are_loaded_once_their_line_is_complete(tmp_path, is_enabled):
    path = tmp_path / "rows.csv"
    path.write_text("site,month,x,y\n" + format_rows(100))

    async def append_rows(cluster):
        async def append_and_count(text, round_number):
            with path.open("a") as file:
                file.write(text)
            await cluster.wait_for_round(round_number)
            return sum(cluster.central.get_status()["subnodes"]["a"][f"{part}_rows"] for part in ("training", "test"))

        await cluster.wait_for_round(2)
        assert await append_and_count(format_rows(20, month=2) + "a,2,0.5,0", 5) == 120
        assert await append_and_count(".51\n", 8) == 121
        assert await append_and_count(format_rows(50, month=3), 11) == 150

    settings = {"data.path": str(path), "data.retention_rows": 150, "data.validation_share": 0, "rounds": 12}
    cluster = Cluster(tmp_path, TABLE, settings | {"lifecycle.enabled": is_enabled})
    cluster.run(lambda cluster: run_with_file_scans(cluster, append_rows), start=[])


async def run_with_file_scans(cluster, during):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(row_sources, "SCAN_INTERVAL_S", 1e-6)
        for subnode in "ab":
            cluster.start_subnode(subnode, source=None)
        await during(cluster)
        await asyncio.wait([cluster.training])


def test_unlabelled_rows_reveal_a_shift_of_the_inputs(tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text("site,month,x,y\n" + format_rows(100))

    async def append_rows(cluster):
        for round_number, offset in ((2, 0), (5, 3)):
            await cluster.wait_for_round(round_number)
            with path.open("a") as file:
                file.write(format_rows(40, month=round_number, offset=offset, is_labelled=False))

    cluster = Cluster(tmp_path, TABLE, {"data.path": str(path), "rounds": 8, "lifecycle.enabled": True})
    result = cluster.run(lambda cluster: run_with_file_scans(cluster, append_rows), start=[])
    assert [record["fields"]["from_inputs"] for record in result.trace("DriftReport")] == [True, True]
    assert min(list_rounds(result, "DriftReport")) >= 5
    assert (result.summary["lifecycle"]["drift_checks"], result.summary["lifecycle"]["retrainings"]) == (4, 0)


def test_history_is_bounded_and_can_still_be_explained(tmp_path):
    settings = {"lifecycle.history_rounds": 10, "lifecycle.last_round": 35, "events": [], "rounds": 2}
    result = cellfed.simulate(STREAM, set=settings, out=tmp_path / "run")
    assert [row["round"] for row in result.rounds] == list(range(21, 36))
    assert min(list_rounds(result, "MonitoringRequest")) == 21
    assert explain_subnode(TraceIndex(result.directory), "ue-001", 33)[0].verdict == "Idle."


@pytest.mark.thorough
def test_retraining_under_epsilon_follows_a_schedule_until_the_budget_is_spent(tmp_path):
    settings = {"privacy.epsilon": 8, "federation.method": "fedavg", "rounds": 2, "lifecycle.retraining_rounds": 2}
    settings |= {"lifecycle.private_retrainings": 2, "lifecycle.private_interval_rounds": 3}
    result = cellfed.simulate(STREAM, set=settings, out=tmp_path / "run")
    assert [row["round"] for row in result.rounds if row["selected"]] == [1, 2, 6, 7, 11, 12]
    assert (result.summary["rounds"], list_rounds(result, "DriftReport")) == (22, [])
    assert 7.5 < result.summary["privacy"]["epsilon"] <= 8


@pytest.mark.thorough
@pytest.mark.parametrize(
    "settings",
    [
        {"federation.central_nodes": 2, "federation.method": "adaptive", "radio.fading": True},
        {"federation.central_nodes": 2, "federation.cell_rounds": 3},
        {"federation.timing": "buffered", "federation.buffer": 3, "radio.fading": True},
        {"privacy.secure_aggregation": True, "federation.topology": "direct"},
    ],
)
def test_drift_of_all_subnodes_is_retrained_with_other_features(tmp_path, settings):
    common = {"federation.subnodes": 4, "federation.method": "fedavg", "data.generated.heterogeneity": 2}
    events = [MOVE | {"round": 2, "surroundings": "a"}, MOVE | {"round": 16, "over_rounds": 2}]
    common |= {"events": events, "lifecycle.last_round": 28, "selection.policy": "all"}
    result = cellfed.simulate(STREAM, set=common | settings, out=tmp_path / "run")
    assert {16, 17} & set(list_rounds(result, "DriftReport"))
    errors = {row["round"]: row["mean"] for row in result.trace("PrequentialScore") for row in [row | row["fields"]]}
    assert errors[28] < 0.6 * max(errors[16], errors[17])
    assert result.summary["lifecycle"]["idle_rounds"] > 0


@pytest.mark.slow
def test_live_run_idles_until_drifted_rows_are_appended(tmp_path):
    (path := tmp_path / "rows.csv").write_text("site,month,x,y\n" + format_rows(100))
    scenario = load_scenario(TABLE, {"data.path": str(path), "lifecycle.enabled": True, "lifecycle.interval_s": 0.2})
    (tmp_path / "scenario.toml").write_text(format_scenario(scenario))
    with RunProcess(tmp_path / "run", {}, scenario=tmp_path / "scenario.toml") as run:

        def count_checks(round_number):
            return run.directory.trace.exists() and len(list(run.trace("MonitoringReport", round=round_number)))

        run.wait_until(lambda: count_checks(5) > 6, "repeated checks", 0.3)
        assert run.finished_rounds == 4
        with path.open("a") as file:
            file.write(format_rows(100, -1, month=2))
        run.wait_until(
            lambda: count_checks(run.finished_rounds + 1) > 6 and run.finished_rounds >= 8, "retraining", 0.3
        )
        with CommandProcess("stop", run.directory.path) as stop:
            stop.wait_for_exit()
        run.wait_for_exit()
    summary = cellfed.Result(run.directory.path).summary
    assert (summary["lifecycle"]["drift_reports"], summary["stopped_by"]) == (2, "operator")
    assert summary["metric"]["mean"] < 0.2


def test_gradual_move_needs_arriving_rows():
    with pytest.raises(CellfedError, match="over_rounds"):
        cellfed.simulate("clusters", set={"events": [MOVE | {"over_rounds": 3}]})
