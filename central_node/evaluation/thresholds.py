"""Loss thresholds, defined as multiples of other losses because a loss has no absolute scale."""

NO_THRESHOLD = 1e30


def scale_loss(loss: float, factor: float) -> float:
    """Return a loss `factor` times worse than `loss`, which may be negative (a negated return)."""
    return loss + (factor - 1) * abs(loss)


def compute_threshold(fixed_threshold: float | None, factor: float, median_loss: float | None) -> float:
    """Return `fixed_threshold` if it is set, else `factor` times `median_loss`, else NO_THRESHOLD."""
    if fixed_threshold is not None:
        return fixed_threshold
    return NO_THRESHOLD if median_loss is None else scale_loss(median_loss, factor)
