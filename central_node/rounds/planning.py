"""Selects a round's subnodes, assigns resource blocks and powers, and updates the ages."""

import itertools
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from cellfed_core.config import Scenario
from cellfed_core.coordination.progress import Progress
from cellfed_core.errors import BatteriesDepletedError
from cellfed_core.radio.emulator import RadioEmulator
from cellfed_core.radio.rates import convert_to_watts
from cellfed_core.tracing.writer import CENTRAL_NODE_NAME, TraceWriter
from central_node.link.session import Session
from central_node.rounds.estimates import CandidateEstimator, build_selection_fields, get_granted_channel
from central_node.selection import Candidates, select_subnodes
from central_node.selection.channel_aware import RATE_SMOOTHING_FACTOR
from central_node.selection.policy_results import SelectionResult


class ResourceGrant(NamedTuple):
    """A subnode's resource block index and transmit power."""

    block: int
    power_w: float


@dataclass(frozen=True)
class RoundPlan:
    """A round's idle members, the selected subset, and the resource block of each selected subnode."""

    members: list[Session]
    selected: list[Session] = field(default_factory=list)
    blocks: dict[str, int] = field(default_factory=dict)
    length_s: float = 0.0
    """The duration computed from nominal message sizes, so that repairs and tests do not affect later selections."""
    is_secret: bool = False
    """True if nothing that a subnode receives may depend on which other subnodes are in `selected`."""
    times_s: dict[str, float] = field(default_factory=dict)
    """The estimated time of each selected subnode, by id."""

    @property
    def may_omit_members(self) -> bool:
        return self.is_secret or len(self.selected) < len(self.members)


def disable_scheduling(scenario: Scenario) -> Scenario:
    """Return a copy of `scenario` under which the planner selects every member in every round."""
    return remove_block_limits(scenario).model_copy(update={"selection": type(scenario.selection)()})


def remove_block_limits(scenario: Scenario) -> Scenario:
    """Return a copy of `scenario` with unlimited, identical resource blocks."""
    radio = scenario.radio and scenario.radio.model_copy(update={"resource_blocks": None, "selective_blocks": False})
    return scenario.model_copy(update={"radio": radio})


