"""The number of periodic features that a table supports."""

import math
import statistics
from collections.abc import Sequence

MAX_TOTAL_FREQUENCIES = 64
# Fewer frequencies resolve nothing that the perceptron alone does not.
MIN_FREQUENCIES_PER_FEATURE = 4
MAX_FREQUENCIES_PER_FEATURE = 12
# With fewer rows, periodic features fit noise sooner than structure.
ROWS_PER_FREQUENCY = 40


def choose_frequency_count(feature_count: int, row_counts: Sequence[int] | None) -> int:
    """Return the frequencies per feature for subnodes with the training `row_counts`, which are None if private."""
    total_count = MAX_TOTAL_FREQUENCIES
    if row_counts:
        # A personalized model learns from between one subnode's rows and all rows.
        effective_rows = math.sqrt(statistics.fmean(row_counts) * sum(row_counts))
        total_count = min(total_count, int(effective_rows / ROWS_PER_FREQUENCY))
    frequency_count = min(total_count // feature_count, MAX_FREQUENCIES_PER_FEATURE)
    return frequency_count if frequency_count >= MIN_FREQUENCIES_PER_FEATURE else 0
