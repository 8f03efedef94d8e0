"""Relays the coordinator's publication requests to the subnodes of one cell, and their models back."""

from cellfed_core.coordination.backhaul import MessageBatch, Report
from cellfed_core.coordination.signalling import parse_signal
from cellfed_core.protocol import pb
from cellfed_core.protocol.framing import NO_PAYLOAD, FramedMessage, ProtocolError
from cellfed_core.radio.emulator import RadioEmulator
from cellfed_core.storage.model_files import MAX_SCALARS_LENGTH
from central_node.link.session import Session, run_for_sessions
from central_node.membership.member_registry import MemberRegistry

MAX_DIGEST_LENGTH = 64


async def collect_published_models(command: pb.CellCommand, registry: MemberRegistry, radio: RadioEmulator) -> Report:
    """Send the PublicationRequests in `command`, uncharged. Skip subnodes that are still training.

    A simulation does not trace them, since wall time decides when they are sent.
    """
    sessions = [registry.active[subnode] for subnode in command.signals if subnode in registry.active]
    responses: list[FramedMessage] = []

    async def request_model(session: Session) -> None:
        request = parse_signal(command.signals[session.id])
        assert isinstance(request, pb.PublicationRequest)
        delivered_version = max(session.delivered_versions.values(), default=-1)
        if request.HasField("previous_version") and delivered_version <= request.previous_version:
            return
        message = FramedMessage.from_body(request, round=request.version + 1)
        if not radio.virtual_clock:
            radio.charge_downlink([session.radio_link], message, "", is_charged=False, is_counted=False)
        await session.link.send(message)
        response = (await session.receive_message((pb.PublishedModel,))).expect_body_type(pb.PublishedModel)
        if not radio.virtual_clock:
            await radio.charge_uplink(session.radio_link, response, "", is_charged=False, is_counted=False)
        model = response.body
        if len(model.saved_state.scalars_json) > MAX_SCALARS_LENGTH or len(model.digest) > MAX_DIGEST_LENGTH:
            raise ProtocolError("a PublishedModel with an oversized scalars_json or digest")
        model.subnode = session.id
        responses.append(FramedMessage.from_body(model, response.payload))

    await run_for_sessions(
        [session for session in sessions if not session.background_task or session.background_task.done()],
        request_model,
    )
    return MessageBatch(pb.CellReport(), NO_PAYLOAD, responses)
