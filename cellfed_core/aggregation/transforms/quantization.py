"""`uplink.compression` under `[privacy]`: a random rotation, then unbiased rounding to integers that share a word.

The rotation makes all values nearly Gaussian with one variance, so a single range suits every tensor and subnode.
Suresh et al., "Distributed Mean Estimation with Limited Communication", ICML 2017.
"""

import math

import numpy as np

from cellfed_core.aggregation.transforms.base import SumPlan, Update, UpdateTransform
from cellfed_core.common.seeds import create_generator
from cellfed_core.common.vector_math import compute_distance
from cellfed_core.privacy import word_encoding
from cellfed_core.privacy.updates import MAGNITUDE_LIMBS
from cellfed_core.privacy.word_encoding import Words
from cellfed_core.protocol import pb
from cellfed_core.protocol.codec import build_compressor, build_upload_form
from cellfed_core.protocol.layout import Vector

# A term has at least MIN_LEVEL_COUNT positive levels. The rounding errors of many terms average out, so a word keeps
# two lanes as long as they hold TWO_LANE_LEVEL_COUNT levels.
MIN_LEVEL_COUNT, TWO_LANE_LEVEL_COUNT = 2, 7
# The range, in root mean squares: of a clipped vector, and of the last masked sum's terms, which may grow.
CLIPPED_RANGE, MASKED_RANGE = 4, 8
# A masked sum is discarded if its terms grew by more than this factor. The range shrinks by at most this per round.
MAX_GROWTH = 4
MEAN_SQUARE_ONE, MAX_MEAN_SQUARE = 2**180, 2.0**136


class Quantization(UpdateTransform):
    """Encodes the trainable values, or under `epsilon` the clipped vector, as the first `Update.words`.

    Without `epsilon` the terms' mean square follows, and sets the next range. The first sum has no range, so
    `FixedPoint` encodes its values.
    """

    def get_enabling_setting(self) -> str:
        is_enabled = self.settings.privacy.active_setting and self.settings.uplink.compression != "none"
        return "uplink.compression" if is_enabled else ""

    def prepare_sum(self, plan: SumPlan) -> None:
        self.plan, format, term_count = plan, plan.term.quantization, plan.max_term_count
        is_clipped = self.settings.privacy.epsilon
        plan.word_count += 0 if is_clipped else MAGNITUDE_LIMBS
        if not (is_clipped or plan.progress.update_rms):
            return
        bit_width = build_compressor(build_upload_form(self.settings.uplink, pb.PART_WHOLE)).bit_width or 8
        levels = max(2 ** (bit_width - 1) - 1, MIN_LEVEL_COUNT)
        format.lane_count = max(
            _count_lanes(levels, term_count), min(_count_lanes(TWO_LANE_LEVEL_COUNT, term_count), 2)
        )
        format.max_level = 2 ** (32 // format.lane_count - 1) - 1 - term_count  # each term may round up by 1
        if is_clipped:
            format.scale = format.max_level * math.sqrt(plan.value_count) / CLIPPED_RANGE
            # Rounding adds a variance of about step^2 / 6 to each value.
            format.sensitivity = math.sqrt(1 + (CLIPPED_RANGE * term_count / format.max_level) ** 2 / 5)
        else:
            format.scale = format.max_level / (MASKED_RANGE * plan.progress.update_rms)
        plan.word_count += math.ceil(plan.value_count / format.lane_count)

    def apply(self, update: Update) -> None:
        term, is_clipped = update.term, self.settings.privacy.epsilon
        values = np.nan_to_num((update.vector if is_clipped else update.values) * update.weight)
        if lane_count := term.quantization.lane_count:
            limit = term.share * term.quantization.max_level
            dither = np.random.default_rng(update.seed).random(len(values))
            scaled = np.nan_to_num(_compute_hartley(values * self._draw_signs(len(values))) * term.quantization.scale)
            integers = np.floor((scaled := scaled.clip(-limit, limit)) + dither).clip(None, math.ceil(limit))
            # The sensitivity bound of differential privacy. It holds for any input, since 0 is rounded to 0.
            max_norm = term.share * term.quantization.scale * term.quantization.sensitivity * (1 - 1e-9)
            while is_clipped and (norm := compute_distance(integers)) > max_norm:
                scaled *= 0.99 * max_norm / norm
                integers = np.floor(scaled + dither).clip(None, math.ceil(limit))
            update.words = word_encoding.pack_lanes(integers, lane_count)
        if not is_clipped:
            mean_square = min(np.square(values).sum() / max(len(values), 1) / term.share, MAX_MEAN_SQUARE)
            words = word_encoding.encode_wide_integers([round(mean_square * MEAN_SQUARE_ONE)], MAGNITUDE_LIMBS)
            update.words = np.concatenate([update.words, words])

    def invert(self, aggregate: Update) -> None:
        format, progress, count = aggregate.term.quantization, self.plan.progress, self.plan.value_count
        if format.lane_count:
            words = aggregate.words[: math.ceil(count / format.lane_count)]
            integers = word_encoding.unpack_lanes(words, format.lane_count) if len(words) else aggregate.vector
            values = _compute_hartley(integers[:count] / (format.scale * aggregate.weight)) * self._draw_signs(count)
            setattr(aggregate, "vector" if self.settings.privacy.epsilon else "values", values)
        if not self.settings.privacy.epsilon:
            (total,) = word_encoding.decode_wide_integers(aggregate.words[-MAGNITUDE_LIMBS:], MAGNITUDE_LIMBS)
            rms = math.sqrt(max(total, 0) / MEAN_SQUARE_ONE)
            if format.lane_count and rms > MAX_GROWTH * progress.update_rms:
                aggregate.discard_reason = f"masked updates of magnitude {rms:.3g} were outside the quantizer's range"
            progress.update_rms = max(rms, progress.update_rms / MAX_GROWTH) if rms else 0.0

    def _draw_signs(self, count: int) -> Vector:
        return create_generator(self.settings.seed, "rotation").integers(2, size=count, dtype=np.int8) * 2 - 1


def decode_term(words: Words, term: pb.TermInstruction) -> tuple[Vector, float]:
    """Return the numbers in the unmasked `words` of a clipped term, and the maximum L2 norm that `term` allows."""
    if not (format := term.quantization).lane_count:
        return word_encoding.decode_values(words), term.share
    integers = word_encoding.unpack_lanes(words, format.lane_count).astype(float)
    return integers, term.share * format.scale * format.sensitivity


def exceeds_bound(words: Words, term: pb.TermInstruction) -> bool:
    """Return True if the unmasked `words` of a clipped term exceed the norm or the range that `term` allows."""
    (values, max_norm), format = decode_term(words, term), term.quantization
    is_in_range = not format.lane_count or np.abs(values).max() <= math.ceil(term.share * format.max_level)
    return not is_in_range or compute_distance(values) > max_norm


def _count_lanes(level_count: int, term_count: int) -> int:
    """Return how many signed sums of `term_count` terms with `level_count` positive levels fit in a word."""
    return 32 // (((level_count + 1) * term_count).bit_length() + 1)


def _compute_hartley(values: Vector) -> Vector:
    """Return the Hartley transform of `values`, which is orthonormal and its own inverse."""
    spectrum = np.fft.fft(values, norm="ortho") if len(values) else values
    return np.asarray(spectrum.real - spectrum.imag)
