"""A subnode's rows, as an in-memory table or as a collection that is read batch by batch."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from cellfed_core.config import SubnodeSettings
from cellfed_core.data.columns.features import align_shard_columns
from cellfed_core.data.partition import index_rows
from cellfed_core.data.provided_rows import ProvidedShard, RowCollection
from cellfed_core.data.shard import Rows, Shard
from cellfed_core.models.forward_adapter import ForwardAdapter
from cellfed_core.models.tasks import tasks
from cellfed_core.models.tensors import Nested, map_nested
from cellfed_core.models.units import prepare_features, prepare_targets
from cellfed_core.protocol import pb
from cellfed_core.protocol.layout import Vector
from subnode.data.batch_loaders import BatchLoader, CollectionBatchLoader, TableBatchLoader, encode_class_labels
from subnode.data.collection_profile import get_row_indices, profile_collection
from subnode.data.profile import build_data_profile, compute_weighted_rows


class TableRows:
    """A subnode's training, validation and test rows, stored as in-memory tables."""

    is_in_memory = True

    def __init__(self, shard: Shard, settings: SubnodeSettings) -> None:
        self._shard, self._data, self._task = shard, settings.data, tasks[settings.data.task]
        self._is_private = bool(settings.privacy.epsilon)
        self._form = shard.form if isinstance(shard, ProvidedShard) else None
        self.baseline_targets: Vector | None = shard.training.targets
        """The training targets from which the trivial baseline prediction is computed."""
        self.baseline_weights: Vector | None = shard.training.weights

    def build_profile(self) -> pb.DataProfile:
        """Return the data profile of the rows."""
        return self._build_table_profile(self._shard)

    def build_example_features(self, model_spec: pb.Blueprint) -> Nested:
        """Return two rows of features, in the format of `model_spec`, for a dry run of the module.

        Under `privacy.epsilon` they are synthetic, as they initialize lazy layers and determine what is federated.
        """
        features = self._read_example_features(model_spec)
        return map_nested(_synthesize_like, features) if self._is_private else features

    def _read_example_features(self, model_spec: pb.Blueprint) -> Nested:
        self._shard = align_shard_columns(self._shard, model_spec.features.names, self._data)
        return prepare_features(self._shard.training.features.take([0, 1], axis=0, mode="wrap"), model_spec)

    def build_example_targets(self, model_spec: pb.Blueprint) -> Nested:
        """Return two rows of targets in the format of `model_spec`."""
        if self._task.labels:
            return torch.zeros(2, dtype=torch.long)
        return prepare_targets(np.zeros((2, model_spec.outputs)), model_spec, torch.float32)

    def build_loaders(
        self, model_spec: pb.Blueprint, forward_adapter: ForwardAdapter, classes: Vector
    ) -> tuple[BatchLoader, BatchLoader, BatchLoader]:
        """Return the training, validation and test loaders for `model_spec`, with labels encoded by `classes`."""
        shard = self._shard = align_shard_columns(self._shard, model_spec.features.names, self._data)
        if self._is_private and self._task.labels:  # drop rows of classes too rare to be disclosed
            training_rows = _filter_by_classes(shard.training, classes)
            shard = replace(shard, training=training_rows, validation=_filter_by_classes(shard.validation, classes))
        class_indices = _index_classes(classes)

        def convert_targets(rows: Rows) -> Tensor:
            if not self._task.labels:
                return prepare_targets(rows.targets, model_spec, forward_adapter.precision)
            # Test rows may have a class that the model lacks. They count as misclassified.
            unknown = dict.fromkeys(np.unique(rows.targets).tolist(), 0) if rows is shard.test else {}
            return encode_class_labels(rows.targets, unknown | class_indices)

        training, validation, test = (
            TableBatchLoader(
                forward_adapter.convert_rows(prepare_features(rows.features, model_spec)), convert_targets(rows), rows
            )
            for rows in (shard.training, shard.validation, shard.test)
        )
        return training, validation, test

    def _build_table_profile(self, tables: Shard) -> pb.DataProfile:
        profile = build_data_profile(tables, self._task, include_statistics=self._data.scaling != "none")
        if self._form:
            profile.form.CopyFrom(self._form)
        return profile


