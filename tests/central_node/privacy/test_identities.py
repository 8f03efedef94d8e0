"""Invitations for one id, and revocation, against a real cluster with Redis."""

import asyncio
import json
import secrets
import shutil
from contextlib import contextmanager
from queue import SimpleQueue

import grpc
import pytest
import redis

from cellfed_core.coordination.revocations import Revocations
from cellfed_core.protocol import pb
from cellfed_core.protocol.framing import FrameAssembler, FramedMessage
from cellfed_core.protocol.version import PROTOCOL_VERSION
from cellfed_core.security.invitations import Invitation
from cellfed_core.security.keys import Keys, get_state_directory
from cellfed_core.transport.methods import GET_STATUS, REVOKE, SESSION
from tests.cellfed.runtime.commands import LONG_RUN_SETTINGS, TIMEOUT_S, CommandProcess, RunProcess, run_failing_command
from tests.cluster import LINEAR, Cluster, make_linear_data
from tests.requirements import skip_unless


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    skip_unless(shutil.which("redis-server"), "needs redis-server")
    with RunProcess(tmp_path_factory.mktemp("identities"), LONG_RUN_SETTINGS, "--hosts", "1") as run:
        run.wait_for_round(1)
        yield run


def run_command(*arguments):
    with CommandProcess(*arguments) as command:
        return command.wait_for_exit()


def create_join_token(subnode):
    return json.loads(Keys("central").create_invitation(subnode))["join_token"]


@contextmanager
def open_join_stream(run, token, subnode="", method=SESSION):
    """Send a JoinRequest and yield the first response, while the stream stays open."""
    frames = SimpleQueue()
    secret_fields = {"credential": secrets.token_bytes(16), "identity": secrets.token_bytes(16)}
    frames.put(
        *FramedMessage.from_body(
            pb.JoinRequest(subnode=subnode, protocol_version=PROTOCOL_VERSION, **secret_fields)
        ).iterate_frames()
    )
    with grpc.insecure_channel(run.address, [("grpc.enable_http_proxy", 0)]) as channel:
        metadata = [("authorization", f"Bearer {token}")]
        responses = channel.stream_stream(method)(iter(frames.get, None), metadata=metadata, timeout=TIMEOUT_S)
        try:
            response = FrameAssembler(0).feed_frame(next(responses)).body
        except grpc.RpcError as error:
            response = error.code()
        try:
            yield response
        finally:
            frames.put(None)


def request_join(*arguments):
    with open_join_stream(*arguments) as response:
        return response


def test_invitation_admits_only_its_id_and_authorizes_no_other_method(run):
    token = create_join_token("ue-020")
    assert request_join(run, token).subnode == "ue-020"
    assert "is for the id 'ue-020', not 'ue-021'" in request_join(run, token, "ue-021").reason
    forged_token = Invitation("ue-021", None, 0).create_token(Keys("subnode")["join_token"])
    edited_token = f"{create_join_token('ue-021').partition('.')[0]}.{token.partition('.')[2]}"
    for invalid_token, method in (
        (forged_token, SESSION),
        (edited_token, SESSION),
        (token, GET_STATUS),
        (token, REVOKE),
    ):
        assert request_join(run, invalid_token, "", method) == grpc.StatusCode.UNAUTHENTICATED


def test_a_revoked_subnode_loses_redis_and_its_invitation_until_it_gets_a_new_one(run):
    token = create_join_token("ue-030")
    with open_join_stream(run, token) as revoked, open_join_stream(run, create_join_token("ue-031")) as other:
        listeners = [
            redis.Redis.from_url(entry.redis_url, protocol=2).connection_pool.get_connection()
            for entry in (revoked, other)
        ]
        for listener in listeners:
            listener.send_command("SUBSCRIBE", other.resources.broadcast)
            listener.read_response()
        assert run_command("revoke", "ue-030", "--central", run.address) == "ue-030 is revoked.\n"
        with pytest.raises(redis.ConnectionError):
            listeners[0].read_response()
        listeners[1].send_command("PING")
        assert listeners[1].read_response()[0] == b"pong"
        listeners[1].disconnect()
    assert "has been revoked" in request_join(run, token).reason
    assert "has been revoked" in request_join(run, Keys("subnode")["join_token"], "ue-030").reason
    assert request_join(run, create_join_token("ue-030")).subnode == "ue-030"
    with pytest.raises(redis.AuthenticationError):
        redis.Redis.from_url(revoked.redis_url, protocol=2).ping()
    assert Revocations(get_state_directory() / "revoked.json").is_revoked(
        "ue-030", "laterrun", Keys("central").parse_invitation(token)
    )


def test_revoking_a_mistyped_id_fails_and_names_the_member(run):
    assert run_failing_command("revoke", "ue-2", "--central", run.address).endswith(
        "never had it; did you mean 'ue-002'?"
    )


@pytest.mark.slow
def test_revoking_one_member_does_not_affect_other_members_or_broadcasts(run, tmp_path):
    run_command("invite", "--id", "ue-040", "--max-rows", "5", "--output", tmp_path / "invitation")
    assert "admits one subnode" in run_failing_command(
        "subnode", "--keys", tmp_path / "invitation", "--id", "x", "--central", "a:1"
    )
    with CommandProcess("subnode", "--central", run.address, "--keys", tmp_path / "invitation") as invited:
        run.wait_until(lambda: any(run.trace("Aggregation", node="ue-040")), "it trained")
        run_command("revoke", "ue-040", "--central", run.address)
        assert "has been revoked" in invited.wait_for_exit(expected_status=1)
    assert "holds the shared token" in run_command("revoke", "ue-001", "--central", run.address)
    run.wait_for_round(stable_round := run.finished_rounds + 60)
    run.wait_for_round(stable_round + 2)
    assert [entry["destinations"] for entry in run.trace("Left")] == [["ue-040"], ["ue-001"]]
    assert next(run.trace("Aggregation", round=stable_round + 1))["destinations"] == ["ue-002", "ue-003"]
    assert not any(run.trace("RepairRequest", round=stable_round + 1)) and not any(run.trace("Resumed"))


def test_an_invitation_caps_its_holders_weight(tmp_path):
    data = make_linear_data({"a": 1, "z": -1}, row_count=200)
    cluster = Cluster(tmp_path, LINEAR, {"federation.method": "fedavg"}, data)

    async def start_invited_subnode(cluster):
        cluster.servers["door"] = cluster._create_server(
            lambda link: cluster.central.accept_link(link, Invitation("z", 13, 0))
        )
        link_factory, cluster.create_connector = cluster.create_connector, lambda _: link_factory("door")
        cluster.start_subnode("z")

    async def wait_and_invite(cluster):
        while "a" not in (cluster.central.cell.registry.connected if cluster.central.cell else ()):
            await asyncio.sleep(0.001)
        await start_invited_subnode(cluster)

    result = cluster.run(wait_and_invite, start=["a"])
    assert result.summary["subnodes"]["z"]["training_rows"] == 13
    assert result.model().predict([[1, 0]]) == pytest.approx((130 - 13) / (130 + 13), abs=0.05)
