"""`[privacy]` with `federation.cell_rounds` above 1: each cell decodes its sum, and the coordinator keeps the ledger.

A subnode is in one cell per round, so the cells' noisy sums of a round compose in parallel, as one release.
"""

from collections.abc import Sequence

from cellfed_core.aggregation.aggregate import Aggregate
from cellfed_core.aggregation.sum_decoder import SumDecoder
from cellfed_core.coordination.member import Member
from cellfed_core.coordination.signalling import SignalRelay
from cellfed_core.privacy.budget import PrivacyBudget
from cellfed_core.privacy.ledger import PrivacyLedger
from cellfed_core.protocol import pb


class DelegatingSumDecoder(SumDecoder):
    """The coordinator's side. A cell's sum reaches no subnode until the round concludes, after `decode_sum`."""

    async def prepare_sum(self, relay: SignalRelay, members: Sequence[Member]) -> pb.SumRequest:
        request, round = pb.SumRequest(), self._progress.round
        request.noise_multiplier = self.budget.noise_multiplier if self.budget else 0.0
        if self._scenario.privacy.secure_aggregation:
            request.term.repeated = self.ledger.may_have_unmasked(round)
            self.ledger.record_unmasking(round)
        return request

    async def decode_sum(self, aggregate: Aggregate, contributors: Sequence[Member], min_staleness: int) -> Aggregate:
        if self.budget and (contributors or self.budget.sampling_rate < 1):
            self.budget.record_release(self.budget.noise_multiplier, self.budget.sampling_rate, "S22")
        return aggregate


class CellLedger(PrivacyLedger):
    """A cell's view of the coordinator's ledger, which has recorded the unmasking already."""

    def __init__(self) -> None:
        self.is_repeated = False

    def may_have_unmasked(self, sum_number: int) -> bool:
        return self.is_repeated

    def record_unmasking(self, sum_number: int) -> None:
        pass


class CellBudget(PrivacyBudget):
    """Adds the noise in a cell. `DelegatingSumDecoder` records the release."""

    def record_release(self, noise_multiplier: float, rate: float, step: str, **trace_fields: object) -> None:
        pass
