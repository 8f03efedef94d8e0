"""Tokens and limits, against one real cluster on this machine."""

import asyncio
import json
import secrets
import shutil

import grpc
import pytest
import redis
from grpc_reflection.v1alpha import reflection_pb2

from cellfed_core.errors import CellfedError
from cellfed_core.protocol import pb
from cellfed_core.protocol.framing import MAX_FRAME_BYTES, FrameAssembler, FramedMessage
from cellfed_core.protocol.version import PROTOCOL_VERSION
from cellfed_core.security.keys import Keys
from cellfed_core.tracing.writer import CENTRAL_NODE_NAME
from cellfed_core.transport.grpc_client import GrpcClient
from cellfed_core.transport.methods import GET_STATUS, MANAGE, REQUEST_TEST, SESSION
from tests.cellfed.runtime.commands import LONG_RUN_SETTINGS, TIMEOUT_S, RunProcess
from tests.requirements import skip_unless

REFLECTION = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
TOKENS = ["join_token", "operator_token", "management_token"]
REQUIRED_TOKENS = {SESSION: "join_token", GET_STATUS: "operator_token", REQUEST_TEST: "operator_token"}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    skip_unless(shutil.which("redis-server"), "needs redis-server")
    settings = {"federation.method": "individualized", "federation.min_round_s": 0.2}
    with RunProcess(tmp_path_factory.mktemp("access"), LONG_RUN_SETTINGS | settings) as run:
        run.wait_for_round(1)
        yield run
        run.wait_for_round(run.finished_rounds + 2)  # training must continue after every test's requests
        assert [*run.trace("Left"), *run.trace("Resumed")] == []


def get_listen_address(process):
    (port,) = {connection.laddr.port for connection in process.net_connections() if connection.status == "LISTEN"}
    return f"127.0.0.1:{port}"


def get_first_response(address, method, token, frame=b""):
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        metadata = [("authorization", f"Bearer {Keys('central')[token] if token in TOKENS else token}")] * bool(token)
        try:
            return next(channel.stream_stream(method)(iter([frame]), metadata=metadata, timeout=TIMEOUT_S), None)
        except grpc.RpcError as error:
            return error.code()


def make_join_request(subnode, **fields):
    secret_fields = {"credential": secrets.token_bytes(16), "identity": secrets.token_bytes(16)}
    return FramedMessage.from_body(
        pb.JoinRequest(subnode=subnode, protocol_version=PROTOCOL_VERSION, **secret_fields | fields)
    )


def get_response_body(run, message):
    return (
        FrameAssembler(0)
        .feed_frame(get_first_response(run.address, SESSION, "join_token", *message.iterate_frames()))
        .body
    )


@pytest.mark.parametrize("token", [*TOKENS, "made-up", ""])
def test_each_rpc_accepts_only_its_required_token(run, token):
    for method, required_token in REQUIRED_TOKENS.items():
        assert (get_first_response(run.address, method, token) == grpc.StatusCode.UNAUTHENTICATED) == (
            token != required_token
        )
    if token != "management_token":  # a valid token would replace the central node's session
        assert (
            get_first_response(get_listen_address(run.wait_for_child("ai-mgmt-node")), MANAGE, token)
            == grpc.StatusCode.UNAUTHENTICATED
        )


def test_reflection_requires_a_token_and_health_check_does_not(run):
    request = reflection_pb2.ServerReflectionRequest(list_services="*").SerializeToString()
    for address in (run.address, get_listen_address(run.wait_for_child("ai-mgmt-node"))):
        assert get_first_response(address, REFLECTION, "", request) == grpc.StatusCode.UNAUTHENTICATED
        assert isinstance(get_first_response(address, "/grpc.health.v1.Health/Check", ""), bytes)
    assert b"cellfed.v1.OperatorService" in get_first_response(run.address, REFLECTION, "operator_token", request)


