"""The coordinator's half of the update transforms: it plans each sum, and runs the inverses on the merged one."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from cellfed_core.aggregation.aggregate import Aggregate, SumLostError
from cellfed_core.aggregation.stale_terms import compute_staleness_weight
from cellfed_core.aggregation.transforms import create_transforms
from cellfed_core.aggregation.transforms.base import SumPlan, Update
from cellfed_core.config import Scenario
from cellfed_core.coordination.member import Member
from cellfed_core.coordination.progress import Progress
from cellfed_core.coordination.signalling import SignalRelay
from cellfed_core.coordination.variants.registry import VariantRegistry
from cellfed_core.privacy.budget import PrivacyBudget
from cellfed_core.privacy.ledger import PrivacyLedger
from cellfed_core.privacy.masked_sum import MaskedSummation, Summation
from cellfed_core.privacy.pooled_profile import NoisyProfileAggregator, ProfileAggregator
from cellfed_core.privacy.updates import get_sections
from cellfed_core.protocol import pb
from cellfed_core.radio.analog import create_scheme
from cellfed_core.storage.run_directory import RunDirectory
from cellfed_core.tracing.writer import TraceWriter


class SumDecoder:
    """Turns the cells' sum into the mean update. It owns the privacy budget, so noise is added once for all cells."""

    def __init__(
        self,
        scenario: Scenario,
        ledger: RunDirectory | PrivacyLedger,
        variants: VariantRegistry,
        progress: Progress,
        trace: TraceWriter,
        budget_class: type[PrivacyBudget] = PrivacyBudget,
    ) -> None:
        self._scenario, self._variants, self._progress = scenario, variants, progress
        self._transforms, self.summation, self.budget = create_transforms(scenario), Summation(), None
        self.quorum = scenario.federation.quorum
        if scenario.privacy.active_setting:
            if isinstance(ledger, RunDirectory):
                ledger = PrivacyLedger(ledger, scenario, has_started=progress.finished_rounds > 0)
            self.ledger = ledger
            if scenario.privacy.secure_aggregation:
                self.summation = MaskedSummation(ledger, trace)
            self.budget = budget_class(scenario, ledger, progress, trace) if scenario.privacy.epsilon else None

    async def pool_profiles(self, relay: SignalRelay, profiles: list[pb.DataProfile]) -> list[pb.DataProfile]:
        """Return the `profiles` of the subnodes of `relay` or, under `[privacy]`, one profile computed from sums."""
        scenario, arguments = self._scenario, (self._scenario.privacy, self.summation, relay)
        if self.budget:
            aggregator = NoisyProfileAggregator(*arguments, self.budget, scenario.data.scaling == "subnode")
            return [await aggregator.compute_pooled_profile(profiles)]
        if scenario.privacy.active_setting:
            return [await ProfileAggregator(*arguments).compute_pooled_profile(profiles)]
        return profiles

    @cached_property
    def _max_channel_gain(self) -> float:
        is_bounded = self._scenario.uplink.access == "analog" and self._scenario.privacy.epsilon
        return (create_scheme(self._scenario).max_gain or 1.0) if is_bounded else 1.0

    async def prepare_sum(self, relay: SignalRelay, members: Sequence[Member]) -> pb.SumRequest | None:
        """Return the format of the terms that the subnodes of `relay` send, or None if they send no terms."""
        # Under `epsilon`, the number of selected subnodes would leak the sample size.
        term_count = len(members if self.budget else relay.cohort)
        sections = get_sections(next(iter(self._variants.values())).layout)
        plan = self._plan = SumPlan(sections, self._progress, self.budget, term_count)
        plan.max_channel_gain = self._max_channel_gain
        for transform in self._transforms:
            transform.prepare_sum(plan)
        if not plan.word_count:
            return None
        is_open = await self.summation.begin_sum(relay, list(relay.cohort), self._progress.round)
        plan.term.repeated = self.summation.is_repeated
        row_count = sum(member.training_rows for member in members if member.id in relay.cohort)
        return pb.SumRequest(term=plan.term, word_count=plan.word_count, row_count=row_count, is_aborted=not is_open)

    async def decode_sum(self, aggregate: Aggregate, contributors: Sequence[Member], min_staleness: int) -> Aggregate:
        """Return `aggregate`, the updates of `contributors`, with its sum decoded. Raise SumLostError if that fails."""
        plan, header = self._plan, aggregate.header
        plan.max_term_weight = compute_staleness_weight(min_staleness)
        update = Update(plan.sections, term=plan.term, term_count=len(contributors))
        if aggregate.words is not None:
            quorum = 0 if (is_sampled := self.budget and self.budget.sampling_rate < 1) else self.quorum
            ids = [member.id for member in contributors]
            if (words := await self.summation.close_sum(aggregate.words, ids, quorum)) is None:
                return Aggregate()
            update.words = words
            weights = [1 if self.budget else member.training_rows for member in contributors]
            sample_count = plan.max_term_count if is_sampled else sum(weights)  # A Poisson sample's size is secret.
            header = pb.SummedUpdate(samples=sample_count, normalized_statistics=bool(self.budget))
        elif aggregate.mean is None or header.whole_model:
            return aggregate
        elif len(contributors) < self.quorum:
            return Aggregate()
        elif self.budget:  # The analog mean of `header.samples` clipped terms.
            update.vector = aggregate.mean * header.samples
            header = pb.SummedUpdate(samples=header.samples, normalized_statistics=True)
        else:
            update.vector = aggregate.mean.astype(float)
        for transform in reversed(self._transforms):
            transform.invert(update)
            if update.discard_reason:
                raise SumLostError(update.discard_reason)
        return Aggregate(mean=update.vector, header=header)

    def build_report(self) -> dict[str, Any]:
        """Return the privacy fields of the status and the summary."""
        privacy = self._scenario.privacy
        if not privacy.active_setting:
            return {}
        report = self.budget.build_report() if self.budget else {"epsilon": None}
        return {"privacy": report | {"secure_aggregation": privacy.secure_aggregation}}

    def build_model_metadata(self) -> dict[str, str]:
        """Return the privacy metadata for the global model's file."""
        return {"privacy_releases": self.budget.ledger.serialize_releases()} if self.budget else {}
