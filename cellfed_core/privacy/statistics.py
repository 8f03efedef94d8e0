"""Encoding of a subnode's column statistics as a term of a sum, and decoding of the pooled statistics.

Under differential privacy the columns' ranges are unknown, so a radius and a mean are estimated alternately, each from
the other. Each pass narrows the radius by about the noise on a mean.
"""

import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from cellfed_core.privacy import word_encoding
from cellfed_core.privacy.word_encoding import Words
from cellfed_core.protocol import pb
from cellfed_core.protocol.layout import Vector

# Represents means up to 2^128, with a resolution of 2^-100, over up to 2^48 rows.
MOMENT_LIMBS, MOMENT_ONE, MAX_MEAN = 32, 2**100, 2.0**128
RADII = 2.0 ** np.arange(-63, 65)
# Noise alone exceeds this many standard deviations with a probability of 2e-8.
VOTE_THRESHOLD_SIGMAS = 5.5
# The fraction of a term's squared norm allocated to the means. The distances use the remainder.
MEANS_FRACTION = 0.75


class Moments(NamedTuple):
    """One subnode's per-column means and variances, with NaN for a column without values."""

    means: Vector
    variances: Vector


def encode_moments(column_groups: Sequence[Moments], row_count: int) -> Words:
    """Encode the count, sum and sum of squares of each column in `column_groups`, over `row_count` rows."""
    means, variances = (np.concatenate(arrays) for arrays in zip(*column_groups, strict=True))
    integers: list[int] = []
    for mean, variance in zip(means.tolist(), variances.tolist(), strict=True):
        if abs(mean) + math.sqrt(variance) < MAX_MEAN:
            first_moment = round(mean * MOMENT_ONE)
            second_moment = first_moment**2 + round(variance * MOMENT_ONE**2)
            integers += (row_count, row_count * first_moment, row_count * second_moment)
        else:
            integers += 0, 0, 0
    return word_encoding.encode_wide_integers(integers, MOMENT_LIMBS)


def count_moment_words(column_groups: Sequence[pb.ColumnEstimate]) -> int:
    """Return the number of words in a moments term for `column_groups`."""
    return 3 * MOMENT_LIMBS * sum(len(group.units) for group in column_groups)


def decode_pooled_moments(total: Words, column_groups: Sequence[pb.ColumnEstimate]) -> list[Moments]:
    """Decode the sum `total` of moments terms into the pooled moments of each of `column_groups`."""
    sums, pooled = iter(word_encoding.decode_wide_integers(total, MOMENT_LIMBS)), []
    for row_count, first_moment, second_moment in zip(sums, sums, sums, strict=True):
        mean = Fraction(first_moment, (row_count or 1) * MOMENT_ONE)
        mean_square = Fraction(second_moment, (row_count or 1) * MOMENT_ONE**2) - mean**2
        pooled.append((float(mean), max(float(mean_square), 0.0)))
    group_sizes = [len(group.units) for group in column_groups]
    return [Moments(*arrays.T) for arrays in _split_by_group(np.array(pooled), group_sizes)]


def build_radius_votes(local_moments: Sequence[Moments], column_groups: Sequence[pb.ColumnEstimate]) -> Vector:
    """Return a one-hot vote over RADII for each unit in `column_groups`, from the distances of `local_moments`."""
    segments = []
    for moments, group in zip(local_moments, column_groups, strict=True):
        distances, votes = _compute_rms_distances(moments, group), np.zeros((len(group.radii), len(RADII)))
        # A constant column is excluded from the vote: its radius would shrink without limit and inflate the rows in
        # which it varies.
        is_voting = (distances > 0) & ((_average_by_unit(moments.variances, group) > 0) | (np.array(group.radii) == 0))
        radius_bins = np.searchsorted(RADII[:-1], distances[is_voting])
        votes[is_voting, radius_bins] = _compute_scale(len(group.radii), column_groups)
        segments.append(votes.ravel())
    return np.concatenate(segments)


def count_radius_values(column_groups: Sequence[pb.ColumnEstimate]) -> int:
    """Return the length of the radius vote vector for `column_groups`."""
    return len(RADII) * sum(len(group.radii) for group in column_groups)


