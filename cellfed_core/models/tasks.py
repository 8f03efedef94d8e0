"""Learning tasks: each names its default loss and computes metrics in the data's original units."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cellfed_core.common.registry import Registry
from cellfed_core.data.columns.degrees import compute_distances_m
from cellfed_core.data.shard import Rows

MULTILABEL_RANGE_ERROR = 'data.task "multilabel" cannot ignore a label, so its targets must be from 0 to 1'


@dataclass(frozen=True)
class Task:
    """A learning task: its primary metric, its default loss and the interpretation of its targets."""

    metric: str
    """The primary metric: a key of the dict that `measure` returns."""
    loss: str
    measure: Callable[[Any, Rows, NDArray[np.str_]], dict[str, float]]
    """Takes predictions (unscaled values, or a score per class), the true rows and the class names."""
    higher_is_better: bool = False
    labels: bool = False
    """Targets are class labels."""
    targets_share_unit: bool = False
    multilabel: bool = False
    """Each target is 0 or 1, and a prediction is its probability."""
    as_given: bool = False
    """`measure` receives the module's outputs and the targets in their original structure, shape and dtype."""


tasks: Registry[Task] = Registry("task")


def _apply_weights(values: NDArray[Any], rows: Rows) -> NDArray[Any]:
    """Multiply each row of `values` by its sample weight, with the weights scaled to a mean of 1."""
    return values if rows.weights is None else (values.T * (rows.weights / rows.weights.mean())).T


def _compute_mean(values: NDArray[Any], rows: Rows) -> float:
    return float(_apply_weights(values, rows).mean())


def _measure_position(predicted: NDArray[Any], rows: Rows, _: object) -> dict[str, float]:
    if rows.degrees:
        distances = compute_distances_m(predicted, rows.targets, rows.degrees)
    else:
        distances = np.linalg.norm(predicted - rows.targets, axis=1)
    if rows.weights is None:
        p90 = _compute_p90(distances)
    else:
        p90 = float(np.quantile(distances, 0.9, weights=rows.weights, method="inverted_cdf"))
    return {"mean_distance": _compute_mean(distances, rows), "p90_distance": p90}


def _compute_p90(values: NDArray[Any]) -> float:
    """Return the 90th percentile of `values`. `np.percentile` gives the same, but costs more than a forward pass."""
    ranked = np.sort(values)
    return np.nan if np.isnan(ranked[-1]) else float(np.interp(0.9 * (len(ranked) - 1), np.arange(len(ranked)), ranked))


def _measure_regression(predicted: NDArray[Any], rows: Rows, _: object) -> dict[str, float]:
    return {"rmse": float(np.sqrt(_compute_mean((predicted - rows.targets) ** 2, rows)))}


def _measure_classification(scores: NDArray[Any], rows: Rows, classes: NDArray[np.str_]) -> dict[str, float]:
    is_correct = classes[scores.argmax(axis=1)] == rows.targets
    metrics = {"accuracy": _compute_mean(is_correct, rows)}
    class_indices = np.unique(rows.targets, return_inverse=True)[1]
    # Balanced accuracy is the mean per-class recall. It is omitted if all rows have the same class.
    if class_indices.any():
        weights = np.ones(len(is_correct)) if rows.weights is None else rows.weights
        class_recalls = np.bincount(class_indices, is_correct * weights) / np.bincount(class_indices, weights)
        metrics["balanced_accuracy"] = float(np.mean(class_recalls))
    return metrics


def _measure_multilabel(probabilities: NDArray[Any], rows: Rows, _: object) -> dict[str, float]:
    is_predicted, is_true = probabilities > 0.5, rows.targets > 0.5
    # Micro-averaged: every label of every row counts once.
    true_positive_sum, predicted_sum, true_sum = (
        _apply_weights(mask, rows).sum() for mask in (is_predicted & is_true, is_predicted, is_true)
    )
    f1 = 2 * true_positive_sum / (predicted_sum + true_sum) if is_predicted.any() or is_true.any() else 1
    return {"f1": float(f1), "label_accuracy": _compute_mean(is_predicted == is_true, rows)}


def _measure_beam(scores: NDArray[Any], rows: Rows, classes: NDArray[np.str_]) -> dict[str, float]:
    ranked = classes[np.argsort(-scores, axis=1, kind="stable")[:, :3]]
    is_correct = ranked == rows.targets[:, None]
    metrics = {"top1": _compute_mean(is_correct[:, 0], rows), "top3": _compute_mean(is_correct.any(axis=1), rows)}
    if rows.side is not None:
        # The side data is every beam's gain in dB, and a label is a beam's index.
        selected_gain_db = rows.side[np.arange(len(rows)), ranked[:, 0].astype(int)]
        metrics["power_gap_db"] = _compute_mean(rows.side.max(axis=1) - selected_gain_db, rows)
    return metrics


def _measure_channel(predicted: NDArray[Any], rows: Rows, _: object) -> dict[str, float]:
    def compute_nmse(estimate: NDArray[Any]) -> float:
        error, power = (_apply_weights(values**2, rows).sum() for values in (estimate - rows.targets, rows.targets))
        return float(error / power)

    metrics = {"nmse": compute_nmse(predicted)}
    if rows.side is not None:
        # The side data is the least-squares estimate.
        metrics["least_squares_nmse"] = compute_nmse(rows.side)
        metrics["gain_over_least_squares_db"] = float(10 * np.log10(compute_nmse(rows.side) / metrics["nmse"]))
    return metrics


tasks.entries.update(
    position=Task("mean_distance", "distance", _measure_position, targets_share_unit=True),
    regression=Task("rmse", "squared_error", _measure_regression),
    classification=Task("accuracy", "cross_entropy", _measure_classification, higher_is_better=True, labels=True),
    beam=Task("top1", "cross_entropy", _measure_beam, higher_is_better=True, labels=True),
    channel=Task("nmse", "squared_error", _measure_channel, targets_share_unit=True),
    multilabel=Task("f1", "binary_cross_entropy", _measure_multilabel, higher_is_better=True, multilabel=True),
    # For these two tasks the subnode adds the loss metric, and for multitask one metric per head.
    multitask=Task("loss", "heads", lambda *_: {}, as_given=True),
    own_loss=Task("loss", "squared_error", lambda *_: {}, as_given=True),
    # These two tasks have no rows: echo has no metric, and a policy is evaluated by running episodes.
    echo=Task("none", "none", lambda *_: {}),
    reinforcement=Task("return", "negated_return", lambda *_: {}, higher_is_better=True),
)
