"""The central node as a service."""

import asyncio
import errno
import hmac
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NoReturn

import orjson

from ai_mgmt_node.service.direct_link import DirectLink
from ai_mgmt_node.service.node import ManagementNode
from cellfed.runtime.services.metrics import collect_central_metrics, expose_metrics
from cellfed_core.config import Scenario
from cellfed_core.coordination.reports.holdout import HoldoutScorer
from cellfed_core.coordination.reports.writer import Observer
from cellfed_core.coordination.revocations import Revocations
from cellfed_core.errors import CellfedError
from cellfed_core.protocol import pb
from cellfed_core.security.invitations import Invitation
from cellfed_core.security.keys import Keys
from cellfed_core.storage.run_directory import RunDirectory, write_atomically
from cellfed_core.tracing.writer import MANAGER_NODE_NAME
from cellfed_core.transport.grpc_client import GrpcClient
from cellfed_core.transport.grpc_server import RpcMethod, build_token_stream_handler, build_unary_handler, serve_grpc
from cellfed_core.transport.link import Link, LinkFactory
from cellfed_core.transport.methods import GET_STATUS, MANAGE, ORDER_HANDOVER, REQUEST_TEST, REVOKE, SESSION, STOP
from cellfed_core.transport.redis_broadcast import RedisTransmitter
from central_node.node import CentralNode


@dataclass(frozen=True)
class Addresses:
    """A central node's listen address, and the addresses of the management node, Redis and the metrics endpoint."""

    listen: str
    manager: str
    redis: str | None
    metrics: str | None = None


async def serve_central(
    scenario: Scenario,
    directory: RunDirectory,
    shards: Sequence[str],
    addresses: Addresses,
    keys_directory: Path | None = None,
    observer: Observer | None = None,
    supervised: Sequence[str] = (),
    holdout_scorer: HoldoutScorer | None = None,
) -> None:
    """Run the single central node of `scenario` on `addresses` until the run in `directory` ends."""
    keys = Keys("central", keys_directory)
    async with AsyncExitStack() as stack:
        stack.enter_context(directory.hold_lock())
        connect_manager: LinkFactory = DirectLink(ManagementNode(lambda _: directory.checkpoint / "manager")).open_link
        relay_lock = None
        if scenario.federation.topology == "relay":
            connect_manager, relay_lock = create_manager_connector(stack, addresses.manager, keys)
        transmitter = await open_transmitter(stack, addresses.redis, keys)
        initial_count = scenario.federation.subnodes or 1
        node = CentralNode(
            scenario,
            directory,
            shards,
            initial_count,
            connect_manager,
            transmitter,
            supervised_subnodes=supervised,
            observer=observer,
            holdout_scorer=holdout_scorer,
            revocations=Revocations.load_from_state_directory(),
        )

        def handle_get_status(_: pb.GetStatusRequest) -> pb.GetStatusResponse:
            return pb.GetStatusResponse(status_json=orjson.dumps(node.get_status()).decode())

        def handle_request_test(request: pb.RequestTestRequest) -> pb.RequestTestResponse:
            return pb.RequestTestResponse(subnodes=node.request_tests(request.subnodes))

        def handle_stop(_: pb.StopRequest) -> pb.StopResponse:
            node.request_stop()
            return pb.StopResponse()

        def handle_order_handover(_: pb.OrderHandoverRequest) -> NoReturn:
            raise CellfedError("this run has one central node; set federation.central_nodes for one per cell")

        methods: dict[str, RpcMethod] = {
            SESSION: create_session_method(node.accept_link, keys, relay_lock),
            ORDER_HANDOVER: (
                keys["operator_token"],
                build_unary_handler(pb.OrderHandoverRequest, handle_order_handover),
            ),
            REVOKE: (
                keys["operator_token"],
                build_unary_handler(pb.RevokeRequest, lambda request: node.revoke_subnode(request.subnode)),
            ),
            GET_STATUS: (keys["operator_token"], build_unary_handler(pb.GetStatusRequest, handle_get_status)),
            REQUEST_TEST: (keys["operator_token"], build_unary_handler(pb.RequestTestRequest, handle_request_test)),
            STOP: (keys["operator_token"], build_unary_handler(pb.StopRequest, handle_stop)),
        }
        address = await stack.enter_async_context(serve_grpc(addresses.listen, keys, methods))
        write_atomically(directory.address, address.encode())
        is_private = bool(scenario.privacy.active_setting)
        stack.enter_context(
            expose_metrics(addresses.metrics, lambda: collect_central_metrics(node.last_status), lambda: is_private)
        )
        with report_full_disk(directory):
            await node.run()


def create_manager_connector(stack: AsyncExitStack, address: str, keys: Keys) -> tuple[LinkFactory, asyncio.Lock]:
    """Return a connector to the management node at `address`, and the lock that serializes large payloads to it."""
    client = GrpcClient(address, MANAGER_NODE_NAME, keys["authority"], keys["management_token"])
    stack.push_async_callback(client.close)
    return partial(client.open_link, MANAGE), client.bulk_send_lock


async def open_transmitter(stack: AsyncExitStack, redis: str | None, keys: Keys) -> RedisTransmitter | None:
    """Connect a transmitter to the URL `redis`, closed with `stack`. Return None if `redis` is unset."""
    if not redis:
        return None
    transmitter = RedisTransmitter(redis, keys)
    stack.push_async_callback(transmitter.close)
    await transmitter.connect_to_redis()
    return transmitter


def create_session_method(
    accept: Callable[[Link, Invitation | None], Awaitable[None]], keys: Keys, relay_lock: asyncio.Lock | None
) -> RpcMethod:
    """Return the session RPC, which passes streams with the join token or an invitation to `accept`."""

    def may_join(token: str) -> bool:
        return hmac.compare_digest(token.encode(), keys["join_token"].encode()) or bool(keys.parse_invitation(token))

    return may_join, build_token_stream_handler(
        lambda link, token: accept(link, keys.parse_invitation(token)), relay_lock
    )


@contextmanager
def report_full_disk(directory: RunDirectory) -> Iterator[None]:
    """Convert a disk-full OSError, which names no file, to a CellfedError that names `directory`."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise CellfedError(f"cannot write in {directory.path}: {error.strerror}") from None