def update_radii(mean: Vector, noise_std: float, column_groups: Sequence[pb.ColumnEstimate]) -> None:
    """Set each radius in `column_groups` to the largest one whose votes in `mean` are significant at `noise_std`.

    Adjacent bins are summed, since similar subnodes may fall on both sides of a bin edge.
    """
    vote_counts = [len(RADII) * len(group.radii) for group in column_groups]
    for votes, group in zip(_split_by_group(mean, vote_counts), column_groups, strict=True):
        for unit, counts in enumerate(votes.reshape(-1, len(RADII))):
            vote_threshold = VOTE_THRESHOLD_SIGMAS * math.sqrt(2) * noise_std
            significant_bins = np.flatnonzero(counts[:-1] + counts[1:] > vote_threshold)
            if len(significant_bins):
                group.radii[unit] = RADII[significant_bins[-1] + (counts[significant_bins[-1] + 1] > 2 * noise_std)]


def build_mean_vector(local_moments: Sequence[Moments], column_groups: Sequence[pb.ColumnEstimate]) -> Vector:
    """Return the offsets and distances of `local_moments` from the centres in `column_groups`, clipped to the radii."""
    segments = []
    for moments, group in zip(local_moments, column_groups, strict=True):
        distances, radii = _compute_rms_distances(moments, group), np.array(group.radii)
        divisors = np.where(radii > 0, np.maximum(radii, distances), np.inf)
        offsets = np.nan_to_num(moments.means - group.centres) / divisors[list(group.units)]
        segments += [
            offsets * _compute_mean_scale(group, column_groups),
            distances / divisors * _compute_distance_scale(group, column_groups),
        ]
    return np.concatenate(segments)


def count_mean_values(column_groups: Sequence[pb.ColumnEstimate]) -> int:
    """Return the length of the mean vector for `column_groups`."""
    return sum(len(group.units) + len(group.radii) for group in column_groups)


def update_means(mean: Vector, noise_std: float, column_groups: Sequence[pb.ColumnEstimate]) -> list[Moments]:
    """Update the centres in `column_groups` from the noisy `mean` vector, and return the current estimates.

    `noise_std` is the noise on each value. A unit without a radius gets mean 0 and variance 1.
    """
    estimates = []
    value_counts = [count_mean_values([group]) for group in column_groups]
    for values, group in zip(_split_by_group(mean, value_counts), column_groups, strict=True):
        units, radii = list(group.units), np.array(group.radii)
        offsets = values[: len(units)] / _compute_mean_scale(group, column_groups)
        # Shrink the offset towards zero by the fraction of it that noise would explain.
        squares = _average_by_unit(offsets**2, group)
        noise_variance = (noise_std / _compute_mean_scale(group, column_groups)) ** 2
        shrinkage = np.maximum(1 - noise_variance / np.maximum(squares, 1e-300), 0)
        group.centres[:] = np.array(group.centres) + offsets * (shrinkage * radii)[units]
        mean_squares = (values[len(units) :] / _compute_distance_scale(group, column_groups)) ** 2
        variance_ratio = np.clip(mean_squares - shrinkage * squares, 1 / 64, 1)
        estimates.append(Moments(np.array(group.centres), np.where(radii > 0, variance_ratio * radii**2, 1.0)[units]))
    return estimates


def _compute_rms_distances(moments: Moments, group: pb.ColumnEstimate) -> Vector:
    """Return the root mean square distance from the centre for each unit in `group`."""
    return np.asarray(np.sqrt(_average_by_unit(moments.variances + (moments.means - group.centres) ** 2, group)))


def _average_by_unit(values: Vector, group: pb.ColumnEstimate) -> Vector:
    return np.asarray(np.bincount(group.units, np.nan_to_num(values)) / np.bincount(group.units))


def _split_by_group(values: Vector, sizes: Sequence[int]) -> Iterator[Vector]:
    return iter(np.split(values, np.cumsum(sizes)[:-1]))


def _compute_scale(count: int, column_groups: Sequence[pb.ColumnEstimate]) -> float:
    return 1 / math.sqrt(count * len(column_groups))


def _compute_mean_scale(group: pb.ColumnEstimate, column_groups: Sequence[pb.ColumnEstimate]) -> float:
    return math.sqrt(MEANS_FRACTION) * _compute_scale(len(group.units), column_groups)


def _compute_distance_scale(group: pb.ColumnEstimate, column_groups: Sequence[pb.ColumnEstimate]) -> float:
    return math.sqrt(1 - MEANS_FRACTION) * _compute_scale(len(group.radii), column_groups)
