"""Per-subnode estimates for the selection policy, and their trace fields."""

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import nan
from typing import Any, NamedTuple

import numpy as np

from cellfed_core.common.seeds import create_generator
from cellfed_core.config import Scenario
from cellfed_core.coordination.progress import Progress
from cellfed_core.coordination.variants.registry import VariantRegistry
from cellfed_core.radio.emulator import RadioEmulator
from central_node.link.session import Session
from central_node.rounds.instructions import InstructionBuilder
from central_node.selection import Candidates, compute_max_wait_rounds
from central_node.selection.forecast import MIN_TIME_S, Channel, Forecast
from central_node.selection.policy_results import SelectionResult

# Above this number of (subnode, block) pairs, the trace contains only each subnode's median over blocks.
MAX_TRACED_PAIRS = 4096
TRACED_DECIMALS = {"gain_db": 2, "sinr_db": 2, "rate_bps": 0, "error_rate": 4}
TRACED_MCS_DECIMALS = {"mcs": 0, "retransmissions": 4}


class RoundLoad(NamedTuple):
    """A subnode's estimated cost for one round."""

    upload_bits: float
    other_s: float
    """The time for download and training."""
    other_j: float


@dataclass
class CandidateEstimator:
    """Builds the selection policy's input from member records and channel estimates."""

    scenario: Scenario
    radio: RadioEmulator
    instructions: InstructionBuilder
    variants: VariantRegistry
    progress: Progress

    def build_candidates(self, sessions: Sequence[Session], free_blocks: Sequence[int], is_limited: bool) -> Candidates:
        """Return the Candidates for `sessions` on `free_blocks`. `is_limited` caps the selection at the block count."""
        scenario, progress, weights = self.scenario, self.progress, self.scenario.selection.weights
        forecast = self._build_forecast(sessions, free_blocks)
        values: list[Any] = []
        for session in sessions:  # a single pass, since a large member list exceeds the CPU cache
            member = session.member
            values += (
                member.id,
                member.age_s,
                member.measured_s or 0.0,
                member.training_rows,
                member.last_round,
                nan if member.validation_loss is None else member.validation_loss,
                nan if member.update_norm is None else member.update_norm,
                member.energy_j,
                member.served_bps,
                member.cell,
            )
        ids = values[:: (field_count := len(values) // len(sessions))]
        del values[::field_count]
        table = np.frombuffer(array("d", values)).reshape(len(ids), -1).T.copy()
        age_s, measured_s, samples, last_round, loss, update_norm, spent_j, served_bps, cell = table
        # Without a radio, an unmeasured subnode gets the minimum time, so that it is selected and measured soon.
        measured_s = np.maximum(measured_s, MIN_TIME_S)
        return Candidates(
            ids=ids,
            age_s=age_s,
            time_s=np.median(forecast.default_channel.time_s, axis=1) if forecast else measured_s,
            weight=np.array([weights.get(subnode, 1.0) for subnode in ids]) if weights else np.ones(len(ids)),
            samples=samples,
            last_round=last_round.astype(np.int64),
            blocks=len(free_blocks) if is_limited else None,
            round=progress.round,
            settings=scenario.selection,
            rng=create_generator(scenario.seed, "selection", progress.round + progress.lost_rounds),
            loss=loss,
            update_norm=update_norm,
            energy_spent_j=spent_j,
            energy_left_j=np.maximum(self._battery_j - spent_j, 0),
            served_bps=served_bps,
            cell=cell.astype(np.int64),
            forecast=forecast,
            lost_rounds=progress.lost_rounds,
        )

    def filter_by_battery(self, sessions: list[Session], free_blocks: Sequence[int]) -> list[Session]:
        """Return the `sessions` whose battery covers a round at the median energy over `free_blocks`."""
        if self._battery_j == np.inf or not (forecast := self._build_forecast(sessions, free_blocks)):
            return sessions
        session_energies = zip(sessions, np.median(forecast.default_channel.energy_j, axis=1), strict=True)
        return [
            session for session, round_j in session_energies if session.member.energy_j + round_j <= self._battery_j
        ]

    def filter_by_coverage(self, sessions: list[Session]) -> list[Session]:
        """Return the `sessions` that are not in outage. An analog sum has no lowest scheme, and so no outage."""
        if not (network := self.radio.network) or self.scenario.uplink.access == "analog":
            return sessions
        return [
            session
            for session in sessions
            if not ((conditions := session.radio_link.conditions) and network.is_in_outage(conditions))
        ]

    @property
    def _battery_j(self) -> float:
        return (self.scenario.radio and self.scenario.radio.battery_j) or np.inf

    def _build_forecast(self, sessions: Sequence[Session], free_blocks: Sequence[int]) -> Forecast | None:
        ids = [session.id for session in sessions] if self.radio.network else []
        if not (ids and (uplinks := self.radio.estimate_uplinks(ids, free_blocks))):
            return None
        return Forecast(uplinks, *np.array([self.estimate_load(session) for session in sessions]).T)

    def estimate_load(self, session: Session) -> RoundLoad:
        """Return the estimated upload size, and the download and training cost, of `session`."""
        conditions, member = session.radio_link.conditions, session.member
        assert conditions
        variant = self.variants[member.variant]
        downlink_s = member.downlink_load * variant.downlink_bits / conditions.downlink_bps
        iterations = self.instructions.count_iterations(member)
        training_s = member.compute_load * self.instructions.estimate_training_s(session, iterations)
        energy_j = downlink_s * conditions.receive_w + training_s * conditions.compute_w
        return RoundLoad(member.uplink_load * variant.uplink_bits, downlink_s + training_s, energy_j)


def get_granted_channel(candidates: Candidates, choice: SelectionResult, columns: Mapping[int, int]) -> Channel:
    """Return the channel of each subnode in `choice` at its granted power, on its block in `columns`."""
    channel = candidates.channel
    if choice.power_dbm:
        power_dbm = channel.power_dbm[:, 0].copy()
        power_dbm[list(choice.power_dbm)] = list(choice.power_dbm.values())
        channel = candidates.channel_at(power_dbm)
    return Channel(*(values[choice.subnodes, [columns[index] for index in choice.subnodes]] for values in channel))


def build_selection_fields(
    candidates: Candidates, free_blocks: Sequence[int], granted: Channel | None, blocks: list[int]
) -> dict[str, Any]:
    """Return the Selection event fields for `candidates` on `free_blocks`, with the `granted` channels on `blocks`."""
    fields: dict[str, Any] = {"resource_blocks": candidates.blocks, "subnodes": candidates.ids}
    for name in ("age_s", "time_s", "weight", "samples", "loss", "update_norm", "energy_spent_j", "energy_left_j"):
        if np.isfinite(values := getattr(candidates, name)).any():
            fields[name] = values.round(6)
    if wait_limit := compute_max_wait_rounds(candidates):
        fields["max_wait_rounds"] = wait_limit
    if not (candidates.forecast and granted):
        return fields
    channel = candidates.forecast.default_channel
    is_traced_per_block = candidates.forecast.has_selective_blocks and channel.sinr_db.size <= MAX_TRACED_PAIRS
    fields |= {"served_bps": candidates.served_bps.round(), "arrival": candidates.arrival.round(4)}
    fields["granted"] = {"block": blocks, "power_dbm": granted.power_dbm.round(2), "arrival": granted.arrival.round(4)}
    for name, decimals in (TRACED_DECIMALS | (TRACED_MCS_DECIMALS if np.isfinite(granted.mcs).any() else {})).items():
        if np.isfinite(values := getattr(channel, name)).any():
            fields[name] = np.ascontiguousarray(values if is_traced_per_block else np.median(values, axis=1)).round(
                decimals
            )
            fields["granted"][name] = getattr(granted, name).round(decimals)
    return fields | ({"free_blocks": list(free_blocks)} if is_traced_per_block else {})
