"""The trivial baseline predictor, evaluated on the same test rows as a model."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cellfed_core.data.shard import Rows
from cellfed_core.models.defined_metrics import compute_defined_metrics
from cellfed_core.models.tasks import Task


def compute_trivial_metric(
    task: Task,
    training_targets: NDArray[Any],
    rows: Rows,
    classes: NDArray[np.str_],
    training_weights: NDArray[Any] | None = None,
) -> dict[str, float]:
    """Return the primary metric of `task` for the trivial predictor on `rows`, under a `trivial_*` key.

    The predictor is `rows.last` if set, and otherwise the mean or most frequent class of `training_targets`, weighted
    by `training_weights`.
    """
    if task.labels:
        names, codes = np.unique(training_targets, return_inverse=True)
        counts = np.bincount(codes.ravel(), training_weights)
        class_fractions = dict(zip(names.tolist(), counts / counts.sum(), strict=True))
        key = "trivial_commonest_class"
        predictions = np.tile([class_fractions.get(name, 0.0) for name in classes], (len(rows), 1))
        if rows.last is not None:
            # Add to the scores, so that the remaining classes are ranked by frequency.
            key, predictions = "trivial_last_value", predictions + 2 * (rows.last[:, None] == classes)
    elif rows.last is not None:
        key, predictions = "trivial_last_value", rows.last
    else:
        mean = np.average(training_targets, axis=0, weights=training_weights)
        key, predictions = "trivial_mean", np.broadcast_to(mean, rows.targets.shape).copy()
    with np.errstate(all="ignore"):
        metrics = compute_defined_metrics(task, predictions, rows, classes)
    return {key: metrics[task.metric]} if task.metric in metrics else {}
