"""Scores a run on labelled rows: each member with its personalized model, other ids with the global model."""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from cellfed.api.inputs.collections import Collate
from cellfed.api.inputs.evaluation_data import IndexedRows, read_test_sets, run_model
from cellfed.inference.model_set import ModelSet
from cellfed.inference.trained_model import TrainedModel
from cellfed_core.config import Scenario
from cellfed_core.data.columns.degrees import find_degree_columns
from cellfed_core.data.partition import DataPartition
from cellfed_core.data.readers.prediction_rows import read_labelled_partitions, select_model_features
from cellfed_core.data.sample_weights import concatenate_weights
from cellfed_core.data.shard import Rows
from cellfed_core.data.trivial_metric import compute_trivial_metric
from cellfed_core.data.validation.duplicate_labels import reject_near_duplicates
from cellfed_core.errors import CellfedError
from cellfed_core.models.defined_metrics import UndefinedMetricError, compute_defined_metrics
from cellfed_core.models.tasks import Task, tasks
from cellfed_core.protocol import pb
from cellfed_core.storage.model_files import read_model_spec
from subnode.learners.scoring import EvaluatedBatch, Scorer, attach_weights


class Run(Protocol):
    """The members of `Result` that evaluation needs."""

    @property
    def scenario(self) -> Scenario: ...

    def open_models(self) -> ModelSet: ...

    def model(self, subnode: str | None) -> TrainedModel: ...


class Scores(NamedTuple):
    """Metrics per subnode and over all rows."""

    subnodes: dict[str, dict[str, Any]]
    """By subnode id: `test_rows`, `metrics`, and the task's `metric`, which is None where it is undefined."""
    all_rows: dict[str, float]


def evaluate(
    run: Run,
    data: Path | Mapping[Any, Any],
    subnode: str | None,
    target_names: Sequence[str],
    collate: Collate | None,
) -> dict[str, Any]:
    """Score `run` on `data`, a file or a mapping of test sets. If `subnode` is set, its model scores all rows."""
    scenario, model_set = run.scenario, run.open_models()
    members = model_set.subnodes
    if not (model_paths := sorted(model_set.directory.models.glob("*.safetensors"))):
        raise CellfedError("the run has no model")
    model_spec = read_model_spec(model_paths[0])
    test_sets = (
        _read_partitions(data, scenario, model_spec, target_names)
        if isinstance(data, Path)
        else read_test_sets(data, collate, scenario, model_spec)
    )
    trained_ids = [subnode_id for subnode_id in members if model_set.get_path(subnode_id).exists()]
    reject_near_duplicates([*trained_ids, *test_sets], "ids", scenario.data)
    model_ids = {subnode_id: subnode or (subnode_id if subnode_id in trained_ids else None) for subnode_id in test_sets}
    load_model = cache(run.model)
    models = {subnode_id: load_model(model_id) for subnode_id, model_id in model_ids.items()}
    if partitions := {subnode_id: rows for subnode_id, rows in test_sets.items() if isinstance(rows, DataPartition)}:
        scores = _score_partitions(scenario, partitions, models, model_spec)
    else:
        collections = {subnode_id: rows for subnode_id, rows in test_sets.items() if isinstance(rows, IndexedRows)}
        scores = score_collections(scenario, collections, models)
    subnodes = {
        subnode_id: {
            "model": model_id,
            **scores.subnodes[subnode_id],
            "type": members[model_id]["type"] if model_id else "global",
        }
        for subnode_id, model_id in model_ids.items()
    }
    metric = aggregate_subnode_metrics(tasks[scenario.data.task], subnodes.values())
    metric["left_out"] = [subnode_id for subnode_id, entry in subnodes.items() if entry["metric"] is None]
    return {"metric": metric, "all_rows": scores.all_rows, "subnodes": subnodes}


def _read_partitions(
    path: Path, scenario: Scenario, model_spec: pb.Blueprint, names: Sequence[str]
) -> dict[str, DataPartition]:
    settings = scenario.data
    settings = settings.model_copy(update={"targets": [*(names or settings.targets or model_spec.targets.names)]})
    if not settings.targets and not settings.beam_powers:
        raise CellfedError(f"this run did not train on named columns; name the target column of {path} with --target")
    expected_features = model_spec.features.names if scenario.model.alignment == "none" else ()
    partitions = read_labelled_partitions(settings, path, expected_features)
    if not model_spec.form.HasField("ignore_index") or not model_spec.classes:
        return partitions
    label = str(model_spec.form.ignore_index)
    indices = {name: np.flatnonzero(partition.rows.targets != label) for name, partition in partitions.items()}
    partitions = {
        name: partition.select_rows(indices[name]) for name, partition in partitions.items() if len(indices[name])
    }
    if not partitions:
        raise CellfedError(f"{path} has no label other than the loss's ignore_index, {label}")
    return partitions


