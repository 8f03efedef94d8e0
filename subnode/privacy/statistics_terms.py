"""A subnode's terms of the private sums of names and column statistics."""

from collections.abc import Sequence

import numpy as np

from cellfed_core.aggregation.transforms.weighting import draw_secret_factor
from cellfed_core.config import SubnodeSettings
from cellfed_core.data.columns.features import find_column_indices, get_absent_column_value, is_category
from cellfed_core.privacy import name_terms, statistics
from cellfed_core.privacy.statistics import Moments
from cellfed_core.privacy.updates import encode_bounded_term
from cellfed_core.privacy.word_encoding import Words
from cellfed_core.protocol import pb

# A profile's weight is in rows; scaling it by a secret factor needs finer integer units.
WEIGHT_UNITS_PER_ROW = 1 << 16


def build_statistics_term(settings: SubnodeSettings, profile: pb.DataProfile, request: pb.StatisticsRequest) -> Words:
    """Return the unmasked term that `request` asks for. Under `epsilon` its norm is bounded."""
    secret_factor = draw_secret_factor(request.term)
    if request.statistic == pb.STATISTIC_NAMES:
        return name_terms.encode_names(list_names(settings, profile), secret_factor)
    moments = _collect_moments(settings, profile, request.sides)
    if not settings.privacy.epsilon:
        return statistics.encode_moments(moments, round(profile.training_rows * WEIGHT_UNITS_PER_ROW * secret_factor))
    is_radius = request.statistic == pb.STATISTIC_RADIUS
    with np.errstate(all="ignore"):
        vector = (statistics.build_radius_votes if is_radius else statistics.build_mean_vector)(moments, request.sides)
    return encode_bounded_term(vector, request.term.share * secret_factor)


def list_names(settings: SubnodeSettings, profile: pb.DataProfile) -> list[str]:
    """Return the prefixed class and category names of `profile` that are not public."""
    classes = () if settings.privacy.classes else profile.classes
    categories = filter(is_category, profile.features.names)
    class_terms = [name_terms.CLASS_PREFIX + name for name in classes]
    return class_terms + [name_terms.CATEGORY_PREFIX + name for name in categories]


def _collect_moments(
    settings: SubnodeSettings, profile: pb.DataProfile, sides: Sequence[pb.ColumnEstimate]
) -> list[Moments]:
    """Return the local moments for each of `sides`, in the federation's column order.

    Those of a category are NaN: its summed mean would reveal its row count, which identifies a subnode.
    """
    summaries = [summary for summary in (profile.features, profile.targets) if summary.mean]
    moments = []
    for summary, side in zip(summaries, sides, strict=True):
        means, variances = np.frombuffer(summary.mean), np.frombuffer(summary.variance)
        if side.names:
            order = np.array(find_column_indices(side.names, summary.names))
            missing_values = [get_absent_column_value(name, settings.data) for name in side.names]
            means = np.where(order < 0, missing_values, means[order])
            variances = np.where(order < 0, 0, variances[order])
            is_indicator = [is_category(name) for name in side.names]
            means, variances = (np.where(is_indicator, np.nan, values) for values in (means, variances))
        moments.append(Moments(means, variances))
    return moments
