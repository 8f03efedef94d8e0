"""The management node's side of a handover. central_node/handover/procedure.py has the diagram."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ai_mgmt_node.cells.network import CellNetwork
from cellfed_core.coordination.backhaul import ARRIVAL_TIMEOUT_REASON, ARRIVAL_TIMEOUT_S, REESTABLISHMENT
from cellfed_core.coordination.member import RECONNECT_TIMEOUT_S, deserialize_member, serialize_member
from cellfed_core.errors import escape_unprintable
from cellfed_core.protocol import pb
from cellfed_core.tracing.writer import MANAGER_NODE_NAME

log = logging.getLogger("cellfed")


async def coordinate_handovers(network: CellNetwork, requests: Sequence[pb.HandoverRequest]) -> None:
    """Run the management node's side of the handover procedure over `network`, for all of a round's `requests`."""
    registry, requests_by_subnode = network.registry, {request.subnode: request for request in requests}
    if not requests_by_subnode:
        return
    for _, request in sorted(requests_by_subnode.items()):
        request.supervised = request.subnode in registry.supervised
        network.queue_message(request.target, request)
    reports = await network.run_step(pb.CELL_STEP_ADMIT, (request.target for request in requests))

    refusals = {subnode_id: f"cell {request.target} is offline" for subnode_id, request in requests_by_subnode.items()}
    for cell, report in reports.items():
        for message in report.get_messages(pb.HandoverAcknowledgement):
            request = requests_by_subnode[message.body.subnode]
            network.trace_received_message(cell, message)
            refusals[request.subnode] = message.body.refusal
            if not message.body.refusal:
                registry.move_member(deserialize_member(request.context), cell)
                registry.reserve_shard(request.subnode, cell)
            if request.cause != REESTABLISHMENT:
                network.queue_message(request.source, message.body)
    admitted = [request for subnode_id, request in requests_by_subnode.items() if not refusals[subnode_id]]
    source_cells = (request.source for request in requests if request.cause != REESTABLISHMENT)
    await network.run_step(pb.CELL_STEP_HAND_OVER, source_cells)

    arrived_ids = set()
    target_cells = (request.target for request in admitted)
    reports = await network.run_step(pb.CELL_STEP_RECEIVE, target_cells, patience_s=ARRIVAL_TIMEOUT_S)
    for cell, report in reports.items():
        for completion in report.get_messages(pb.HandoverComplete):
            network.trace_received_message(cell, completion)
            arrived_ids.add(completion.body.subnode)
    for subnode_id, request in sorted(requests_by_subnode.items()):
        if not refusals[subnode_id] and request.cause != REESTABLISHMENT:
            network.queue_message(request.source, pb.ContextRelease(subnode=subnode_id))
        _record_handover_outcome(network, request, refusals[subnode_id], subnode_id in arrived_ids)


async def reestablish_orphans(network: CellNetwork) -> None:
    """Assign each member of `network` whose central node is lost to the best remaining cell."""
    registry = network.registry
    orphans, live_cells = sorted(registry.orphans), network.addresses
    best_cells = registry.select_best_cells(orphans, live_cells, network.progress.planned_s)
    targets = dict(zip(orphans, best_cells, strict=True))
    absent = {
        subnode_id: cell
        for subnode_id, cell in targets.items()
        if registry.members[subnode_id].absent_since is not None
    }
    await _reassign_members(network, absent)
    reestablishments = [
        _build_reestablishment_request(network, orphan_id, cell)
        for orphan_id, cell in targets.items()
        if orphan_id not in absent
    ]
    await coordinate_handovers(network, reestablishments)


async def restore_cell_assignments(network: CellNetwork) -> None:
    """After a restart of the run, return each member of `network` to its previous cell, if that is connected."""
    members = network.registry.members.values()
    await _reassign_members(network, {member.id: member.cell for member in members if member.cell in network.links})


async def _reassign_members(network: CellNetwork, cells: Mapping[str, int]) -> None:
    """Load members into the given `cells`. No subnode moves, so no handover is traced."""
    registry = network.registry
    for subnode_id, cell in cells.items():
        if link := network.links.get(cell):
            link.queue_message(_build_reestablishment_request(network, subnode_id, cell))
    admission_reports = await network.run_step(pb.CELL_STEP_ADMIT, cells.values())
    for subnode_id, cell in cells.items():
        if cell in admission_reports:
            registry.move_member(registry.members[subnode_id], cell)
    await network.run_step(pb.CELL_STEP_RECEIVE, admission_reports, patience_s=RECONNECT_TIMEOUT_S)


def _build_reestablishment_request(network: CellNetwork, subnode_id: str, target: int) -> pb.HandoverRequest:
    member = network.registry.members[subnode_id]
    return pb.HandoverRequest(
        subnode=subnode_id,
        source=member.cell,
        target=target,
        cause=REESTABLISHMENT,
        context=serialize_member(member if target == member.cell else replace(member, held_against=None)),
        supervised=subnode_id in network.registry.supervised,
    )


def _record_handover_outcome(
    network: CellNetwork, request: pb.HandoverRequest, refusal: str, has_arrived: bool
) -> None:
    outcome = "refused" if refusal else "completed" if has_arrived else "failed"
    failure_reason = (
        ARRIVAL_TIMEOUT_REASON if request.target in network.links else f"cell {request.target} went offline"
    )
    fields: dict[str, object] = {"source": request.source, "target": request.target, "cause": request.cause}
    fields |= {"outcome": outcome} | ({} if has_arrived else {"reason": refusal or failure_reason})
    if request.HasField("report"):
        fields |= {"serving_dbm": request.report.serving_dbm, "target_dbm": request.report.target_dbm}
    network.trace.record_event(
        "Handover", "", MANAGER_NODE_NAME, [request.subnode], **fields, elapsed_s=network.progress.planned_s
    )
    if request.cause == "operator":
        log.info(
            "the handover of %s to cell %d: %s", escape_unprintable(request.subnode), request.target, refusal or outcome
        )