def _score_partitions(
    scenario: Scenario,
    partitions: Mapping[str, DataPartition],
    models: Mapping[str, TrainedModel],
    model_spec: pb.Blueprint,
) -> Scores:
    """Score `partitions` that were read after the run. The trivial baseline is computed from their targets."""
    if len({partition.rows.targets.shape[1:] for partition in partitions.values()}) > 1:
        raise CellfedError("the subnodes differ in their number of targets, so evaluate each one separately")
    baseline_rows = concatenate_targets([partition.rows for partition in partitions.values()])
    if model_spec.classes:
        all_labels = [*model_spec.classes, *np.unique(baseline_rows.targets).tolist()]
        reject_near_duplicates(all_labels, "labels", scenario.data)
    else:
        target_names = next(iter(partitions.values())).target_names
        degrees = find_degree_columns(target_names, baseline_rows.targets, scenario.data)
        partitions = {
            name: replace(partition, rows=replace(partition.rows, degrees=degrees))
            for name, partition in partitions.items()
        }
    return score_tables(scenario, partitions, models, baseline_rows)


def score_tables(
    scenario: Scenario, partitions: Mapping[str, DataPartition], models: Mapping[str, TrainedModel], baseline_rows: Rows
) -> Scores:
    """Score each partition with the model of its id. The trivial baseline uses the targets of `baseline_rows`."""
    task, subnodes, predictions = tasks[scenario.data.task], {}, []
    classes = np.array(max((model.classes for model in models.values()), key=len), str)
    for subnode_id, partition in partitions.items():
        model = models[subnode_id]
        predicted = model.compute_outputs(select_model_features(partition, model.feature_names, scenario.data))
        if not task.labels and predicted.size != partition.rows.targets.size:
            raise CellfedError(
                f"the model predicts {predicted[0].size} values, "
                f"and the rows have {partition.rows.targets[0].size} targets"
            )
        if task.labels:  # a model saved before a class was added never predicts that class
            predicted = np.pad(predicted, ((0, 0), (0, len(classes) - predicted.shape[1])), constant_values=-np.inf)
        metrics = _compute_metrics(task, predicted, partition.rows, classes, baseline_rows)
        subnodes[subnode_id] = _make_entry(task, len(partition.rows), metrics)
        predictions.append(predicted)
    all_rows = concatenate_targets([partition.rows for partition in partitions.values()])
    return Scores(subnodes, _compute_metrics(task, np.concatenate(predictions), all_rows, classes, baseline_rows))


def score_collections(
    scenario: Scenario, test_sets: Mapping[str, IndexedRows], models: Mapping[str, TrainedModel]
) -> Scores:
    """Score each of `test_sets` with the entry of `models` that has its id. No trivial baseline is computed."""
    task, subnodes, all_batches, all_weights = tasks[scenario.data.task], {}, [], []

    def measure_batches(scoring: Scorer, batches: Sequence[EvaluatedBatch]) -> dict[str, float]:
        with suppress(UndefinedMetricError):
            ground_truth = scoring.build_ground_truth(batches, None)
            return scoring.compute_task_metrics(batches, ground_truth, scenario.training.loss or task.loss)
        return {}

    for subnode_id, rows in test_sets.items():
        scoring, batches = run_model(models[subnode_id], rows, scenario)
        metrics = measure_batches(scoring, attach_weights(batches, rows.weights))
        subnodes[subnode_id] = _make_entry(task, len(rows.indices), metrics)
        all_batches += batches
        all_weights.append(np.ones(len(rows.indices)) if rows.weights is None else rows.weights)
    return Scores(subnodes, measure_batches(scoring, attach_weights(all_batches, np.concatenate(all_weights))))


def aggregate_subnode_metrics(task: Task, subnodes: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Build the `metric` object of summary.json from each subnode's `metrics` and `test_rows`. None counts as NaN."""
    measured_entries = [entry for entry in subnodes if task.metric in entry["metrics"]]

    def get_metric_values(name: str) -> list[float]:
        values = (entry["metrics"][name] for entry in measured_entries if name in entry["metrics"])
        return [math.nan if value is None else value for value in values]

    names = sorted({name for entry in measured_entries for name in entry["metrics"]} - {task.metric})
    values = get_metric_values(task.metric)
    row_counts = [entry["test_rows"] for entry in measured_entries]
    return {
        "name": task.metric,
        "higher_is_better": task.higher_is_better,
        "mean": statistics.fmean(values) if values else None,
        "worst": float((np.min if task.higher_is_better else np.max)(values)) if values else None,
        "weighted_mean": statistics.fmean(values, row_counts) if values else None,
        "others": {name: statistics.fmean(get_metric_values(name)) for name in names},
    }


def _make_entry(task: Task, row_count: int, metrics: dict[str, float]) -> dict[str, Any]:
    return {"test_rows": row_count, "metric": metrics.get(task.metric), "metrics": metrics}


def _compute_metrics(
    task: Task, predicted: NDArray[Any], rows: Rows, classes: NDArray[np.str_], baseline_rows: Rows
) -> dict[str, float]:
    baseline_metrics = compute_trivial_metric(task, baseline_rows.targets, rows, classes, baseline_rows.weights)
    return compute_defined_metrics(task, predicted, rows, classes) | baseline_metrics


def concatenate_targets(row_sets: list[Rows]) -> Rows:
    """Concatenate `row_sets` without their features, which may differ in width and which no metric needs."""
    side, last = (
        None if getattr(row_sets[0], name) is None else np.concatenate([getattr(rows, name) for rows in row_sets])
        for name in ("side", "last")
    )
    targets = np.concatenate([rows.targets for rows in row_sets])
    return Rows(np.empty((len(targets), 0)), targets, side, last, row_sets[0].degrees, concatenate_weights(row_sets))
