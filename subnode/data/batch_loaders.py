"""Loaders that provide one split of a subnode's rows as batches of tensors."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from cellfed_core.data.provided_rows import RowCollection
from cellfed_core.data.readers.npz_table import to_text_array
from cellfed_core.data.shard import Rows
from cellfed_core.errors import CellfedError
from cellfed_core.models import UNLABELLED_VALUES
from cellfed_core.models.tasks import MULTILABEL_RANGE_ERROR
from cellfed_core.models.tensors import Nested, compute_evaluation_batch_size, to_torch
from cellfed_core.models.units import convert_to_table, prepare_features, prepare_targets, uses_original_features
from cellfed_core.protocol import pb
from cellfed_core.protocol.layout import Vector
from cellfed_core.protocol.model_specs import is_identity


class BatchLoader(Protocol):
    """Loads batches of one split. Every batch is a new copy, which the module may mutate."""

    @property
    def table(self) -> Rows | None:
        """The unscaled rows, or None if they are not in memory."""

    @property
    def weights(self) -> Vector | None:
        """Each row's sample weight, if there are any."""

    def __len__(self) -> int: ...

    def load_batch(self, indices: Vector) -> tuple[Nested, Nested]:
        """Return the features and the targets of the rows at `indices`."""

    def iterate_in_order(self) -> Iterator[tuple[int, Nested, Nested]]:
        """Yield `(row_count, features, targets)` for all rows in order, in batches sized for evaluation."""


@dataclass(frozen=True)
class TableBatchLoader:
    """Loads batches from in-memory tensors. Copies use torch's aligned memory, since alignment affects rounding."""

    features: Tensor
    targets: Tensor
    table: Rows | None = None

    def __len__(self) -> int:
        return self.features.shape[0]

    @property
    def weights(self) -> Vector | None:
        return None if self.table is None else self.table.weights

    @cached_property
    def arrays(self) -> tuple[Vector, Vector]:
        """NumPy views of `features` and `targets`, which have lower call overhead."""
        return self.features.numpy(), self.targets.numpy()

    def load_batch(self, indices: Vector) -> tuple[Tensor, Tensor]:
        rows = to_torch(indices)
        return self.features.index_select(0, rows), self.targets.index_select(0, rows)

    def iterate_in_order(self) -> Iterator[tuple[int, Tensor, Tensor]]:
        batch_size, row_count = compute_evaluation_batch_size(self.features), len(self)
        if 0 < row_count <= batch_size:  # slicing would cost more than a small model's layer
            yield row_count, self.features.clone(), self.targets
            return
        for start in range(0, row_count, batch_size):
            rows = slice(start, start + batch_size)
            yield min(batch_size, row_count - start), self.features[rows].clone(), self.targets[rows]


@dataclass(frozen=True)
class CollectionBatchLoader:
    """Loads batches on demand from the rows of `collection` at `indices`."""

    collection: RowCollection
    indices: Vector
    model_spec: pb.Blueprint
    classes: Mapping[str, int] | None
    """The class index of each label; None if labels are not encoded."""
    batch_size: int
    table: None = None
    weights: Vector | None = None

    def __len__(self) -> int:
        return len(self.indices)

    def load_batch(self, indices: Vector) -> tuple[Nested, Nested]:
        features, targets = self.collection.load_batch(self.indices[indices])
        return self.convert_features(features), self.convert_targets(targets)

    def iterate_in_order(self) -> Iterator[tuple[int, Nested, Nested]]:
        for start in range(0, len(self), self.batch_size):
            indices = np.arange(start, min(start + self.batch_size, len(self)))
            yield len(indices), *self.load_batch(indices)

    def convert_features(self, features: Nested) -> Nested:
        """Convert a batch of raw `features` to the module's input format."""
        if uses_original_features(self.model_spec):
            return features
        return prepare_features(convert_to_table(features), self.model_spec)

    def convert_targets(self, targets: Nested) -> Nested:
        """Convert a batch of raw `targets` to class indices, one-hot rows or scaled values."""
        if self.classes is not None:
            labels = np.asarray(targets)
            unlabelled_markers = [marker for marker in UNLABELLED_VALUES if str(marker) not in self.classes]
            is_grid = labels.size > len(labels) and labels.dtype.kind in "iuf"
            is_label = ~np.isin(labels, unlabelled_markers) if is_grid else np.ones(labels.shape, bool)
            class_indices = to_torch(labels.astype(np.int64) if is_grid else np.zeros(labels.shape, np.int64))
            label_texts = to_text_array(labels[is_label], "the labels")
            class_indices[to_torch(is_label)] = encode_class_labels(label_texts, self.classes)
            return class_indices
        if self.model_spec.form.one_hot:
            if not torch.allclose(targets.sum(dim=1).float(), torch.ones(()), atol=1e-2):
                raise CellfedError('a row has several labels or none, so set data.task = "multilabel"')
            return targets if targets.is_floating_point() else targets.float()
        if self.model_spec.task == "multilabel" and isinstance(targets, Tensor) and (targets < 0).any():
            raise CellfedError(f"{MULTILABEL_RANGE_ERROR}, not {targets.min().item():g}")
        if is_identity(self.model_spec.targets):
            return targets
        return prepare_targets(convert_to_table(targets).reshape(len(targets), -1), self.model_spec, torch.float32)


def encode_class_labels(labels: Vector, classes: Mapping[str, int]) -> Tensor:
    """Return the index in `classes` of each of `labels`. Raise `CellfedError` for an unknown label."""
    names, indices = np.unique(labels, return_inverse=True)
    if unknown := [name for name in names.tolist() if name not in classes]:
        raise CellfedError(f"the model has no class {unknown[0]!r}")
    return torch.tensor([classes[name] for name in names], dtype=torch.long)[to_torch(indices)]
