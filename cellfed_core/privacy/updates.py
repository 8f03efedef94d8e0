"""Encoding of a model update as a term of a sum, and decoding of the mean update. Parts are in ascending order."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from cellfed_core.common.vector_math import compute_distance
from cellfed_core.errors import CellfedError
from cellfed_core.privacy import word_encoding
from cellfed_core.privacy.batch_norm import find_running_statistics
from cellfed_core.privacy.fixed_point import decode_digits, encode_digits
from cellfed_core.privacy.word_encoding import Words
from cellfed_core.protocol import pb
from cellfed_core.protocol.framing import ProtocolError
from cellfed_core.protocol.layout import FEDERATED_PARTS, Layout, Part, PartLayout, Vector

# A change up to this value never excludes a subnode from a masked sum.
LARGE_CHANGE_THRESHOLD = 128.0
MAX_WORDS_PER_VALUE = 8
# Each value of a buffer has the scale of its own feature, so buffers have 79 integer and 80 fractional bits.
BUFFER_LIMBS, BUFFER_ONE, MAX_BUFFER_CHANGE = 10, 2**80, 2.0**78
# Magnitudes cover the range of float32.
MAGNITUDE_LIMBS, MAGNITUDE_ONE, MAX_MAGNITUDE = 20, 2**180, 2.0**128
# Fractions of a clipped term's squared norm: for running statistics, for other buffers, and for each clip norm's vote.
STATISTICS_FRACTION, BUFFERS_FRACTION, VOTE_FRACTION = 0.3, 0.1, 0.02
# The initial and maximum clip norm of the running statistics, as a root mean square of their scale-free coordinates.
MAX_STATISTICS_RMS = 0.7


class UpdateSections:
    """The indices of an update's trainable values, running statistics and other buffers."""

    def __init__(self, layout: Layout) -> None:
        parts = [layout[part] for part in sorted(layout) if part in FEDERATED_PARTS]
        slots = [slot for part in parts for slot in part.slots]
        sizes = [slot.span.stop - slot.span.start for slot in slots]
        statistics = {slot.name for part in parts for pair in find_running_statistics(part) for slot in pair}
        self.size = sum(sizes)
        self.buffers = np.flatnonzero(np.repeat(np.array([slot.buffer for slot in slots], bool), sizes))
        is_counter = np.repeat(np.array([slot.dtype.kind in "iub" for slot in slots], bool), sizes)
        is_statistic = np.repeat(np.array([slot.name in statistics for slot in slots], bool), sizes)
        self.statistics = np.flatnonzero(is_statistic)
        self.other_real_buffers = self.buffers[~(is_counter | is_statistic)[self.buffers]]
        self.tensor_sizes = [size for slot, size in zip(slots, sizes, strict=True) if size and not slot.buffer]
        """The sizes of the non-empty trainable tensors."""
        self.trainable_size = self.size - len(self.buffers)
        self.trainable = np.delete(np.arange(self.size), self.buffers) if len(self.buffers) else slice(None)


def get_sections(layout: Layout) -> UpdateSections:
    """Return the cached `UpdateSections` of `layout`."""
    return _build_sections(tuple(layout.items()))


@lru_cache(maxsize=4)
def _build_sections(parts: tuple[tuple[Part, PartLayout], ...]) -> UpdateSections:
    return UpdateSections(dict(parts))


class Magnitudes(NamedTuple):
    """Summary of the update magnitudes in one sum, used to select the fixed-point ranges."""

    by_tensor: Vector
    """The weighted mean over the subnodes of each tensor's largest absolute change. It bounds the sum's values."""
    large_count: int
    """The number of subnodes with a change above LARGE_CHANGE_THRESHOLD."""
    total_weight: float


