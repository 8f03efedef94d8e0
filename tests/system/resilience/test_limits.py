"""The limits in docs/security.md that no other test covers."""

import asyncio
import sys
from contextlib import suppress

import psutil
import pytest

from cellfed_core.coordination.member import find_id_error
from cellfed_core.errors import CellfedError
from cellfed_core.models.network import build_module
from cellfed_core.protocol import pb
from cellfed_core.protocol.framing import FramedMessage
from cellfed_core.storage.snapshots import Snapshot, SnapshotStore
from tests.cellfed.runtime.commands import LONG_RUN_SETTINGS, RunProcess
from tests.cluster import Cluster, read_model_bytes
from tests.system.resilience.test_isolation import ECHO_SETTINGS, run_with_tampered_subnode


@pytest.mark.parametrize(("unexpected_count", "is_present"), [(31, True), (32, False)])
def test_32_unexpected_messages_in_place_of_an_answer_end_a_session(tmp_path, unexpected_count, is_present):
    def add_unexpected_messages(message):
        is_due = isinstance(message.body, pb.LocalModelUpload) and message.envelope.round == 2
        return [FramedMessage.from_body(pb.Listen())] * unexpected_count * is_due + [message]

    assert (
        run_with_tampered_subnode(tmp_path, add_unexpected_messages).summary["subnodes"]["ue-003"]["present"]
        == is_present
    )


def test_an_id_must_fit_a_file_name():
    assert find_id_error("é" * 36) is None
    assert "the limit is 220" in find_id_error("é" * 37)


def test_unannounced_broadcast_is_ignored(tmp_path):
    settings = ECHO_SETTINGS | {"federation.method": "fedavg"}
    cluster = Cluster(tmp_path / "noisy", "echo", settings)
    publish = cluster.broadcast_bus.publish_message

    async def publish_with_forgery(channel, message):
        await publish(channel, message)
        return await publish(channel, FramedMessage(message.envelope, memoryview(bytes(len(message.payload)))))

    cluster.broadcast_bus.publish_message = publish_with_forgery
    undisturbed = Cluster(tmp_path / "calm", "echo", settings).run()
    assert read_model_bytes(cluster.run().directory.path) == read_model_bytes(undisturbed.directory.path)


def test_a_name_in_a_message_is_never_imported():
    with pytest.raises(CellfedError, match="unknown"):
        build_module(pb.Blueprint(structure="this", input_shape=[1], outputs=1))
    assert "this" not in sys.modules


def test_last_three_snapshots_and_last_two_durable_snapshots_are_retained(tmp_path):
    for round in range(12):
        SnapshotStore(tmp_path).save_snapshot(round, Snapshot({}, {}), durable=round in (1, 3, 5))
    assert SnapshotStore(tmp_path).list_rounds() == [3, 5, 9, 10, 11]


def test_training_continues_20_seconds_after_a_restart_without_an_absent_member(tmp_path):
    async def restart_without_subnode(cluster):
        await cluster.wait_for_round(3)
        await cluster.crash_node("central")
        cluster.tasks["ue-001"].cancel()
        await asyncio.sleep(1)
        cluster.start_central()

    result = Cluster(tmp_path, "echo", ECHO_SETTINGS).run(restart_without_subnode)
    (resumed,), (left,) = result.trace("Resumed"), result.trace("Left")
    assert left["time"] - resumed["time"] == pytest.approx(20)


def test_external_subnode_with_lost_state_is_traced_and_continues(tmp_path):
    async def lose_state(cluster):
        await cluster.wait_for_round(3)
        cluster.tasks["ue-001"].cancel()
        for path in cluster.directory.checkpoint.glob("subnodes/*/subnode-ue-001/*"):
            path.unlink()
        cluster.start_subnode("ue-001")

    result = Cluster(tmp_path, "echo", ECHO_SETTINGS | {"uplink.compression": "topk", "federation.quorum": 3}).run(
        lose_state
    )
    assert [record["destinations"] for record in result.trace("StateLost")] == [["ue-001"]]
    assert result.summary["subnodes"]["ue-001"]["present"]


@pytest.mark.slow
def test_repeatedly_crashing_process_ends_the_run(tmp_path):
    with RunProcess(tmp_path, LONG_RUN_SETTINGS) as run:
        run.wait_for_round(1)
        with suppress(AssertionError, psutil.NoSuchProcess):  # the run has ended
            for _ in range(20):
                (process := run.wait_for_child("ai-mgmt-node")).kill()
                run.wait_until(lambda process=process: not process.is_running(), "the launcher noticed")
        assert "the ai-mgmt-node process exits repeatedly" in run.wait_for_exit(expected_status=1)
