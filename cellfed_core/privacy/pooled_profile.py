"""S501 under `[privacy]`: the initial subnodes' classes, categories and column statistics, collected only as sums.

coordinator                       subnodes
    | --- StatisticsRequest -------> |
    | <-- StatisticsUpload --------- |
"""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import TypeAlias

import numpy as np

from cellfed_core.config.schema.privacy import Privacy
from cellfed_core.coordination.signalling import SignalRelay
from cellfed_core.coordination.variants.scaling import get_feature_width
from cellfed_core.data.columns.features import is_category, merge_column_names
from cellfed_core.data.readers.table import normalize_name
from cellfed_core.errors import CellfedError, escape_unprintable
from cellfed_core.privacy import name_terms, statistics
from cellfed_core.privacy.accounting import NAMES_DELTA_FRACTION
from cellfed_core.privacy.budget import STATISTICS_SUM_COUNT, PrivacyBudget, compute_statistics_multiplier
from cellfed_core.privacy.ledger import FIRST_SUM_NUMBER
from cellfed_core.privacy.masked_sum import Summation
from cellfed_core.privacy.statistics import Moments
from cellfed_core.privacy.word_encoding import Words, decode_values
from cellfed_core.protocol import pb
from cellfed_core.protocol.layout import Vector

log = logging.getLogger("cellfed")

Statistic: TypeAlias = "pb.Statistic.ValueType"


@dataclass
class ProfileAggregator:
    """Computes a pooled data profile from exact sums, without differential privacy."""

    privacy: Privacy
    summation: Summation
    relay: SignalRelay
    """Reaches the initial subnodes."""

    def __post_init__(self) -> None:
        self._sum_count, self._connected = 0, list(self.relay.cohort)

    async def compute_pooled_profile(self, profiles: Sequence[pb.DataProfile]) -> pb.DataProfile:
        """Return one profile that represents the `profiles` of all initial subnodes."""
        profile = pb.DataProfile()
        profile.CopyFrom(profiles[0])
        profile.training_rows = 1
        discovered_names = (
            await self._discover_names() if any(subnode_profile.names_withheld for subnode_profile in profiles) else []
        )
        classes, categories = (
            [name[1:] for name in discovered_names if name[0] == prefix]
            for prefix in (name_terms.CLASS_PREFIX, name_terms.CATEGORY_PREFIX)
        )
        self._set_features(profile, profiles, categories)
        if not profile.outputs:
            profile.classes[:] = self.privacy.classes or classes
            if len(profile.classes) < 2:
                raise CellfedError(
                    "too few subnodes have each class to name it privately; list them in privacy.classes"
                )
        summary_widths = (profile.features, get_feature_width(profile)), (profile.targets, profile.outputs)
        if withheld := [(summary, width) for summary, width in summary_widths if summary.withheld]:
            initial_estimates = [_build_initial_estimate(*summary_width) for summary_width in withheld]
            estimates = await self._estimate_moments(initial_estimates)
            for (summary, _), (means, variances) in zip(withheld, estimates, strict=True):
                summary.mean, summary.variance = means.tobytes(), variances.tobytes()
        return profile

    def _set_features(self, profile: pb.DataProfile, profiles: Sequence[pb.DataProfile], categories: list[str]) -> None:
        summaries = [subnode_profile.features for subnode_profile in profiles]
        if not (columns := self._select_columns([summary.names for summary in summaries]) + categories):
            return
        units = {
            normalize_name(name): unit
            for summary in summaries
            for name, unit in zip(summary.names, summary.units, strict=False)
        }
        next_unit = max(units.values(), default=0) + 1
        profile.features.names[:], profile.input_shape[-1] = columns, len(columns)
        profile.features.units[:] = [
            units.get(normalize_name(name), next_unit + index) for index, name in enumerate(columns)
        ]

    def _select_columns(self, headers: Sequence[Sequence[str]]) -> list[str]:
        return list(merge_column_names(headers))

    async def _discover_names(self) -> list[str]:
        return list(await self._collect_name_weights())

    async def _collect_name_weights(self) -> dict[str, float]:
        words = await self._sum_statistic(pb.STATISTIC_NAMES, [], name_terms.TERM_WORD_COUNT)
        return name_terms.decode_name_weights(words)

    async def _estimate_moments(self, sides: list[pb.ColumnEstimate]) -> list[Moments]:
        total = await self._sum_statistic(pb.STATISTIC_MOMENTS, sides, statistics.count_moment_words(sides))
        return statistics.decode_pooled_moments(total, sides)

    async def _sum_statistic(self, statistic: Statistic, sides: list[pb.ColumnEstimate], size: int) -> Words:
        initial_count, summation = len(self.relay.cohort), self.summation
        while len(subnodes := self._connected) >= summation.min_term_count:
            # These sums are correlated, so a sum that lacks an initial subnode counts as a repeat of the first.
            sum_number = FIRST_SUM_NUMBER + self._sum_count * (len(subnodes) == initial_count)
            if not await summation.begin_sum(self.relay, subnodes, sum_number):
                break
            term = pb.TermInstruction(share=1 / initial_count, repeated=summation.is_repeated)
            request = pb.StatisticsRequest(statistic=statistic, term=term, sides=sides)
            responses, aggregate = await self.relay.send_requests(dict.fromkeys(subnodes, request), size)
            self._connected, words = list(responses), aggregate.words
            if (
                words is not None
                and (total := await summation.close_sum(words, self._connected, len(subnodes))) is not None
            ):
                self._sum_count += 1
                return total
        causes = [f"; {subnode}: {reason}" for subnode, reason in self.relay.failures.items()]
        raise CellfedError(
            f"too few initial subnodes remain for {self.privacy.active_setting}{min(causes, default='')}"
        )


