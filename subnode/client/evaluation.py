"""S702, S903, S1104: builds a test result from the losses of the models under test."""

import math
from collections.abc import Sequence

import numpy as np

from cellfed_core.protocol import pb
from cellfed_core.protocol.layout import Vector

_FIELDS_BY_RESULT_FORM = {
    pb.RESULT_FORM_FLAG: {"tested_type", "global_above", "individualized_above"},
    pb.RESULT_FORM_WINNER: {"tested_type", "gain", "gain_error", "candidate_gains"},
}


def build_test_result(
    signalling: pb.TestSignalling,
    model_type: "pb.ModelType.ValueType",
    global_losses: Vector | None,
    candidate_losses: Sequence[Vector],
    bounds_losses: bool = False,
) -> pb.TestResult | None:
    """Return the result that `signalling` requests, from the per-row `global_losses` and `candidate_losses`.

    None means that no result is sent. Without validation rows, the result contains only `model_type`. With
    `bounds_losses`, the losses are cross-entropies, and the gains compare their bounded form.
    """
    result = pb.TestResult(tested_type=model_type)
    means = [_compute_mean_loss(losses) for losses in candidate_losses if len(losses)]
    if means:
        result.individualized_loss = min(means)
        result.individualized_above = min(means) > signalling.threshold
    if global_losses is not None and len(global_losses):
        result.global_loss = _compute_mean_loss(global_losses)
        result.global_above = result.global_loss > signalling.threshold
    if means and global_losses is not None:
        if bounds_losses:
            global_losses, *candidate_losses = map(_bound_cross_entropy, (global_losses, *candidate_losses))
        global_mean, *means = map(_compute_mean_loss, (global_losses, *candidate_losses))
        scale = max(abs(global_mean), 1e-12)
        result.candidate_gains[:] = [(global_mean - mean) / scale for mean in means]
        result.gain = max(result.candidate_gains)
        paired_differences = global_losses - candidate_losses[means.index(min(means))]
        if len(paired_differences) > 1:
            result.gain_error = paired_differences.std(ddof=1) / math.sqrt(len(paired_differences)) / scale
        else:
            result.gain_error = 0.0
    if signalling.form == pb.RESULT_FORM_SILENT and _can_omit_result(result, signalling.margin):
        return None
    for field, _ in result.ListFields():
        if field.name not in _FIELDS_BY_RESULT_FORM.get(signalling.form, {field.name}):
            result.ClearField(field.name)  # type: ignore[arg-type]
    return result


def _bound_cross_entropy(losses: Vector) -> Vector:
    """Return (1 - p)^2 for the probability p of each row's label.

    Confident mistakes dominate the cross-entropy, so it prefers a less confident mixture, even if less accurate.
    """
    bounded: Vector = np.expm1(-losses) ** 2
    return bounded


def _compute_mean_loss(losses: Vector) -> float:
    """Return the mean of `losses`, or 1e30 if it is not finite, so that a diverged model ranks last."""
    mean = float(losses.mean())
    return mean if math.isfinite(mean) else 1e30


def _can_omit_result(result: pb.TestResult, margin: float) -> bool:
    is_global = result.tested_type == pb.MODEL_TYPE_GLOBAL
    is_above_threshold = result.global_above if is_global else result.individualized_above
    is_other_type_better = result.HasField("gain") and is_global == (result.gain > margin)
    return not is_above_threshold and not is_other_type_better
