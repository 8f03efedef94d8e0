"""A random forest and boosted trees with scikit-learn's defaults: what a practitioner would fit instead."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cellfed_core.data.shard import Rows, Shard
from cellfed_core.models.defined_metrics import compute_defined_metrics
from cellfed_core.models.tasks import Task

FOREST, BOOSTING = "random forest", "boosted trees"
# On fewer feature values, a tree's Python overhead exceeds its fit, which releases the interpreter lock.
MIN_THREADED_VALUES = 50_000


def evaluate_trees(
    kind: str, task: Task, shards: Sequence[Shard], pooled_rows: Sequence[Rows], is_local: bool, seed: int
) -> list[float]:
    """Return the test metric of each of `shards` under `task`, for the ensemble `kind` fitted with `seed`.

    It is fitted to `pooled_rows` or, if `is_local`, to the shard's training rows where it has any.
    """
    classes = np.unique(np.concatenate([rows.targets for rows in pooled_rows])) if task.labels else np.empty(0, str)
    fit_pooled, metrics = cache(lambda: _fit_ensemble(kind, pooled_rows, classes, seed)), []
    for shard in shards:
        is_fitted_locally = is_local and len(shard.training)
        predict = _fit_ensemble(kind, [shard.training], classes, seed) if is_fitted_locally else fit_pooled()
        metrics.append(compute_defined_metrics(task, predict(shard.test), shard.test, classes).get(task.metric, np.nan))
    return metrics


def _fit_ensemble(
    kind: str, training: Sequence[Rows], classes: NDArray[np.str_], seed: int
) -> Callable[[Rows], NDArray[Any]]:
    """Return a function from rows to predictions or, with `classes`, to each class's probability."""
    from sklearn import ensemble, multioutput

    training, options = [rows for rows in training if len(rows)], {"random_state": seed % 2**32}
    features = np.concatenate([rows.features.reshape(len(rows), -1) for rows in training])
    targets = np.concatenate([rows.targets for rows in training])
    weights = np.concatenate([np.ones(len(rows)) if rows.weights is None else rows.weights for rows in training])
    is_empty_column = np.isnan(features).all(axis=0)  # Boosting cannot bin such a column.
    if len(classes):
        present_classes, class_counts = np.unique(targets, return_counts=True)
        # Early stopping holds out a stratified sample, which needs two rows of each class.
        stopping = {"early_stopping": "auto" if class_counts.min() > 1 else False}
        boosting = ensemble.HistGradientBoostingClassifier(**options, **stopping)
        model = (
            boosting if kind == BOOSTING and len(present_classes) > 1 else ensemble.RandomForestClassifier(**options)
        )
    elif kind == BOOSTING:
        model = multioutput.MultiOutputRegressor(ensemble.HistGradientBoostingRegressor(**options))
    else:
        model, targets = ensemble.RandomForestRegressor(**options), targets[:, 0] if targets.shape[1] == 1 else targets
    # Only the fit is threaded: a threaded prediction would add the trees' outputs in a varying order.
    is_threaded = kind == FOREST and features.size >= MIN_THREADED_VALUES
    model.set_params(**{"n_jobs": -1} if is_threaded else {})
    model.fit(np.where(is_empty_column, 0, features), targets, sample_weight=None if (weights == 1).all() else weights)
    model.set_params(**{"n_jobs": None} if is_threaded else {})

    def predict(rows: Rows) -> NDArray[Any]:
        queries = np.where(is_empty_column, 0, rows.features.reshape(len(rows), -1))
        if not len(classes):
            return np.asarray(model.predict(queries)).reshape(len(rows), -1)
        probabilities = np.zeros((len(rows), len(classes)))
        probabilities[:, np.searchsorted(classes, model.classes_)] = model.predict_proba(queries)
        return probabilities

    return predict
