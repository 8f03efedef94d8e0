"""The number of replays is bounded, and a buffered run restores its subnodes' state after a restart."""

import asyncio

import pytest

import cellfed
from ai_mgmt_node.service.node import ManagementNode
from cellfed_core.coordination.coordinator import Coordinator, RoundAttempt
from cellfed_core.protocol import pb
from cellfed_core.storage.snapshots import SnapshotStore
from cellfed_core.transport.link import LinkClosedError
from subnode.client.local_state import LocalStateStore
from tests.cluster import LINEAR, Cluster, make_linear_data, read_model_bytes

DATA = make_linear_data({"a": 1, "b": 1, "c": -1, "d": -1})
BUFFERED_SETTINGS = {"federation.timing": "buffered", "federation.buffer": 1, "radio.speed_spread": 2}
BUFFERED_SETTINGS |= {"federation.method": "ditto", "training.iterations": 2, "rounds": 9}


def test_state_that_is_lost_in_every_replay_ends_the_run(monkeypatch):
    monkeypatch.setattr(LocalStateStore, "has_round", lambda state, round: False)
    events = [{"round": 2, "subnode": "a", "action": "leave"}, {"round": 3, "subnode": "a", "action": "attach"}]
    settings = {"federation.method": "ditto", "training.iterations": 1, "events": events}
    with pytest.raises(cellfed.CellfedError, match="reloaded 30 times without finishing round 3: the state that a"):
        cellfed.simulate(LINEAR, data=DATA, set=settings)


def test_management_node_that_disconnects_in_every_attempt_ends_the_run(tmp_path, monkeypatch):
    get_responses = ManagementNode._handle_link_message

    def disconnect_at_aggregation(node, link, message):
        if isinstance(message.body, pb.AggregationRequest):
            raise LinkClosedError
        return get_responses(node, link, message)

    monkeypatch.setattr(ManagementNode, "_handle_link_message", disconnect_at_aggregation)
    with pytest.raises(
        cellfed.CellfedError, match="without finishing round 1: the AI model management node disconnected"
    ):
        Cluster(tmp_path, settings={"model.megabytes": 0.001, "federation.subnodes": 2}).run()


def test_round_that_never_gets_an_upload_ends_the_run(monkeypatch):
    async def run_round_without_uploads(*_):
        return RoundAttempt(pb.AggregationResult(), 0, 0.0, {}, {})

    monkeypatch.setattr(Coordinator, "run_round", run_round_without_uploads)
    with pytest.raises(cellfed.CellfedError, match="round 1 failed 200 times: fewer than 1 good uploads"):
        cellfed.simulate("echo", set={"model.megabytes": 0.001, "federation.subnodes": 2})


@pytest.mark.parametrize("has_staleness", [True, False], ids=["current", "without last_upload_staleness"])
def test_buffered_run_resumes_after_every_process_restarts(has_staleness, tmp_path):
    async def restart_all_processes(cluster):
        await cluster.wait_for_round(7)
        await cluster.crash_node("central")
        for task in cluster.tasks.values():
            task.cancel()
        await asyncio.wait(cluster.tasks.values())
        snapshots = SnapshotStore(cluster.directory.checkpoint / "central")
        snapshot = snapshots.load_snapshot(round := snapshots.list_rounds()[-1])
        assert snapshot.metadata["pending"] and any(
            member["last_upload_staleness"] for member in snapshot.metadata["members"]
        )
        if not has_staleness:
            for member in snapshot.metadata["members"]:
                del member["last_upload_staleness"]
            snapshots.save_snapshot(round, snapshot)
        cluster.start_central()
        for subnode in DATA:
            cluster.start_subnode(subnode)

    expected = Cluster(tmp_path / "undisturbed", LINEAR, BUFFERED_SETTINGS, DATA).run()
    resumed = Cluster(tmp_path / "restarted", LINEAR, BUFFERED_SETTINGS, DATA, supervised=True).run(
        restart_all_processes
    )
    assert len(list(resumed.trace("Resumed"))) == 1 and not list(resumed.trace("StateLost"))
    assert read_model_bytes(resumed.path) == read_model_bytes(expected.path)


def test_scripted_leave_applies_to_a_newcomer_that_is_catching_up():
    events = [{"round": 4, "subnode": "d", "action": "attach"}, {"round": 5, "subnode": "d", "action": "leave"}]
    settings = {"rounds": 12, "events": events, "attach.threshold": 1e-6, "radio.speed_spread": 1}
    result = cellfed.simulate(LINEAR, data=DATA, set=settings)
    assert next(result.trace("Admission"))["fields"]["catch_up_iterations"] > 0
    assert sorted(result.summary["subnodes"]) == ["a", "b", "c"]