class CollectionRows(TableRows):
    """A subnode's rows, read on demand from a `RowCollection`."""

    def __init__(self, shard: ProvidedShard, collection: RowCollection, settings: SubnodeSettings) -> None:
        super().__init__(shard, settings)
        self._provided_shard, self._collection, self._batch_size = shard, collection, settings.training.batch_size
        self._splits = [shard.training, shard.validation, shard.test]
        self.is_in_memory = collection.is_in_memory
        self._ignore_labels = settings.data.ignore_labels

    def build_profile(self) -> pb.DataProfile:
        sample, classes, self._splits = profile_collection(
            self._provided_shard, self._collection, self._task.labels, self._batch_size, self._ignore_labels
        )
        form, sample_targets = self._provided_shard.form, sample.training.targets
        self.baseline_targets = (
            sample_targets if len(sample_targets) and (self._task.labels or not form.ragged) else None
        )
        self.baseline_weights = sample.training.weights
        if self._is_private and not len(sample.training):  # missing statistics would leak that no row was read
            sample = replace(sample, training=_make_unknown_row(sample.training))
        profile = self._build_table_profile(sample)
        profile.training_rows, profile.validation_rows, profile.test_rows = map(len, self._splits)
        if self._provided_shard.relative_weight < 1:
            profile.weighted_training_rows = compute_weighted_rows(
                profile.training_rows, self._provided_shard.relative_weight
            )
        profile.classes[:], profile.test_classes[:] = classes, []
        return profile

    def _read_example_features(self, model_spec: pb.Blueprint) -> Nested:
        return self._build_loader(model_spec).convert_features(self._provided_shard.example[0])

    def build_example_targets(self, model_spec: pb.Blueprint) -> Nested:
        targets = self._provided_shard.example[1]
        if self._encodes_labels:
            return torch.zeros(targets.shape, dtype=torch.long)
        return self._build_loader(model_spec).convert_targets(targets)

    def build_loaders(
        self, model_spec: pb.Blueprint, forward_adapter: ForwardAdapter, classes: Vector
    ) -> tuple[BatchLoader, BatchLoader, BatchLoader]:
        class_indices = _index_classes(classes) if self._encodes_labels else None
        loader = replace(self._build_loader(model_spec), classes=class_indices)
        training, validation, test = (
            replace(loader, indices=get_row_indices(rows), weights=rows.weights) for rows in self._splits
        )
        return training, validation, test

    @property
    def _encodes_labels(self) -> bool:
        form = self._provided_shard.form
        return self._task.labels and not form.one_hot and (not self._task.as_given or form.targets[0].dtype == "str")

    def _build_loader(self, model_spec: pb.Blueprint) -> CollectionBatchLoader:
        training_indices = get_row_indices(self._splits[0])
        return CollectionBatchLoader(self._collection, training_indices, model_spec, None, self._batch_size)


def create_local_rows(shard: Shard, settings: SubnodeSettings) -> TableRows:
    """Wrap `shard` in `CollectionRows` if it has a collection, and otherwise in `TableRows`."""
    if isinstance(shard, ProvidedShard) and shard.collection is not None:
        return CollectionRows(shard, shard.collection, settings)
    return TableRows(shard, settings)


def _synthesize_like(tensor: Tensor) -> Tensor:
    """Return seeded values between 0 and 1 or, for integers, ones, which are valid as indices, lengths and masks."""
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return torch.ones_like(tensor)
    return torch.rand(tensor.shape, dtype=tensor.dtype, generator=torch.Generator().manual_seed(0)).to(tensor.device)


def _make_unknown_row(rows: Rows) -> Rows:
    features, targets = (np.full((1, *values.shape[1:]), np.nan) for values in (rows.features, rows.targets))
    return Rows(features, targets)


def _index_classes(classes: Vector) -> dict[str, int]:
    return {name: index for index, name in enumerate(classes.tolist())}


def _filter_by_classes(rows: Rows, classes: Vector) -> Rows:
    return index_rows(rows, np.flatnonzero(np.isin(rows.targets, classes)))
