"""Broadcast and multicast: a message is published once and announced on each receiver's stream."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from cellfed_core.common.seeds import derive_seed
from cellfed_core.config import Scenario
from cellfed_core.privacy.sampling import get_effective_downlink
from cellfed_core.protocol import pb
from cellfed_core.protocol.framing import FramedMessage
from cellfed_core.radio.emulator import RadioEmulator
from cellfed_core.transport.link import Transmitter
from central_node.link.session import Session


@dataclass
class Publisher:
    """Publishes messages on the broadcast bus, falling back to unicast if publishing is unavailable."""

    scenario: Scenario
    transmitter: Transmitter | None
    radio: RadioEmulator

    async def grant_listener_url(self, run: str, subnode: str) -> str:
        """Authorize `subnode` to subscribe in `run`, and return the bus URL, or "" if there is no transmitter."""
        return await self.transmitter.grant_access(run, subnode) if self.transmitter else ""

    async def multicast_message(self, sessions: Sequence[Session], message: FramedMessage, step: str) -> None:
        """Publish `message` once per multicast group among `sessions`, traced under `step`."""
        groups: dict[tuple[str, int], list[Session]] = defaultdict(list)
        for session in sessions:
            groups[session.resources.multicast_prefix, session.member.group].append(session)
        for (prefix, group), members in groups.items():
            channel = f"{prefix}{group}" if get_effective_downlink(self.scenario).multicast else None
            await self._publish_message(channel, members, message, step, group)

    async def broadcast_group_numbers(self, sessions: Sequence[Session], step: str, round: int) -> None:
        """Broadcast the group numbers of `sessions` in each cell, labelled with `step` and `round`."""
        sessions_by_channel: dict[str, list[Session]] = defaultdict(list)
        for session in sessions:
            sessions_by_channel[session.resources.broadcast].append(session)
        for channel, members in sessions_by_channel.items():
            group_table = pb.GroupNumber(groups={session.id: session.member.group for session in members})
            await self._publish_message(channel, members, FramedMessage.from_body(group_table, round=round), step, None)

    async def _publish_message(
        self, channel: str | None, sessions: list[Session], message: FramedMessage, step: str, group: int | None
    ) -> None:
        if not (channel and self.transmitter and await self.transmitter.publish_message(channel, message)):
            for session in sessions:
                session.enqueue_message(message, step)
            return
        links = [session.radio_link for session in sessions]
        self.radio.reserve_downlink(links, message.size)
        mode = "broadcast" if group is None else "multicast"
        self.radio.charge_downlink(links, message, step, mode=mode, group=group)
        header = message.body.header if isinstance(message.body, pb.FederatedModelDelivery) else pb.PartHeader()
        message_key = (type(message.body).__name__ + header.name, header.part if header.version else 0, header.version)
        loss_probability = self.scenario.radio.broadcast_loss if self.scenario.radio else 0.0
        announcements = [
            pb.Announcement(digest=message.digest, size=message.size, version=header.version, lost=is_lost)
            for is_lost in (False, True)
        ]
        for session in sessions:
            is_lost = (
                loss_probability > 0
                and derive_seed(self.scenario.seed, "loss", session.id, *message_key) < loss_probability * 2**63
            )
            session.announce_publication(message, step, announcements[is_lost])
