"""One of several central nodes as a service."""

import shutil
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

from google.protobuf.message import Message

from ai_mgmt_node.federation.cell_tier import CellTier
from cellfed.runtime.services.central import (
    Addresses,
    create_manager_connector,
    create_session_method,
    open_transmitter,
)
from cellfed.runtime.services.metrics import collect_cell_metrics, expose_metrics
from cellfed_core.protocol import pb
from cellfed_core.security.keys import Keys, get_state_directory
from cellfed_core.transport.grpc_server import build_unary_handler, serve_grpc
from cellfed_core.transport.methods import GET_STATUS, ORDER_HANDOVER, REQUEST_TEST, REVOKE, SESSION, STOP
from central_node.backhaul.node import CellNode


async def serve_cell(
    cell: int, addresses: Addresses, advertised: str, checkpoints: Path | None, keys_directory: Path | None = None
) -> None:
    """Run the central node of `cell` on `addresses`, and announce it to subnodes as `advertised`.

    If `checkpoints` is None, checkpoints are stored in the user's state directory until the run has ended.
    """
    keys = Keys("central", keys_directory)

    def get_default_directory(run: str) -> Path:
        return get_state_directory() / "cells" / f"{run}-{cell}"

    async with AsyncExitStack() as stack:
        connect_manager, relay_lock = create_manager_connector(stack, addresses.manager, keys)
        transmitter = await open_transmitter(stack, addresses.redis, keys)
        node = CellNode(
            cell,
            advertised,
            connect_manager,
            transmitter,
            lambda run: checkpoints or get_default_directory(run),
            CellTier,
        )

        def create_forwarding_handler(
            kind: pb.OrderKind.ValueType, response: type[Message]
        ) -> Callable[[Any], Awaitable[Message]]:
            async def forward_order(request: Any) -> Message:
                subnodes = [request.subnode] if hasattr(request, "subnode") else getattr(request, "subnodes", ())
                order = pb.OperatorOrder(kind=kind, subnodes=subnodes, cell=getattr(request, "cell", 0))
                return response.FromString(await node.forward_order(order))

            return forward_order

        calls = {
            GET_STATUS: (pb.GetStatusRequest, create_forwarding_handler(pb.ORDER_KIND_STATUS, pb.GetStatusResponse)),
            REQUEST_TEST: (
                pb.RequestTestRequest,
                create_forwarding_handler(pb.ORDER_KIND_TEST, pb.RequestTestResponse),
            ),
            STOP: (pb.StopRequest, create_forwarding_handler(pb.ORDER_KIND_STOP, pb.StopResponse)),
            REVOKE: (pb.RevokeRequest, create_forwarding_handler(pb.ORDER_KIND_REVOKE, pb.RevokeResponse)),
            ORDER_HANDOVER: (
                pb.OrderHandoverRequest,
                create_forwarding_handler(pb.ORDER_KIND_HANDOVER, pb.OrderHandoverResponse),
            ),
        }
        methods = {SESSION: create_session_method(node.accept_link, keys, relay_lock)}
        methods |= {path: (keys["operator_token"], build_unary_handler(*handler)) for path, handler in calls.items()}
        await stack.enter_async_context(serve_grpc(addresses.listen, keys, methods))
        stack.enter_context(
            expose_metrics(
                addresses.metrics, lambda: collect_cell_metrics(node.count_active_subnodes()), node.is_private
            )
        )
        await node.run()
    if node.run_id and not checkpoints:
        shutil.rmtree(get_default_directory(node.run_id), ignore_errors=True)
