"""Selection under differential privacy.

The selection must not depend on any subnode's rows; otherwise one subnode's data could change many terms of the sum.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from cellfed_core.privacy import secure_random
from cellfed_core.privacy.sampling import compute_sampling_rate
from cellfed_core.protocol.layout import Vector
from central_node.link.session import Session
from central_node.rounds.estimates import CandidateEstimator, RoundLoad, build_selection_fields
from central_node.rounds.planning import ResourceGrant, RoundPlan, RoundPlanner
from central_node.selection import Candidates


class DataIndependentEstimator(CandidateEstimator):
    """Reports every subnode as having one batch of rows, no loss, and no history except its selections."""

    def build_candidates(self, sessions: Sequence[Session], free_blocks: Sequence[int], is_limited: bool) -> Candidates:
        base_candidates, ones = super().build_candidates(sessions, free_blocks, is_limited), np.ones(len(sessions))
        nan_values = ones * np.nan
        time_s = base_candidates.time_s if base_candidates.forecast else ones
        return replace(
            base_candidates,
            time_s=time_s,
            samples=ones,
            loss=nan_values,
            update_norm=nan_values,
            energy_spent_j=0 * ones,
        )

    def estimate_load(self, session: Session) -> RoundLoad:
        conditions, training = session.radio_link.conditions, self.scenario.training
        variant = self.variants[session.member.variant]
        assert conditions
        downlink_s = variant.downlink_bits / conditions.downlink_bps
        training_s = (
            (training.epochs or training.iterations)
            * training.batch_size
            / self.instructions.get_training_speed(session)
        )
        energy_j = downlink_s * conditions.receive_w + training_s * conditions.compute_w
        return RoundLoad(variant.uplink_bits, downlink_s + training_s, energy_j)


class PoissonPlanner(RoundPlanner):
    """Samples each member independently and secretly. The sample may be empty, or share resource blocks."""

    def plan_round(
        self,
        members: list[Session],
        excluded_ids: Collection[str],
        busy: Mapping[str, ResourceGrant | None],
        quorum: int,
        min_selected: int,
    ) -> RoundPlan:
        rate, links = compute_sampling_rate(self.scenario), [session.radio_link for session in members]
        sampled_indices = np.flatnonzero(secure_random.draw_uniform(len(members)) < rate)
        selected = [members[index] for index in sampled_indices]
        self.radio.record_positions([session.id for session in members])
        self.radio.update_link_conditions(links)
        free_blocks = self._list_free_blocks(len(members), {})
        candidates = self.estimator.build_candidates(members, free_blocks, is_limited=False)
        self._record_selection(
            selected, **build_selection_fields(candidates, free_blocks, None, []), sampling_rate=rate
        )
        if self.scenario.radio:
            self._assign_shared_blocks(members, selected, len(free_blocks))
        # A block index would leak how many subnodes were sampled before it, so the plan grants no blocks.
        return RoundPlan(members, selected, {}, _estimate_round_length(candidates.time_s, rate), is_secret=True)

    def _assign_shared_blocks(self, members: Sequence[Session], selected: Sequence[Session], block_count: int) -> None:
        selected_per_cell, blocks = Counter[int](), {}
        for session in selected:
            blocks[session.id] = selected_per_cell[session.member.cell] % block_count
            selected_per_cell[session.member.cell] += 1
        self.radio.update_link_conditions([session.radio_link for session in members], blocks)
        users_per_block = Counter((session.member.cell, blocks[session.id]) for session in selected)
        for session in selected:
            link = session.radio_link
            assert link.conditions
            rate_bps = link.conditions.uplink_bps / users_per_block[link.cell, blocks[session.id]]
            link.conditions = link.conditions._replace(uplink_bps=rate_bps)


def _estimate_round_length(times_s: Vector, rate: float) -> float:
    """Estimate the maximum of `times_s` over a sample of the expected size.

    The planned length advances positions and handovers, which subnodes observe, so it must not depend on the sample.
    """
    return float(np.quantile(times_s, 1 - 1 / (rate * len(times_s) + 1), method="higher")) if len(times_s) else 0.0
