"""Handles operator orders, which any central node forwards to the management node."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import orjson
from google.protobuf.message import Message

from ai_mgmt_node.cells.network import CellNetwork
from cellfed_core.coordination.member import INVITED_IDENTITY, find_id_error
from cellfed_core.errors import CellfedError, suggest_choice
from cellfed_core.protocol import pb
from cellfed_core.tracing.writer import MANAGER_NODE_NAME


@dataclass
class OperatorOrders:
    """Validates operator orders and queues them for the cells."""

    network: CellNetwork
    runs_tests: bool
    get_status: Callable[[], dict[str, Any]]
    request_stop: Callable[[], None]
    pending_orders: list[pb.OperatorOrder]
    """Orders for the start of the next round. They persist across a replay."""

    def handle_order(self, order: pb.OperatorOrder) -> Message:
        """Execute or queue `order`, and return the response message."""
        registry = self.network.registry
        match order.kind:
            case pb.ORDER_KIND_STATUS:
                return pb.GetStatusResponse(status_json=orjson.dumps(self.get_status()).decode())
            case pb.ORDER_KIND_STOP:
                self.request_stop()
                return pb.StopResponse()
            case pb.ORDER_KIND_TEST:
                if not self.runs_tests:
                    raise CellfedError(f"method {registry.scenario.federation.method!r} runs no tests; `adaptive` does")
                subnode_ids = sorted(
                    self._require_connected(order.subnodes) or (member.id for member in registry.list_active_members())
                )
                self.pending_orders.append(pb.OperatorOrder(kind=order.kind, subnodes=subnode_ids))
                return pb.RequestTestResponse(subnodes=subnode_ids)
            case pb.ORDER_KIND_HANDOVER:
                return self._order_handover(order)
            case pb.ORDER_KIND_REVOKE:
                return self._revoke_subnode(order)
        raise CellfedError("unknown operator order kind")

    def queue_return_handovers(self, cells: Collection[int]) -> None:
        """Queue handovers back to the rejoined `cells`. With a radio, measurement reports trigger these instead."""
        registry, live_cells = self.network.registry, self.network.addresses
        if registry.network or not live_cells:
            return
        subnode_ids = sorted(registry.members)
        best_cells = registry.select_best_cells(subnode_ids, live_cells, 0.0)
        return_orders = [
            pb.OperatorOrder(kind=pb.ORDER_KIND_RETURN, subnodes=[subnode_id], cell=cell)
            for subnode_id, cell in zip(subnode_ids, best_cells, strict=True)
            if cell in cells
        ]
        # The last order for a subnode takes effect: the operator's, or else that of the most recently rejoined cell.
        self.pending_orders[:] = sorted(
            [*self.pending_orders, *return_orders], key=lambda order: order.kind != pb.ORDER_KIND_RETURN
        )

    def dispatch_orders(self, opens_round: bool) -> None:
        """Send orders to the serving cells if `opens_round`. Revocations go to all cells, at any boundary."""
        links, members = self.network.links, self.network.registry.members
        due_orders = [order for order in self.pending_orders if opens_round or order.kind == pb.ORDER_KIND_REVOKE]
        self.pending_orders[:] = [
            order for order in self.pending_orders if not opens_round and order.kind != pb.ORDER_KIND_REVOKE
        ]
        for order in due_orders:
            serving_cells = {members[subnode_id].cell for subnode_id in order.subnodes if subnode_id in members}
            for cell in links.keys() if order.kind == pb.ORDER_KIND_REVOKE else serving_cells & links.keys():
                links[cell].queue_message(order)

    def _require_connected(self, subnode_ids: Collection[str]) -> Collection[str]:
        registry = self.network.registry
        for subnode_id in (subnode_id[:64] for subnode_id in subnode_ids if subnode_id not in registry.active):
            hint = suggest_choice(subnode_id, [member.id for member in registry.list_active_members()])
            raise CellfedError(f"{subnode_id!r} is not a connected member; {hint}")
        return subnode_ids

    def _order_handover(self, order: pb.OperatorOrder) -> pb.OrderHandoverResponse:
        registry, (subnode_id,) = self.network.registry, self._require_connected(order.subnodes)
        if order.cell >= (cell_count := registry.scenario.federation.central_nodes):
            raise CellfedError(f"there is no cell {order.cell}; the cells are 0 to {cell_count - 1}")
        if order.cell not in self.network.addresses:
            raise CellfedError(f"the central node of cell {order.cell} is offline")
        if (source := registry.members[subnode_id].cell) == order.cell:
            raise CellfedError(f"{subnode_id!r} is in cell {source} already")
        self.pending_orders.append(order)
        return pb.OrderHandoverResponse(source=source)

    def _revoke_subnode(self, order: pb.OperatorOrder) -> pb.RevokeResponse:
        registry, (subnode_id,) = self.network.registry, order.subnodes
        if error_message := find_id_error(subnode_id):
            raise CellfedError(error_message)
        registry.revocations.add_revocation(subnode_id, registry.run_id)
        self.network.trace.record_event("Revoked", "", MANAGER_NODE_NAME, [subnode_id])
        self.pending_orders.append(order)
        member = registry.members.get(subnode_id)
        return pb.RevokeResponse(
            is_known=bool(member), has_shared_token=bool(member and member.identity != INVITED_IDENTITY)
        )
