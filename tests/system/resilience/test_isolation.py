"""A member with a valid join token can neither impersonate another member nor exceed a limit."""

import asyncio

import numpy as np
import pytest

from cellfed_core.errors import CellfedError
from cellfed_core.protocol import pb
from cellfed_core.protocol.framing import FramedMessage
from tests.cluster import LINEAR, Cluster, InterceptedLink, make_linear_data, read_model_bytes, read_trace_records

ECHO_SETTINGS = {"rounds": 6, "federation.subnodes": 3, "federation.method": "individualized", "model.megabytes": 0.001}


def record_received(link, received):
    receive = link.receive_message

    async def receive_and_record():
        received.append(await receive())
        return received[-1]

    link.receive_message = receive_and_record
    return link


def run_with_tampered_subnode(path, outgoing, received=None, settings=None):
    async def start_subnodes(cluster):
        cluster.start_subnode("ue-001", lambda link: record_received(link, received["ue-001"]) if received else link)
        cluster.start_subnode("ue-002")
        cluster.start_subnode(
            "ue-003",
            lambda link: InterceptedLink(record_received(link, received["ue-003"]) if received else link, outgoing),
        )

    return Cluster(path, "echo", ECHO_SETTINGS | (settings or {})).run(start_subnodes, start=[])


def test_subnode_cannot_fetch_or_upload_as_another_subnode(tmp_path):
    received = {"ue-001": [], "ue-003": []}

    def list_model_deliveries(subnode):
        return [message for message in received[subnode] if isinstance(message.body, pb.FederatedModelDelivery)]

    def add_unauthorized_requests(message):
        if not (isinstance(message.body, pb.LocalModelUpload) and message.envelope.round == 3):
            return [message]
        return [
            FramedMessage.from_body(pb.RepairRequest(digest=list_model_deliveries("ue-001")[-1].digest), round=3),
            FramedMessage.from_body(
                pb.ModelRequest(recipients=[pb.Recipient(subnode="ue-001", as_individualized=True)]), round=3
            ),
            FramedMessage.from_body(pb.LocalModelRelay(subnode="ue-001", upload=message.body), message.payload, 3),
            message,
        ]

    result = run_with_tampered_subnode(tmp_path / "pried", add_unauthorized_requests, received)

    reasons = [record["fields"]["reason"] for record in result.trace("Rejected", node="ue-003")]
    assert reasons == [f"an unexpected {name}" for name in ("RepairRequest", "ModelRequest", "LocalModelRelay")]
    assert len(list_model_deliveries("ue-003")) == len(list_model_deliveries("ue-001"))
    assert read_model_bytes(result.directory.path) == read_model_bytes(
        Cluster(tmp_path / "calm", "echo", ECHO_SETTINGS).run().directory.path
    )


def test_an_upload_past_the_limit_ends_that_subnodes_session(tmp_path):
    def oversize_upload(message):
        is_upload = isinstance(message.body, pb.LocalModelUpload)
        return [FramedMessage.from_body(message.body, np.zeros(5_000_000, np.uint8).data, 1) if is_upload else message]

    result = run_with_tampered_subnode(tmp_path, oversize_upload)
    assert "a payload of 5000000 bytes exceeds the limit" in next(result.trace("Rejected"))["fields"]["reason"]
    assert [row["rounds_selected"] for row in result.subnodes] == [6, 6, 1]


def test_run_at_the_subnode_limit_rejects_joins(tmp_path):
    async def start_excess_subnode(cluster):
        await cluster.wait_for_round(2)
        with pytest.raises(CellfedError, match=r"already has 3 subnodes, which is limits\.subnodes"):
            await cluster.start_subnode("ue-004")

    assert (
        len(Cluster(tmp_path, "echo", ECHO_SETTINGS | {"limits.subnodes": 3}).run(start_excess_subnode).subnodes) == 3
    )


def test_model_over_the_size_limit_is_rejected(tmp_path):
    with pytest.raises(CellfedError, match=r"over limits\.model_megabytes = 4e-06"):
        Cluster(tmp_path, LINEAR, {"limits.model_megabytes": 4e-6}, make_linear_data({"a": 1, "b": 1})).run()


def test_joins_over_the_rate_limit_are_delayed_but_not_lost(tmp_path):
    async def assert_joins_per_second(cluster):
        for second in range(3):
            await asyncio.sleep(0.5 if second == 0 else 1)
            assert (
                sum(record["message"] == "JoinRequest" for record in read_trace_records(cluster.directory.path))
                == 2 * second + 2
            )

    settings = ECHO_SETTINGS | {"federation.subnodes": 7, "limits.joins_per_second": 2}
    assert len(Cluster(tmp_path, "echo", settings).run(assert_joins_per_second).subnodes) == 7