@dataclass
class RoundPlanner:
    """Applies the selection policy and records its results."""

    scenario: Scenario
    radio: RadioEmulator
    estimator: CandidateEstimator
    progress: Progress
    trace: TraceWriter

    def plan_round(
        self,
        members: list[Session],
        excluded_ids: Collection[str],
        busy: Mapping[str, ResourceGrant | None],
        quorum: int,
        min_selected: int,
    ) -> RoundPlan:
        """Select at least `min_selected` of `members`, counting `busy` ones, if the resource blocks allow it.

        `excluded_ids` are offered to the policy only if `quorum` requires them. `busy` subnodes are still training
        for a previous round and retain their grants; the plan omits them.
        """
        idle, links = [session for session in members if session.id not in busy] if busy else members, []
        if self.radio.network:
            self.radio.record_positions([session.id for session in members])
            for session in members:
                session.radio_link.energy_j = 0.0
            links = [session.radio_link for session in idle]
            self.radio.update_link_conditions(links)
        active_grants = {subnode: grant for subnode, grant in busy.items() if grant}
        free_blocks = self._list_free_blocks(len(idle), active_grants)
        powered_sessions = self.estimator.filter_by_battery(idle, free_blocks) if free_blocks else idle
        if len(powered_sessions) < min(quorum - len(busy), len(idle)):
            raise BatteriesDepletedError
        eligible = (
            [session for session in powered_sessions if session.id not in excluded_ids]
            if excluded_ids
            else powered_sessions
        )
        eligible = eligible if len(eligible) + len(busy) >= quorum else powered_sessions
        depleted_sessions = set(idle).difference(powered_sessions) if len(powered_sessions) < len(idle) else ()
        unavailable_ids = {"busy": sorted(busy), "out_of_energy": sorted(session.id for session in depleted_sessions)}
        covered = self.estimator.filter_by_coverage(eligible)
        if max(max(quorum, min_selected) - len(busy), 1) <= len(covered) < len(eligible):
            unavailable_ids["in_outage"] = sorted(session.id for session in set(eligible).difference(covered))
            eligible = covered
        unavailable_ids = {name: ids for name, ids in unavailable_ids.items() if ids}
        if not (eligible and free_blocks):
            self._record_selection(
                [], subnodes=[session.id for session in eligible], resource_blocks=0, **unavailable_ids
            )
            return RoundPlan(idle)

        radio = self.scenario.radio
        is_limited = bool(radio and radio.resource_blocks)
        # Without a limit, there is one block per candidate.
        free_blocks = free_blocks if is_limited else free_blocks[: len(eligible)]
        candidates = self.estimator.build_candidates(eligible, free_blocks, is_limited)
        choice = select_subnodes(candidates, min(min_selected - len(busy), candidates.limit))
        selected = [eligible[index] for index in choice.subnodes]
        columns = (choice.blocks or _assign_blocks_in_order(choice, candidates)) if radio else {}
        blocks = {eligible[index].id: free_blocks[column] for index, column in sorted(columns.items())}
        powers_w = {eligible[index].id: convert_to_watts(power_dbm) for index, power_dbm in choice.power_dbm.items()}
        if radio and (radio.cells > 1 or radio.packet_errors or radio.has_selective_blocks or powers_w):
            self.radio.update_link_conditions(
                links,
                blocks | {subnode: grant.block for subnode, grant in active_grants.items()},
                powers_w | {subnode: grant.power_w for subnode, grant in active_grants.items()},
            )
        granted = get_granted_channel(candidates, choice, columns) if columns else None
        self._record_selection(
            selected,
            **build_selection_fields(candidates, free_blocks, granted, list(blocks.values())),
            **unavailable_ids,
        )
        time_s = granted.time_s if granted else candidates.time_s[choice.subnodes]
        times_s = {session.id: seconds for session, seconds in zip(selected, time_s.tolist(), strict=True)}
        return RoundPlan(idle, selected, blocks, float(time_s.max()), times_s=times_s)

    def record_energy_use(self, members: Sequence[Session]) -> None:
        """Add the energy used in this attempt to each of `members`. Called even if the round must be repeated."""
        for session in members if self.radio.network else ():
            session.member.energy_j += session.radio_link.energy_j
            session.radio_link.energy_j = 0.0

    def record_outcome(
        self, plan: RoundPlan, counted_rates_bps: Mapping[str, float], update_norms: Mapping[str, float]
    ) -> None:
        """Update `plan`'s members. Only subnodes in `counted_rates_bps` are acknowledged and have their age reset."""
        for session in plan.members:
            member = session.member
            if (rate_bps := counted_rates_bps.get(member.id)) is None:
                member.age_s, rate_bps = plan.length_s + member.age_s, 0.0
            else:
                member.age_s = plan.length_s
            if rate_bps != member.served_bps:
                member.served_bps += RATE_SMOOTHING_FACTOR * (rate_bps - member.served_bps)
        for session in plan.selected:
            member = session.member
            member.last_round, member.rounds_selected = self.progress.round, member.rounds_selected + 1
            if member.id in counted_rates_bps:
                member.last_upload_round = self.progress.round
                member.update_norm = update_norms.get(member.id)

    def _list_free_blocks(self, subnode_count: int, active_grants: Mapping[str, ResourceGrant]) -> list[int]:
        radio, occupied_blocks = self.scenario.radio, {grant.block for grant in active_grants.values()}
        block_count = radio.resource_blocks - len(active_grants) if radio and radio.resource_blocks else subnode_count
        return list(
            itertools.islice(itertools.filterfalse(occupied_blocks.__contains__, itertools.count()), block_count)
        )

    def _record_selection(self, selected: Sequence[Session], **fields: object) -> None:
        ids = [session.id for session in selected]
        self.trace.record_event(
            "Selection", "", CENTRAL_NODE_NAME, ids, policy=self.scenario.selection.policy, **fields
        )


def _assign_blocks_in_order(choice: SelectionResult, candidates: Candidates) -> dict[int, int]:
    """Assign consecutive blocks to `choice`, starting from 0 in each cell."""
    next_block_by_cell: Counter[int] = Counter()
    columns = {}
    for index in choice.subnodes:
        cell = 0 if candidates.cell is None else int(candidates.cell[index])
        columns[index] = next_block_by_cell[cell]
        next_block_by_cell[cell] += 1
    return columns
