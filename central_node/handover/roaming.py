"""Handovers when one central node serves every cell. No backhaul is involved, so only the resources change."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from cellfed_core.coordination.progress import Progress
from cellfed_core.protocol import pb
from cellfed_core.radio.measurement import collect_a3_reports, find_best_cells
from cellfed_core.radio.network import RadioNetwork
from cellfed_core.tracing.writer import CENTRAL_NODE_NAME, TraceWriter
from central_node.link.session import Session, run_for_sessions
from central_node.membership.joining import JoinProcedures
from central_node.membership.member_registry import MemberRegistry


@dataclass
class ServingCells(Mapping[str, int]):
    """Maps a subnode id to its cell: the recorded cell for a member, otherwise the one with the strongest signal."""

    network: RadioNetwork
    registry: MemberRegistry
    progress: Progress

    def __getitem__(self, subnode: str) -> int:
        member = self.registry.members.get(subnode)
        return member.cell if member else find_best_cells(self.network, [subnode], self.progress.planned_s)[0]

    def __iter__(self) -> Iterator[str]:
        return iter(self.registry.members)

    def __len__(self) -> int:
        return len(self.registry.members)


@dataclass
class LocalHandoverHandler:
    """Moves members between the cells of one central node on A3 events."""

    network: RadioNetwork
    registry: MemberRegistry
    join_procedures: JoinProcedures
    progress: Progress
    trace: TraceWriter

    async def perform_handovers(self, busy_ids: Collection[str]) -> None:
        """Hand over every member with an A3 report. Those in `busy_ids` first finish their upload on their block."""
        active, elapsed_s = self.registry.active, self.progress.planned_s
        serving_cells = {
            subnode_id: active[subnode_id].member.cell for subnode_id in active if subnode_id not in busy_ids
        }
        reports = collect_a3_reports(self.network, serving_cells, elapsed_s)
        sessions = [active[report.subnode] for report in reports]
        for session, report in zip(sessions, reports, strict=True):
            session.member.cell = report.target
            self.join_procedures.assign_cell(session)
            self.trace.record_event(
                "Handover",
                "",
                CENTRAL_NODE_NAME,
                [session.id],
                source=report.serving,
                target=report.target,
                cause="a3",
                outcome="completed",
                serving_dbm=round(report.serving_dbm, 2),
                target_dbm=round(report.target_dbm, 2),
                elapsed_s=round(elapsed_s, 6),
            )
        await run_for_sessions(sessions, self._reconfigure_resources)
        await self.join_procedures.send_group_numbers(sessions, "")

    async def _reconfigure_resources(self, session: Session) -> None:
        await self.join_procedures.configure_resources(session, "")
        session.profile = pb.DataProfile()