@dataclass
class NoisyProfileAggregator(ProfileAggregator):
    """Computes a pooled data profile from differentially private sums."""

    budget: PrivacyBudget
    uses_local_scaling: bool
    """True if each subnode scales by its local statistics, so that no budget is spent on pooled ones."""

    def _select_columns(self, headers: Sequence[Sequence[str]]) -> list[str]:
        """Return the columns in most `headers`. Headers are public, but a rare access point reveals a location."""
        counts = Counter(normalize_name(name) for header in headers for name in header)
        return [name for name in merge_column_names(headers) if 2 * counts[normalize_name(name)] > len(headers)]

    async def _discover_names(self) -> list[str]:
        """Return the names whose noisy weight exceeds what a single subnode could reach, except with negligible
        probability.

        Gopi et al., "Differentially Private Set Union", ICML 2020: the weighted Gaussian.
        """
        weights = await self._collect_name_weights()
        multiplier = compute_statistics_multiplier(self.privacy) / 2
        noisy_weights = self.budget.release_noisy_sum(np.array(list(weights.values())), multiplier, 1.0, "S501")
        failure_probability = NAMES_DELTA_FRACTION * self.privacy.delta / name_terms.MAX_NAME_COUNT
        threshold = 1 - multiplier * NormalDist().inv_cdf(failure_probability)
        common_names = [name for name, weight in zip(weights, noisy_weights, strict=True) if weight > threshold]
        if rare_count := len(weights) - len(common_names):
            log.warning(
                "%d classes or categories are too rare to name privately, so the model lacks them; "
                "privacy.classes can list classes",
                rare_count,
            )
        return common_names

    async def _estimate_moments(self, sides: list[pb.ColumnEstimate]) -> list[Moments]:
        if self.uses_local_scaling:
            return [Moments(np.zeros(len(side.centres)), np.ones(len(side.centres))) for side in sides]
        multiplier = compute_statistics_multiplier(self.privacy)

        async def compute_noisy_mean(statistic: Statistic, size: int) -> tuple[Vector, float]:
            total = decode_values(await self._sum_statistic(statistic, sides, size)) * len(self.relay.cohort)
            count = len(self._connected) * (0.5 if self.summation.is_repeated else 1)
            return self.budget.release_noisy_sum(total, multiplier, 1.0, "S501") / count, multiplier / count

        for _ in range(STATISTICS_SUM_COUNT // 2):
            radius_count = statistics.count_radius_values(sides)
            statistics.update_radii(*await compute_noisy_mean(pb.STATISTIC_RADIUS, radius_count), sides)
            mean_count = statistics.count_mean_values(sides)
            estimates = statistics.update_means(*await compute_noisy_mean(pb.STATISTIC_MEAN, mean_count), sides)
        for side in sides:
            unscaled = (column for column, unit in enumerate(side.units) if not side.radii[unit])
            if unscaled_columns := [
                column for column in unscaled if not (side.names and is_category(side.names[column]))
            ]:
                example = f", such as {escape_unprintable(side.names[unscaled_columns[0]])!r}," if side.names else ""
                log.warning(
                    "%d columns%s stay unscaled: too few subnodes for this privacy.epsilon",
                    len(unscaled_columns),
                    example,
                )
        return estimates


def _build_initial_estimate(summary: pb.ColumnSummary, width: int) -> pb.ColumnEstimate:
    """Return a zero estimate of `width` columns. Latitude and longitude degrees differ in length, so each is a unit."""
    column_units = list(summary.units) if summary.units and not summary.degrees else range(width)
    units = np.unique(column_units, return_inverse=True)[1].tolist()
    return pb.ColumnEstimate(names=summary.names, units=units, centres=[0] * width, radii=[0] * (max(units) + 1))
