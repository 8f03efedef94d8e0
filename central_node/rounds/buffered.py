"""Uploads under buffered timing: subnodes train across rounds, and the coordinator's trigger accepts the arrivals.

With a radio or a virtual clock, their order is the modelled one. Each upload is requested at once and delayed until its
arrival time, so the result does not depend on machine speed, and every checkpoint contains all uploads in flight.
A live run without a radio uses the real order.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from central_node.link.session import Session, filter_connected, run_for_sessions
from central_node.rounds.pending import PendingUpload
from central_node.rounds.planning import ResourceGrant, RoundPlan
from central_node.rounds.uploads import InstructSubnode, UploadReceiver
from central_node.selection.forecast import MIN_TIME_S

# A cell waits at most this long for a response, since the next one may arrive in another cell.
RESPONSE_POLL_S = 0.02


class BufferedUploadReceiver(UploadReceiver):
    """Holds each upload in `pending` until the coordinator accepts it."""

    def begin_round(self) -> dict[str, ResourceGrant | None]:
        self._members, self._arrived = self.registry.list_active_sessions(), list[Session]()
        self._started_s = self.training.radio.get_time_s()
        return super().begin_round()

    def schedule_training(self, plan: RoundPlan) -> float:
        instructions, now_s = self.instructions, self.training.radio.get_time_s()
        waits_s = [upload.arrival_s - now_s for upload in self.pending.values()]
        waits_s += [
            instructions.estimate_training_s(session, instructions.count_iterations(session.member))
            for session in plan.selected
        ]
        return max(min(waits_s), MIN_TIME_S) if waits_s else 0.0

    async def start_training(
        self, plan: RoundPlan, sessions: Sequence[Session], instruct: InstructSubnode, next_arrival_s: float
    ) -> None:
        radio, selected_ids, exchanges = self.training.radio, {session.id for session in plan.selected}, []
        # A virtual clock must not advance past the next arrival to the end of a long training job.
        clock_s = max(next_arrival_s, MIN_TIME_S) if radio.has_modelled_time else None
        for session in filter_connected(session for session in sessions if session.id in selected_ids):
            link, instruction = session.radio_link, await instruct(session)
            assert instruction
            grant = ResourceGrant(plan.blocks[session.id], link.conditions.transmit_w) if link.conditions else None
            pending = self.pending[session.id] = PendingUpload(instruction, grant, link.downlink.free_at_s)
            exchanges.append(
                asyncio.create_task(session.run_procedure(partial(self._receive_upload, pending, clock_s)))
            )
            pending.exchange = session.background_task = exchanges[-1]
        await run_for_sessions([session for session in sessions if session.id not in selected_ids], instruct)
        if radio.has_modelled_time:
            await asyncio.gather(*exchanges)

    async def accept_arrivals(self, subnodes: Sequence[str]) -> None:
        radio = self.training.radio
        if not subnodes and (exchanges := [upload.exchange for upload in self.pending.values() if upload.exchange]):
            await asyncio.wait(exchanges, timeout=RESPONSE_POLL_S, return_when=asyncio.FIRST_COMPLETED)
        for subnode in [subnode for subnode in subnodes if subnode in self.pending]:
            pending = self.pending.pop(subnode)
            if radio.network:
                await radio.advance_clock_to(pending.arrival_s)
            elif radio.has_modelled_time and (delay_s := pending.arrival_s - radio.get_time_s()) > 0:
                await asyncio.sleep(delay_s)
            if (session := self.registry.active.get(subnode)) and (result := pending.training_result):
                await session.run_procedure(
                    partial(self._accept_upload, result=result, instruction=pending.instruction, has_elapsed=True)
                )
                self._arrived.append(session)

    def get_executed_plan(self, plan: RoundPlan) -> RoundPlan:
        length_s = max(self.training.radio.get_time_s() - self._started_s, MIN_TIME_S)
        return RoundPlan(self._members, self._arrived, length_s=length_s)

    async def _receive_upload(self, pending: PendingUpload, clock_s: float | None, session: Session) -> None:
        instruction, radio = pending.instruction, self.training.radio
        started_s = radio.get_time_s()
        result = await self.training.request_upload(
            session, instruction, "S24", instruction.version + 1, clock_s=clock_s
        )
        pending.training_result = result
        if radio.network:
            pending.arrival_s = radio.get_time_s(session.radio_link) + result.transmission.total_s
        else:  # Rounded, because a resume moves the clock's origin, and float error must not break ties.
            deadline_s = self.instructions.scenario.federation.deadline_s
            duration_s = min(session.member.measured_s or 0.0, instruction.modelled_training_s + deadline_s)
            pending.arrival_s = round(started_s + duration_s, 9) if clock_s else radio.get_time_s()


class PlannedOrderReceiver(BufferedUploadReceiver):
    """Under `privacy.epsilon`, arrivals follow the planner's estimates. Real ones would reveal row counts."""

    def begin_round(self) -> dict[str, ResourceGrant | None]:
        self._planned_end_s = 0.0
        return super().begin_round()

    def schedule_training(self, plan: RoundPlan) -> float:
        return 0.0  # A simulated subnode receives this time.

    async def start_training(
        self, plan: RoundPlan, sessions: Sequence[Session], instruct: InstructSubnode, next_arrival_s: float
    ) -> None:
        await super().start_training(plan, sessions, instruct, next_arrival_s)
        for subnode in plan.times_s.keys() & self.pending.keys():
            self.pending[subnode].planned_arrival_s = self.instructions.progress.planned_s + plan.times_s[subnode]
        # A checkpoint omits uploads without a response, so a resume would otherwise reorder the slow ones.
        await asyncio.gather(*(upload.exchange for upload in self.pending.values() if upload.exchange))

    async def accept_arrivals(self, subnodes: Sequence[str]) -> None:
        arrivals_s = [self.pending[subnode].planned_arrival_s for subnode in subnodes if subnode in self.pending]
        self._planned_end_s = max([self._planned_end_s, *arrivals_s])
        await super().accept_arrivals(subnodes)

    def get_executed_plan(self, plan: RoundPlan) -> RoundPlan:
        length_s = max(self._planned_end_s - self.instructions.progress.planned_s, MIN_TIME_S)
        return replace(super().get_executed_plan(plan), length_s=length_s)
