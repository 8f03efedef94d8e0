"""Distinguishes a metric that is undefined on the rows, such as AUC with one class, from model divergence."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cellfed_core.data.shard import Rows
from cellfed_core.errors import CellfedError
from cellfed_core.models.tasks import Task

# The square of a larger prediction is close to overflowing a float32.
MAX_PREDICTION = 1e15


class UndefinedMetricError(CellfedError):
    """The task's `measure` raised a ValueError on the predictions of a model that has not diverged."""


def compute_metrics(task: Task, predictions: Any, rows: Rows, classes: NDArray[np.str_]) -> dict[str, float]:
    """Return the metrics of `task` for `predictions` on `rows`. None and NaN are dropped unless the model diverged."""
    try:
        metrics = task.measure(predictions, rows, classes)
    except ValueError as error:
        if has_diverged(predictions, task.labels):
            return {task.metric: math.nan}
        raise UndefinedMetricError(f"{task.metric} is undefined on these rows: ValueError: {error}") from error
    if not isinstance(metrics, dict) or task.metric not in (*metrics, "loss"):
        raise CellfedError(f"the task's measure gives no {task.metric!r}; it must return a dict that has it")
    values = {name: math.nan if value is None else float(value) for name, value in metrics.items()}
    defined = {name: value for name, value in values.items() if not math.isnan(value)}
    return values if len(defined) < len(values) and has_diverged(predictions, task.labels) else defined


def compute_defined_metrics(task: Task, predictions: Any, rows: Rows, classes: NDArray[np.str_]) -> dict[str, float]:
    """As `compute_metrics`, but return no metrics in place of an UndefinedMetricError."""
    try:
        return compute_metrics(task, predictions, rows, classes)
    except UndefinedMetricError:
        return {}


def has_diverged(predictions: Any, are_scores: bool) -> bool:
    """Return whether `predictions` has NaN or a magnitude above MAX_PREDICTION. With `are_scores`, -inf is valid."""
    if isinstance(predictions, Mapping):
        predictions = list(predictions.values())
    if isinstance(predictions, tuple | list):
        return any(has_diverged(child, are_scores) for child in predictions)
    values = np.asarray(predictions)
    if values.dtype.kind not in "fc":
        return False
    return not ((values.real if are_scores else np.abs(values)) < np.float64(MAX_PREDICTION)).all()
