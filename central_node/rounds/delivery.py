"""S24: fetches the method's bundles from the management node and sends each by unicast or multicast."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cellfed_core.coordination.manager_client import Deliveries, ManagerClient
from cellfed_core.coordination.member import Member
from cellfed_core.coordination.progress import Progress
from cellfed_core.protocol import pb
from cellfed_core.protocol.framing import FramedMessage
from central_node.link.publisher import Publisher
from central_node.link.session import Session, run_for_sessions
from central_node.membership.member_registry import MemberRegistry


class DeliveryRequest(NamedTuple):
    """The current bundles that one subnode requires."""

    session: Session
    as_global: bool = False
    as_individualized: bool = False
    trials: bool = False


def build_default_request(session: Session) -> DeliveryRequest:
    """Return a request for the bundles of the current type of `session`."""
    return DeliveryRequest(session, not session.member.individualized, session.member.individualized)


def build_recipient(member: Member) -> pb.Recipient:
    """Return the Recipient message that describes `member`."""
    return pb.Recipient(
        subnode=member.id, variant=member.variant, samples=member.training_rows, own_share=member.own_share
    )


@dataclass
class ModelDelivery:
    """Delivers model bundles to subnodes that do not have the current version."""

    manager: ManagerClient
    publisher: Publisher
    registry: MemberRegistry
    progress: Progress

    async def deliver_models(self, delivery_requests: Iterable[DeliveryRequest], step: str) -> dict[str, float]:
        """Queue the missing bundles of `delivery_requests`, to be sent under `step` before each subnode's next message.

        Return the delivered size by subnode id, as a multiple of the model size.
        """
        unmet_requests = [
            delivery_request
            for delivery_request in delivery_requests
            if delivery_request.trials or not self._is_up_to_date(delivery_request)
        ]
        if not unmet_requests:
            return {}
        plan, _ = await self.send_bundles(unmet_requests, step)
        return {
            delivery_request.session.id: size
            for delivery_request, size in zip(unmet_requests, plan.relative_sizes, strict=True)
        }

    async def send_bundles(self, unmet_requests: Sequence[DeliveryRequest], step: str) -> Deliveries:
        """Fetch the bundles for `unmet_requests`, queue or multicast each under `step`, and return them."""
        recipient_requests = list(map(_build_recipient_request, unmet_requests))
        plan, messages = await self.manager.fetch_deliveries(recipient_requests, self.registry.compute_active_census())
        for delivery_request in unmet_requests:
            delivery_request.session.model_cache_change = pb.HOLDING_UNSPECIFIED
            delivery_request.session.delivered_versions |= dict.fromkeys(
                _list_model_types(delivery_request), plan.version
            )
        neighbours = {entry.owner: entry.weights for entry in plan.neighbours}
        for delivery_request in (delivery_request for delivery_request in unmet_requests if delivery_request.trials):
            delivery_request.session.neighbours = dict(neighbours.get(delivery_request.session.id, {}))
        for route, message in zip(plan.routes, messages, strict=True):
            sessions = [unmet_requests[index].session for index in route.recipients]
            if route.multicast:
                await self.publisher.multicast_message(sessions, message, step)
            else:
                sessions[0].enqueue_message(message, step)
        return plan, messages

    async def restore_bases(self, sessions: Sequence[Session]) -> None:
        """After a resume, resend the bases of differences at no cost in emulated time or energy.

        A whole model in place of the next difference would take longer, and so reorder buffered uploads.
        """
        requests = [build_recipient(session.member) for session in sessions]
        for request in requests:
            request.holding = pb.HOLDING_LOST_BASES
        plan, messages = await self.manager.fetch_deliveries(requests, self.registry.compute_active_census())
        bases = defaultdict[str, list[FramedMessage]](list)
        for route, message in zip(plan.routes, messages, strict=True):
            bases[sessions[route.recipients[0]].id].append(message)

        async def resend_bases(session: Session) -> None:
            session.model_cache_change = pb.HOLDING_UNSPECIFIED
            for message in bases[session.id]:
                await session.send(message.body, "", self.progress.round, is_counted=False, payload=message.payload)

        await run_for_sessions([session for session in sessions if session.id in bases], resend_bases)

    def _is_up_to_date(self, delivery_request: DeliveryRequest) -> bool:
        return all(
            delivery_request.session.delivered_versions.get(model_type) == self.progress.finished_rounds
            for model_type in _list_model_types(delivery_request)
        )


def _list_model_types(delivery_request: DeliveryRequest) -> list[str]:
    return ["global"] * delivery_request.as_global + ["individualized"] * delivery_request.as_individualized


def _build_recipient_request(delivery_request: DeliveryRequest) -> pb.Recipient:
    request = build_recipient(delivery_request.session.member)
    request.holding = delivery_request.session.model_cache_change
    request.as_global, request.as_individualized, request.trials = delivery_request[1:]
    return request