class WeightedUpdate:
    """Word encoding of an update: trainable values in `format`, then buffers, weight and `Magnitudes` as wide
    integers.
    """

    def __init__(self, sections: UpdateSections, format: pb.FixedPointFormat) -> None:
        tensor_count = len(sections.tensor_sizes)
        if len(format.exponents) != tensor_count or format.words_per_value > MAX_WORDS_PER_VALUE:
            raise ProtocolError(f"the fixed-point format does not fit a model with {tensor_count} trainable tensors")
        self._sections, self._format = sections, format
        self._buffers_start = format.words_per_value * sections.trainable_size
        self._magnitudes_start = self._buffers_start + BUFFER_LIMBS * len(sections.buffers)
        self.size = self._magnitudes_start + MAGNITUDE_LIMBS * (tensor_count + 2)

    def encode_term(self, update: Vector, weight: float) -> Words:
        """Encode `update` scaled by `weight`. Raise CellfedError if a value is non-finite or exceeds its limit."""
        sections = self._sections
        trainable, buffers = update[sections.trainable], update[sections.buffers]
        magnitudes = np.maximum.reduceat(np.abs(trainable), np.cumsum([0, *sections.tensor_sizes])[:-1])
        max_change = min(self._format.max_change or math.inf, MAX_MAGNITUDE)
        for values, limit in ((magnitudes, max_change), (buffers, MAX_BUFFER_CHANGE)):
            if not (largest := np.abs(values).max(initial=0)) <= limit:
                error_message = f"an oversized update: a change of {largest:.3g}, where the limit is {limit:.3g}"
                raise CellfedError(error_message if math.isfinite(largest) else "non-finite values")
        scalars = [math.ceil(value * weight * MAGNITUDE_ONE) for value in [1.0, *magnitudes.tolist()]]
        return np.concatenate(
            [
                encode_digits(trainable * self._expand_per_tensor(weight / self._get_ranges()), self._format),
                word_encoding.encode_wide_integers(
                    (round(value * weight * BUFFER_ONE) for value in buffers.tolist()), BUFFER_LIMBS
                ),
                word_encoding.encode_wide_integers(
                    [*scalars, int(magnitudes.max(initial=0) > LARGE_CHANGE_THRESHOLD)], MAGNITUDE_LIMBS
                ),
            ]
        )

    def decode_sum(self, total: Words) -> tuple[Vector, Magnitudes]:
        """Return the weighted mean update, which is valid if no tensor's magnitude exceeds its range."""
        sections, mean = self._sections, np.zeros(self._sections.size)
        digits, buffers, scalars = np.split(total, [self._buffers_start, self._magnitudes_start])
        weight, *magnitudes, large_count = word_encoding.decode_wide_integers(scalars, MAGNITUDE_LIMBS)
        if len(digits):
            mean[sections.trainable] = decode_digits(digits, self._format) * self._expand_per_tensor(self._get_ranges())
        mean[sections.buffers] = [
            value / BUFFER_ONE for value in word_encoding.decode_wide_integers(buffers, BUFFER_LIMBS)
        ]
        by_tensor = np.array([magnitude / (weight or 1) for magnitude in magnitudes])
        total_weight = weight / MAGNITUDE_ONE or 1
        return mean / total_weight, Magnitudes(by_tensor, large_count, total_weight)

    def _get_ranges(self) -> Vector:
        return np.asarray(2.0 ** np.array(self._format.exponents))

    def _expand_per_tensor(self, values: Vector) -> Vector:
        return np.repeat(values, self._sections.tensor_sizes)


class ClippedUpdate:
    """Encodes an update with L2 norm at most 1: each section clipped and divided by its clip norm, then one vote per
    norm.

    A vote is log(norm / clip norm), clamped to [-1, 1]. Integer buffers are omitted and never change. Running
    statistics are in the coordinates of `batch_norm.py`.
    """

    def __init__(self, sections: UpdateSections) -> None:
        self._update_size = sections.size
        self._sections = [(sections.trainable, sections.trainable_size)]
        fractions, self.max_clip_norms = list[float](), [math.inf]
        for indices, fraction, max_rms in (
            (sections.other_real_buffers, BUFFERS_FRACTION, math.inf),
            (sections.statistics, STATISTICS_FRACTION, MAX_STATISTICS_RMS),
        ):
            if len(indices):
                self._sections.append((indices, len(indices)))
                fractions.append(fraction)
                self.max_clip_norms.append(max_rms * math.sqrt(len(indices)))
        self.clip_norm_count = len(self._sections)
        self._section_norms = np.sqrt([1 - sum(fractions) - VOTE_FRACTION * self.clip_norm_count, *fractions])
        self.size = sum(size for _, size in self._sections) + self.clip_norm_count

    def build_clipped_vector(self, update: Vector, clip_norms: Sequence[float]) -> Vector:
        """Clip each section of `update` to its entry in `clip_norms`, and append the votes."""
        segments, votes = [], []
        for (indices, _), section_norm, clip_norm in zip(self._sections, self._section_norms, clip_norms, strict=True):
            if not math.isfinite(norm := compute_distance(values := update[indices])):
                raise CellfedError("non-finite values")
            segments.append(values * (section_norm / max(norm, clip_norm)))
            votes.append(np.clip(math.log(max(norm / clip_norm, 1e-9)), -1, 1) * math.sqrt(VOTE_FRACTION))
        return np.concatenate([*segments, votes])

    def decode_update_and_votes(self, mean: Vector, clip_norms: Sequence[float]) -> tuple[Vector, Vector]:
        """Split the `mean` of the clipped vectors into the update, rescaled by `clip_norms`, and the mean votes."""
        update, start = np.zeros(self._update_size), 0
        for (indices, size), section_norm, clip_norm in zip(
            self._sections, self._section_norms, clip_norms, strict=True
        ):
            update[indices] = mean[start : start + size] * (clip_norm / section_norm)
            start += size
        return update, mean[start:] / math.sqrt(VOTE_FRACTION)


def encode_bounded_term(vector: Vector, weight: float) -> Words:
    """Encode `vector` with an L2 norm of at most `weight`, for any input. This is the differential privacy sensitivity
    bound.
    """
    norm = float(np.linalg.norm(vector)) * (1 + 1e-9)
    return word_encoding.encode_truncated(
        vector * (weight / max(norm, 1)) if math.isfinite(norm) else np.zeros(len(vector))
    )