def test_every_join_with_a_wrong_token_gets_the_token_error(run):
    """The rejection races with the first write, but only if the server is a separate process."""

    async def join_repeatedly():
        client = GrpcClient(run.address, CENTRAL_NODE_NAME, Keys("subnode")["authority"], "made-up")
        try:
            for _ in range(200):
                link = await client.open_link(SESSION)
                with pytest.raises(CellfedError, match="the token is wrong or missing"):
                    await link.send(make_join_request(""))
                    await link.receive_message()
        finally:
            await client.close()

    asyncio.run(join_repeatedly())


def test_subnode_redis_user_can_only_subscribe_to_its_channel(run):
    configuration = get_response_body(run, make_join_request("ue-009"))
    channel = configuration.resources.broadcast
    with redis.Redis.from_url(configuration.redis_url, protocol=2) as listener:
        assert listener.execute_command("SUBSCRIBE", channel) == [b"subscribe", channel.encode(), 1]
    for command in (["PUBLISH", channel, "x"], ["PSUBSCRIBE", "*"], ["SUBSCRIBE", "other"], ["ACL", "LIST"]):
        listener = redis.Redis.from_url(configuration.redis_url, protocol=2)
        with listener, pytest.raises(redis.exceptions.NoPermissionError):
            listener.execute_command(*command)
    unauthenticated_client = redis.Redis.from_url(
        f"redis://{get_listen_address(run.wait_for_child('redis-server'))}", protocol=2
    )
    with unauthenticated_client, pytest.raises(redis.AuthenticationError):
        unauthenticated_client.publish(channel, "x")


def test_individualized_models_are_not_published_on_redis(run):
    url = f"redis://:{Keys('central')['redis_password']}@{get_listen_address(run.wait_for_child('redis-server'))}"
    with redis.Redis.from_url(url) as admin_client:
        admin_client.config_resetstat()
        run.wait_for_round((first := run.finished_rounds) + 3)
        published = admin_client.info("commandstats")["cmdstat_publish"]["calls"]
    assert published <= run.finished_rounds - first + 2  # the global model, once a round
    deliveries = run.trace("FederatedModelDelivery", node="ue-001", round=first + 2)
    modes = {delivery["fields"]["header"].get("name", "model"): delivery["mode"] for delivery in deliveries}
    assert modes["own"] == "unicast" != modes["model"]


def test_no_secret_is_written_to_the_run_directory_or_the_terminal(run):
    written = b"".join(path.read_bytes() for path in run.directory.path.glob("[a-z]*.*")) + run.output.encode()
    keys = json.loads(Keys("central").path.read_text())
    secret_values = [value for name, value in keys.items() if name.endswith(("token", "password"))]
    assert len(secret_values) == 4
    assert b"ResourceConfiguration" in written
    assert not any(secret.encode() in written for secret in secret_values)


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        (make_join_request("ue-001"), "another subnode is connected as 'ue-001'"),
        (make_join_request(CENTRAL_NODE_NAME, private_data=True), "belongs to a service"),
        (make_join_request("x" * 65, private_data=True), "the limit is 64 characters"),
        (make_join_request("ue-010", credential=b"short"), "at least 16 random bytes"),
        (make_join_request("ue-010", identity=b""), "an identity of at least 16 random bytes"),
        (FramedMessage.from_body(pb.LocalModelUpload()), "a stream begins with a JoinRequest"),
        (
            FramedMessage(pb.Envelope(join_request={}, payload_size=1 << 50)),
            f"a payload of {1 << 50} bytes exceeds the limit",
        ),
    ],
    ids=["taken id", "service's id", "long id", "weak credential", "no identity", "no join", "petabyte"],
)
def test_invalid_first_message_is_rejected_with_the_reason(run, message, reason):
    assert reason in get_response_body(run, message).reason


def test_an_oversized_frame_ends_its_stream(run):
    response = get_first_response(run.address, SESSION, "join_token", bytes(MAX_FRAME_BYTES + 1))
    assert response == grpc.StatusCode.RESOURCE_EXHAUSTED
