"""Builds test sets from any form of `data`, and runs a saved model on the non-tabular ones."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from cellfed.api.inputs.collections import Collate
from cellfed.api.inputs.ignored_labels import mark_ignored_labels
from cellfed.api.inputs.source import fits_table, get_table, load_into_memory, read_entries
from cellfed.api.inputs.subnode_rows import SubnodeRows
from cellfed.inference.arrays import get_column_names
from cellfed.inference.trained_model import TrainedModel
from cellfed_core.config import Scenario
from cellfed_core.config.schema.data import Data
from cellfed_core.data.arrays import build_array_partitions
from cellfed_core.data.partition import DataPartition
from cellfed_core.data.partition_source import drop_unlabelled_rows
from cellfed_core.data.provided_rows import RowCollection
from cellfed_core.data.readers.npz_table import ArrayTable
from cellfed_core.data.readers.table import ColumnFinder
from cellfed_core.data.sample_weights import DEFAULT_WEIGHT_COLUMN, read_sample_weights
from cellfed_core.data.splitting.time_series import build_examples
from cellfed_core.errors import CellfedError
from cellfed_core.models import BUILT_IN_LOSSES
from cellfed_core.models.forward_adapter import infer_forward_adapter
from cellfed_core.models.randomness import use_seeded_generators
from cellfed_core.models.readout import Readout, get_label_shape
from cellfed_core.models.tasks import tasks
from cellfed_core.protocol import pb
from cellfed_core.protocol.model_specs import has_local_scaling
from subnode.data.batch_loaders import CollectionBatchLoader
from subnode.data.collection_profile import find_labelled_rows
from subnode.learners.scoring import EvaluatedBatch, Scorer


class IndexedRows(NamedTuple):
    """The rows at `indices` of a collection, with optional sample weights."""

    collection: RowCollection
    indices: NDArray[Any]
    weights: NDArray[Any] | None


def read_test_sets(
    data: Mapping[Any, Any], collate: Collate | None, scenario: Scenario, model_spec: pb.Blueprint
) -> Mapping[str, DataPartition] | Mapping[str, IndexedRows]:
    """Return each subnode's test set from `data`: partitions if tabular, else rows that `collate` batches.

    Columns and labels are matched to `model_spec`, and the data settings come from `scenario`.
    """
    settings = scenario.data
    if scenario.model.alignment == "none" and not settings.window and not collate:
        data = {name: _drop_unused_columns(entry, model_spec.features.names) for name, entry in data.items()}
    if not (entries := read_entries(data, "", collate)):
        raise CellfedError("the data has no subnodes")
    feature_names, target_names = tuple(model_spec.features.names), tuple(model_spec.targets.names)
    for name, provided in entries.items():
        missing_columns = set(feature_names) - set(provided.feature_names or feature_names)
        if missing_columns and scenario.model.alignment == "none" and not settings.window:
            raise CellfedError(f"subnode {name!r} has no column {min(missing_columns)!r}")
        entry = provided.reorder_columns_like(replace(provided, feature_names=feature_names, target_names=target_names))
        if model_spec.form.HasField("ignore_index"):
            entry = mark_ignored_labels(entry, model_spec.form.ignore_index)
        entries[name] = (
            load_into_memory(entry) if settings.missing or settings.window or has_local_scaling(model_spec) else entry
        )
    if model_spec.form.one_hot or not all(fits_table(entry, scenario) for entry in entries.values()):
        test_sets = {name: _index_rows(name, entry, settings) for name, entry in entries.items()}
        if tasks[settings.task].labels:
            test_sets = {name: _drop_unlabelled_rows(name, rows, scenario) for name, rows in test_sets.items()}
        return test_sets
    return {name: _read_partition(name, entry, settings) for name, entry in entries.items()}


def _drop_unused_columns(entry: Any, feature_names: Sequence[str]) -> Any:
    """Drop the data frame columns that are not in `feature_names`, as `predict` does."""
    if not isinstance(entry, tuple | list) or len(entry) < 2 or not feature_names:
        return entry
    if not set(feature_names) < set(names := get_column_names(frame := entry[0])):
        return entry
    return frame[[frame.columns[names.index(name)] for name in feature_names]], *entry[1:]


def _read_partition(name: str, entry: SubnodeRows, settings: Data) -> DataPartition:
    """Return `entry` as a partition. Evaluation-only rows need neither a weight column nor split columns."""
    overrides: dict[str, Any] = {"split_by": None, "test_path": None, "partition": None}
    if not settings.window:
        overrides["keep_together"] = [column for column in settings.keep_together if column in entry.split_columns]
    finder = ColumnFinder(ArrayTable(Path(name), dict(entry.split_columns)))
    if not finder.find_matches(settings.weight_column or DEFAULT_WEIGHT_COLUMN):
        overrides["weight_column"] = None
    partition = build_array_partitions({name: get_table(entry)}, {}, settings.model_copy(update=overrides))[name]
    examples = build_examples(partition, settings) if settings.is_ordered else partition
    partition = drop_unlabelled_rows(examples, settings)
    if not len(partition.rows):
        raise CellfedError(f"subnode {name!r} has no {'whole window' if settings.window else 'row'} with a target")
    feature_names = () if settings.window else entry.feature_names
    return replace(partition, feature_names=feature_names, target_names=entry.target_names)


def _index_rows(name: str, entry: SubnodeRows, settings: Data) -> IndexedRows:
    table = ArrayTable(Path(f"subnode {name!r}"), dict(entry.split_columns))
    weights = read_sample_weights(table, settings.weight_column or DEFAULT_WEIGHT_COLUMN, is_required=False)
    if weights is None:
        return IndexedRows(entry.rows, np.arange(len(entry.rows)), None)
    if len(weights) != len(entry.rows) or not weights.any():
        raise CellfedError(f"subnode {name!r} needs a sample weight for each of its {len(entry.rows)} rows, not all 0")
    return IndexedRows(entry.rows, np.flatnonzero(weights), weights[weights > 0])


def _drop_unlabelled_rows(name: str, rows: IndexedRows, scenario: Scenario) -> IndexedRows:
    batches = np.array_split(rows.indices, -(-len(rows.indices) // scenario.training.batch_size))
    with use_seeded_generators(scenario.seed):
        mask = np.concatenate([find_labelled_rows(rows.collection.load_batch(indices)[1]) for indices in batches])
    if not mask.any():
        raise CellfedError(f"subnode {name!r} has no row with a target")
    return IndexedRows(rows.collection, rows.indices[mask], None if rows.weights is None else rows.weights[mask])


def run_model(model: TrainedModel, rows: IndexedRows, scenario: Scenario) -> tuple[Scorer, list[EvaluatedBatch]]:
    """Run `model` on `rows` in the batch size of `scenario`; return the metric scorer and the output batches."""
    task, model_spec, form = tasks[scenario.data.task], model.model_spec, model.model_spec.form
    batch_loader = CollectionBatchLoader(rows.collection, rows.indices, model_spec, None, scenario.training.batch_size)
    with use_seeded_generators(scenario.seed), torch.no_grad():
        features, targets = rows.collection.load_batch(rows.indices.take([0, 1], mode="wrap"))
        forward_adapter, example = infer_forward_adapter(model.module, batch_loader.convert_features(features))
        readout = Readout(model_spec.classes, model.module, forward_adapter.outputs_probabilities)
        has_labels = task.labels and not form.one_hot and (not task.as_given or form.targets[0].dtype == "str")
        if task.labels and ((scenario.training.loss or task.loss) in BUILT_IN_LOSSES or not task.as_given):
            example_targets = torch.zeros(targets.shape, dtype=torch.long) if has_labels else targets
            readout.fit_classes(forward_adapter(model.module, example), get_label_shape(example_targets))
        if has_labels:
            class_indices = {name: index for index, name in enumerate(readout.classes.tolist())}
            batch_loader = replace(batch_loader, classes=class_indices)
        batches = [
            EvaluatedBatch(row_count, forward_adapter(model.module, inputs), batch_targets)
            for row_count, inputs, batch_targets in batch_loader.iterate_in_order()
        ]
    return Scorer(task, model_spec, readout), batches
