"""The behaviour of a run while no round can start."""

import asyncio
import shutil

import pytest

from cellfed_core.errors import CellfedError
from cellfed_core.protocol import pb
from tests.cluster import Cluster, InterceptedLink

SETTINGS = {"rounds": 6, "federation.subnodes": 2, "model.megabytes": 0.001}


def test_run_below_quorum_reports_its_wait_reason_and_resumes_at_quorum(tmp_path):
    async def leave_and_return(cluster):
        await cluster.wait_for_round(3)
        cluster.tasks["ue-001"].cancel()
        await asyncio.sleep(3600)
        status = cluster.central.get_status()
        assert (status["round"], status["waiting_for"]) == (
            2,
            "1 more of the 2 subnodes that a round needs (federation.quorum)",
        )
        cluster.start_subnode("ue-001")

    result = Cluster(tmp_path, "echo", SETTINGS | {"federation.quorum": 2}).run(leave_and_return)
    assert [record["fields"]["uploads"] for record in result.trace("Aggregation")] == [2] * 6


def test_central_node_reconnects_to_a_manager_restarted_before_initial_joins(tmp_path):
    async def restart_manager_first(cluster):
        await asyncio.sleep(1)
        await cluster.crash_node("manager")
        cluster.start_manager()
        for subnode in cluster.checked.started_ids:
            cluster.start_subnode(subnode)

    cluster = Cluster(tmp_path, "echo", SETTINGS | {"federation.resources_by": "management"})
    assert cluster.run(restart_manager_first, start=[], timeout_s=100).summary["rounds"] == 6


def test_central_node_reconnects_to_a_manager_restarted_while_no_subnode_is_connected(tmp_path):
    async def replace_all_subnodes(cluster):
        await cluster.wait_for_round(3)
        for task in cluster.tasks.values():
            task.cancel()
        await asyncio.sleep(1)
        await cluster.crash_node("manager")
        cluster.start_manager()
        cluster.start_subnode("ue-005")

    result = Cluster(tmp_path, "echo", SETTINGS).run(replace_all_subnodes, timeout_s=100)
    assert next(result.trace("Aggregation", round=6))["destinations"] == ["ue-005"]


def test_run_can_be_stopped_while_no_subnode_is_connected(tmp_path):
    async def leave_and_stop(cluster):
        await cluster.wait_for_round(3)
        for task in cluster.tasks.values():
            task.cancel()
        await asyncio.sleep(60)
        cluster.central.request_stop()

    result = Cluster(tmp_path, "echo", SETTINGS).run(leave_and_stop, timeout_s=100)
    assert (result.summary["rounds"], result.summary["stopped_by"]) == (2, "operator")
    assert result.directory.get_model_path().exists()
    assert "It ended without 2 of the 2 subnodes" in str(result)


def test_deadline_missed_by_all_subnodes_ends_the_run(tmp_path):
    def drop_uploads(link):
        return InterceptedLink(link, lambda message: [] if isinstance(message.body, pb.LocalModelUpload) else [message])

    async def start_subnodes(cluster):
        for subnode in cluster.checked.started_ids:
            cluster.start_subnode(subnode, drop_uploads)

    with pytest.raises(CellfedError, match=r"no response within 5 s \(federation.deadline_s\)"):
        Cluster(tmp_path, "echo", SETTINGS | {"federation.deadline_s": 5}).run(start_subnodes, start=[], timeout_s=100)


def test_a_stream_that_breaks_while_joining_is_traced(tmp_path):
    def close_on_ready(link):
        return InterceptedLink(
            link, lambda message: link.close() or [] if isinstance(message.body, pb.Ready) else [message]
        )

    async def attach_subnode(cluster):
        await cluster.wait_for_round(2)
        cluster.start_subnode("ue-005", close_on_ready)

    first = next(Cluster(tmp_path, "echo", SETTINGS).run(attach_subnode).trace("JoinFailed"))
    assert (first["destinations"], first["fields"]["reason"]) == (["ue-005"], "its stream failed")


def create_second_cluster(first, path):
    second = Cluster(path, "echo", SETTINGS)
    second.directory.checkpoint.mkdir()
    second.servers["manager"] = first.servers["manager"]
    return second


def test_second_run_is_rejected_by_a_busy_management_node(tmp_path):
    async def start_second_run(cluster):
        await cluster.wait_for_round(3)
        (second := create_second_cluster(cluster, tmp_path / "second")).start_central()
        with pytest.raises(CellfedError, match="serves another run"):
            await second.training

    result = Cluster(tmp_path, "echo", SETTINGS).run(start_second_run, timeout_s=100)
    assert not any(result.trace("Resumed"))


def test_central_node_exits_when_a_copy_takes_over_its_run(tmp_path):
    async def start_run_copy(cluster):
        await cluster.wait_for_round(3)
        second = create_second_cluster(cluster, tmp_path / "second")
        shutil.copytree(cluster.directory.path, second.directory.path, dirs_exist_ok=True)
        second.start_central()

    with pytest.raises(CellfedError, match="another central node has taken"):
        Cluster(tmp_path, "echo", SETTINGS).run(start_run_copy, timeout_s=100)
