"""Chooses the fixed-point format of each masked sum, from the magnitudes that the previous sum reported."""

from dataclasses import dataclass

import numpy as np

from cellfed_core.coordination.progress import Progress
from cellfed_core.privacy.fixed_point import create_format
from cellfed_core.privacy.updates import LARGE_CHANGE_THRESHOLD, Magnitudes
from cellfed_core.protocol import pb

# A tensor's range is 2^HEADROOM_BITS times its last magnitude, which leaves 28 bits of precision: more than float32's.
HEADROOM_BITS, PRECISION_BITS = 14, 42
# The first sum has no previous magnitudes, so it uses more words.
INITIAL_EXPONENT, INITIAL_PRECISION_BITS = 24, 78
# The first sum is discarded if its largest magnitude has fewer significant bits than this.
MIN_SIGNIFICANT_BITS = 10
# An exponent decreases by at most this much per round, so that one small update does not make the next overflow.
MAX_EXPONENT_DECREASE = 4
# A subnode whose change exceeds both LARGE_CHANGE_THRESHOLD and 2^DIVERGENCE_BITS times the largest magnitude
# drops out.
DIVERGENCE_BITS = 10


@dataclass
class UpdateScale:
    """Adapts the per-tensor exponents of the fixed-point format across rounds."""

    progress: Progress
    tensor_count: int

    def __post_init__(self) -> None:
        self._initial_exponents = [INITIAL_EXPONENT] * self.tensor_count
        self._initial_max_change = 0.0

    def select_format(self, term_count: int) -> pb.FixedPointFormat:
        """Return the fixed-point format for the next sum of `term_count` terms."""
        if exponents := self.progress.update_exponents:
            format = create_format(term_count, PRECISION_BITS)
            format.max_change = max(LARGE_CHANGE_THRESHOLD, 2.0 ** (max(exponents) - HEADROOM_BITS + DIVERGENCE_BITS))
        else:
            format = create_format(term_count, INITIAL_PRECISION_BITS)
            format.max_change = self._initial_max_change
        format.exponents[:] = exponents or self._initial_exponents
        return format

    def adapt_format(self, magnitudes: Magnitudes, term_count: int) -> str | None:
        """Prepare the next format. Return the reason if the sum that reported `magnitudes` must be discarded."""
        is_initial, max_magnitude = not self.progress.update_exponents, magnitudes.by_tensor.max(initial=0)
        if is_initial and 0 < 3 * magnitudes.large_count <= term_count:
            self._initial_max_change = LARGE_CHANGE_THRESHOLD
            return (
                f"{magnitudes.large_count} of {term_count} masked updates "
                f"have a change above {LARGE_CHANGE_THRESHOLD:g}"
            )
        if not max_magnitude:
            return None
        current_exponents = np.array(self.progress.update_exponents or self._initial_exponents)
        # Every range is at least `max_magnitude`, since a tensor with small updates may have a large one in any round.
        exponents = np.frexp(np.maximum(magnitudes.by_tensor * 2.0**HEADROOM_BITS, max_magnitude))[1]
        min_magnitude = (
            2.0 ** (current_exponents.max() - INITIAL_PRECISION_BITS + MIN_SIGNIFICANT_BITS) if is_initial else 0
        )
        is_in_range = max_magnitude >= min_magnitude and (magnitudes.by_tensor <= 2.0**current_exponents).all()
        if not is_initial:
            self.progress.update_exponents = np.maximum(exponents, current_exponents - MAX_EXPONENT_DECREASE).tolist()
        elif is_in_range:
            self.progress.update_exponents = exponents.tolist()
        else:
            self._initial_exponents = exponents.tolist()
        if is_in_range:
            return None
        return f"masked updates of magnitude {max_magnitude:.3g} were outside the fixed-point range"
