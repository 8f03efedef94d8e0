"""Relays the coordinator's signals to the subnodes of one cell, and their responses back."""

import numpy as np
from google.protobuf.message import Message

from cellfed_core.aggregation.aggregate import Aggregate
from cellfed_core.coordination.signalling import parse_signal
from cellfed_core.protocol import pb
from cellfed_core.protocol.framing import ProtocolError
from cellfed_core.radio.emulator import RadioEmulator
from central_node.link.session import Session, run_for_sessions
from central_node.membership.member_registry import MemberRegistry
from central_node.rounds.accumulators.word_sum import parse_term

RESPONSE_TYPES: dict[type[Message], type[Message]] = {
    pb.KeyRequest: pb.PublicKeys,
    pb.NeighbourKeys: pb.SecretShares,
    pb.UnmaskRequest: pb.UnmaskShares,
    pb.StatisticsRequest: pb.StatisticsUpload,
    pb.RollbackCommand: pb.ActivationReport,
}


async def relay_signals(
    command: pb.CellCommand, registry: MemberRegistry, radio: RadioEmulator, round: int, report: pb.CellReport
) -> Aggregate:
    """Send the signals in `command` in `round`, add the responses to `report`, and return the sum of their payloads."""
    sessions = [registry.connected[subnode] for subnode in sorted(command.signals) if subnode in registry.connected]
    total = np.zeros(command.sum.word_count, np.uint32)

    async def relay_signal(session: Session) -> None:
        request = parse_signal(command.signals[session.id])
        if isinstance(request, pb.Refusal):
            raise ProtocolError(request.reason)
        if not (response_type := RESPONSE_TYPES.get(type(request))):
            return await session.send(request, command.label, round)
        if len(total):
            session.link.limit_payload(total.nbytes)
        response = await session.send_request(request, command.label, round, response_type)
        if isinstance(response.body, pb.ActivationReport):
            session.member.record_activation(response.body)
        np.add(total, parse_term(response.payload, len(total)), out=total)
        report.signals[session.id] = response.header

    await run_for_sessions(sessions, relay_signal)
    radio.synchronize_links([session.radio_link for session in sessions])
    report.rejected.update({session.id: session.ended.result() for session in sessions if session.ended.done()})
    return Aggregate(words=total if len(total) else None)
