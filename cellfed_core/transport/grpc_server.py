"""A gRPC server on which every call but the health check needs a token."""

import asyncio
import hmac
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeAlias

import grpc
from google.protobuf.message import Message
from grpc_health.v1 import health, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from cellfed_core.errors import CellfedError
from cellfed_core.security.keys import Keys
from cellfed_core.transport.addresses import TLS_PREFIX, require_free_port, split_address, uses_tls
from cellfed_core.transport.grpc_link import CHANNEL_OPTIONS, GrpcLink
from cellfed_core.transport.link import Link, LinkHandler
from cellfed_core.transport.liveness import IDLE_TIMEOUT_S, close_dead_connections, wait_for_delivery

_SERVER_OPTIONS = [
    *CHANNEL_OPTIONS,
    # Thousands of subnodes may connect concurrently.
    ("grpc.server.max_pending_requests", 30_000),
    ("grpc.server.max_pending_requests_hard_limit", 40_000),
]
_LOOPBACK_BY_WILDCARD = {"0.0.0.0": "127.0.0.1", "[::]": "[::1]"}


RpcMethod: TypeAlias = tuple[str | Callable[[str], object], Any]
"""The required token or a token predicate, and the method's handler."""


def build_stream_handler(accept: LinkHandler, backpressure_lock: asyncio.Lock | None = None) -> Any:
    """Return a stream handler that calls `accept(link)`, and pauses reading while `backpressure_lock` is held."""
    return build_token_stream_handler(lambda link, _: accept(link), backpressure_lock)


def build_token_stream_handler(
    accept: Callable[[Link, str], Awaitable[Any]], backpressure_lock: asyncio.Lock | None
) -> Any:
    """Return a stream handler that calls `accept(link, token)` and pauses reading while `backpressure_lock` is held."""

    async def handle_call(_: object, context: Any) -> None:
        closed = asyncio.Event()
        link = GrpcLink(context.read, context.write, closed.set, None, backpressure_lock)
        handler = asyncio.ensure_future(accept(link, _parse_bearer_token(context.invocation_metadata())))
        handler.add_done_callback(lambda _: closed.set())
        try:
            await closed.wait()
        finally:
            handler.cancel()

    return grpc.stream_stream_rpc_method_handler(handle_call)


def build_unary_handler(request_type: type[Message], respond: Callable[[Any], Message | Awaitable[Message]]) -> Any:
    """Return a handler that passes a `request_type` to `respond`, and reports a CellfedError as INVALID_ARGUMENT."""

    async def handle_call(request: Message, context: Any) -> bytes:
        try:
            response = respond(request)
            return (response if isinstance(response, Message) else await response).SerializeToString()
        except CellfedError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
            raise

    return grpc.unary_unary_rpc_method_handler(handle_call, request_type.FromString)


def _parse_bearer_token(metadata: Any) -> str:
    scheme, _, token = str(dict(metadata).get("authorization", "")).partition(" ")
    return token if scheme == "Bearer" else ""


def _is_authorized(token: str, credential: str | Callable[[str], object]) -> bool:
    if isinstance(credential, str):
        return hmac.compare_digest(token.encode(), credential.encode())
    return bool(credential(token))


class _AuthInterceptor(grpc.aio.ServerInterceptor):
    """Authenticates and routes the cellfed methods, and allows reflection with any valid token."""

    def __init__(self, methods: dict[str, RpcMethod]) -> None:
        self._methods = methods

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any) -> Any:
        path = handler_call_details.method
        if path.startswith(f"/{health.SERVICE_NAME}/"):
            return await continuation(handler_call_details)
        token = _parse_bearer_token(handler_call_details.invocation_metadata)
        accepted = [self._methods[path]] if path in self._methods else self._methods.values()
        if not any(_is_authorized(token, credential) for credential, _ in accepted):
            return grpc.stream_stream_rpc_method_handler(self._reject_call)
        return self._methods[path][1] if path in self._methods else await continuation(handler_call_details)

    @staticmethod
    async def _reject_call(_: object, context: Any) -> None:
        # Read first: a client that writes to a closed stream gets gRPC's "Internal error" instead of the reason.
        with suppress(TimeoutError):
            async with asyncio.timeout(IDLE_TIMEOUT_S):
                await context.read()
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, "the token is wrong or missing; see `cellfed invite`")


@asynccontextmanager
async def serve_grpc(address: str, keys: Keys, methods: dict[str, RpcMethod]) -> AsyncIterator[str]:
    """Serve `methods`, keyed by path, on `address` with the certificate in `keys`, and yield the local address."""
    host, port = split_address(address)
    port = require_free_port(host, port)
    # A wildcard address includes loopback, where clients connect without TLS by default.
    allows_plaintext = host in _LOOPBACK_BY_WILDCARD and not address.startswith(TLS_PREFIX)
    options = [*_SERVER_OPTIONS, ("grpc.so_reuseport", int(allows_plaintext))]
    server = grpc.aio.server(options=options, interceptors=[_AuthInterceptor(methods)])
    services = sorted({path.split("/")[1] for path in methods})
    health_pb2_grpc.add_HealthServicer_to_server(health.aio.HealthServicer(), server)
    reflection.enable_server_reflection([*services, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
    if uses_tls(address):
        identity = (keys["private_key"].encode(), keys["certificate"].encode())
        server.add_secure_port(f"{host}:{port}", grpc.ssl_server_credentials([identity]))
    if allows_plaintext or not uses_tls(address):
        server.add_insecure_port(f"{'localhost' if allows_plaintext else host}:{port}")
    await server.start()
    liveness_task = asyncio.create_task(close_dead_connections(port))
    try:
        yield f"{TLS_PREFIX * address.startswith(TLS_PREFIX)}{_LOOPBACK_BY_WILDCARD.get(host, host)}:{port}"
        await wait_for_delivery(port)
    finally:
        liveness_task.cancel()
        await server.stop(grace=0.5)
