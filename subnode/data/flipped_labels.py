"""The `label_flip` attack: class c of K becomes K - 1 - c, a binary label is inverted, and a scaled target negated."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from cellfed_core.models.tasks import Task
from cellfed_core.models.tensors import Nested, map_nested
from cellfed_core.protocol.layout import Vector
from subnode.data.batch_loaders import BatchLoader, TableBatchLoader


@dataclass(frozen=True)
class FlippedBatchLoader:
    """Loads the batches of `loader` with flipped targets, for `task` with `class_count` classes."""

    loader: BatchLoader
    task: Task
    class_count: int
    table: None = None

    @property
    def weights(self) -> Vector | None:
        return self.loader.weights

    def __len__(self) -> int:
        return len(self.loader)

    def load_batch(self, indices: Vector) -> tuple[Nested, Nested]:
        features, targets = self.loader.load_batch(indices)
        return features, map_nested(self.flip_targets, targets)

    def iterate_in_order(self) -> Iterator[tuple[int, Nested, Nested]]:
        for row_count, features, targets in self.loader.iterate_in_order():
            yield row_count, features, map_nested(self.flip_targets, targets)

    def flip_targets(self, targets: Tensor) -> Tensor:
        """Return `targets` flipped. Values that mark a missing label are unchanged."""
        if self.task.multilabel:
            return (1 - targets.double()).to(targets.dtype)
        if targets.is_floating_point() or targets.is_complex():
            return targets.flip(1) if self.task.labels else -targets
        return torch.where((targets >= 0) & (targets < self.class_count), self.class_count - 1 - targets, targets)


def flip_labels(loader: BatchLoader, task: Task, class_count: int) -> BatchLoader:
    """Return `loader` with flipped targets. A table stays a table, so that it can train in a stack."""
    flipped = FlippedBatchLoader(loader, task, class_count)
    if isinstance(loader, TableBatchLoader):
        return replace(loader, targets=flipped.flip_targets(loader.targets))
    return flipped
