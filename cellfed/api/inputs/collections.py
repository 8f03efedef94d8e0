"""Non-tabular row collections, which are read one batch at a time."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import TensorDataset, default_collate

from cellfed.api.inputs.targets import are_distributions
from cellfed.inference.arrays import to_numpy_array
from cellfed_core.data.provided_rows import RowCollection
from cellfed_core.errors import CellfedError
from cellfed_core.models import NO_LABEL
from cellfed_core.models.tensors import Nested, map_nested, to_torch

Collate: TypeAlias = Callable[[list[Any]], Any]
# Keys that identify the target when a row is a single dict, as in Hugging Face datasets.
TARGET_KEYS = ("labels", "label", "targets", "target", "y")


@dataclass(frozen=True)
class ArrayCollection:
    """In-memory rows. `features` and `targets` are each an array, or a tuple or dict of arrays."""

    features: Nested
    targets: Nested
    row_count: int
    is_in_memory = True

    def __len__(self) -> int:
        return self.row_count

    def load_batch(self, indices: NDArray[Any]) -> tuple[Nested, Nested]:
        """Return the features and targets at `indices`, with numeric arrays converted to tensors."""

        def select_rows(array: NDArray[Any]) -> Any:
            return to_torch(np.ascontiguousarray(array[indices])) if array.dtype.kind in "biufc" else array[indices]

        return map_nested(select_rows, self.features, np.ndarray), map_nested(select_rows, self.targets, np.ndarray)


@dataclass(frozen=True)
class DatasetCollection:
    """Rows from any object with `__len__` and `__getitem__`, such as a torch dataset."""

    dataset: Any
    collate: Collate | None
    ignore_index: int = NO_LABEL
    """The label that becomes NO_LABEL in every batch."""

    @property
    def is_in_memory(self) -> bool:
        return type(self.dataset) in (TensorDataset, list) and not self.collate

    def __len__(self) -> int:
        return len(self.dataset)

    def load_batch(self, indices: NDArray[Any]) -> tuple[Nested, Nested]:
        """Return the collated features and targets at `indices`."""
        items = [self.dataset[index] for index in indices.tolist()]
        features, targets = _split_features_and_targets(self.collate(items) if self.collate else _collate_items(items))
        if self.collate:  # `collate` may return NumPy arrays or views of the dataset's memory
            features, targets = (map_nested(_as_tensor, side, np.ndarray) for side in (features, targets))
            features = map_nested(lambda tensor: tensor.clone(), features)
        are_scalars = isinstance(targets, list | tuple) and all(map(np.isscalar, targets))
        return features, replace_label(_as_tensor(np.array(targets)) if are_scalars else targets, self.ignore_index)


@dataclass(frozen=True)
class PairDataset:
    """A dataset over parallel sequences of features and targets."""

    features: Any
    targets: Any

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        return self.features[index], self.targets[index]


class ConcatenatedCollection:
    """A concatenation of collections with consecutive row indices."""

    def __init__(self, collections: Sequence[RowCollection]) -> None:
        self._collections = collections
        self.is_in_memory = all(collection.is_in_memory for collection in collections)
        self.offsets = np.cumsum([0, *map(len, collections)])

    def __len__(self) -> int:
        return int(self.offsets[-1])

    def load_batch(self, indices: NDArray[Any]) -> tuple[Nested, Nested]:
        """Return the features and targets at `indices`, which may span several collections."""
        collection_indices = np.searchsorted(self.offsets, indices, side="right") - 1
        if (collection_indices == collection_indices[0]).all():
            collection_index = int(collection_indices[0])
            return self._collections[collection_index].load_batch(indices - self.offsets[collection_index])
        # Only the `pooled` method mixes rows of several subnodes in one batch.
        collections = (self._collections[collection_index] for collection_index in collection_indices)
        row_locations = zip(collections, (indices - self.offsets[collection_indices]).tolist(), strict=True)
        items = [_get_item(collection, index) for collection, index in row_locations]
        datasets = (rows for rows in self._collections if isinstance(rows, DatasetCollection))
        template = next(datasets, DatasetCollection((), None))
        return replace(template, dataset=items).load_batch(np.arange(len(items)))


def replace_label(targets: Nested, ignore_index: int) -> Nested:
    """Return numeric labels with NO_LABEL instead of `ignore_index`, and any other `targets` unchanged."""
    if ignore_index == NO_LABEL:
        return targets
    if isinstance(targets, Tensor):
        return to_torch(replace_label(to_numpy_array(targets, "the targets"), ignore_index))
    if not isinstance(targets, np.ndarray) or targets.dtype.kind not in "iuf":
        return targets
    if targets.dtype.kind != "f":
        targets = targets.astype(np.int64)
    elif targets.ndim == 2 and targets.shape[1] > 1 and are_distributions(targets):
        return targets
    return np.where(targets == ignore_index, NO_LABEL, targets)


def _get_item(collection: Any, index: int) -> Any:
    if isinstance(collection, DatasetCollection):
        return collection.dataset[index]
    return map_nested(lambda array: array[index], (collection.features, collection.targets), np.ndarray)


def _as_tensor(array: NDArray[Any]) -> Any:
    return to_torch(np.ascontiguousarray(array)) if array.dtype.kind in "biufc" else array


def _collate_items(items: list[Any]) -> Any:
    try:
        return default_collate([_convert_lists_to_arrays(item) for item in items])
    except (RuntimeError, TypeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise CellfedError(f"a dataset has rows of different shapes or kinds, which need `collate`: {cause}") from None


def _convert_lists_to_arrays(item: Any, is_row: bool = True) -> Any:
    """Convert each list of numbers in `item` to one array; torch would collate each position separately."""
    if isinstance(item, Mapping):
        return {key: _convert_lists_to_arrays(value, False) for key, value in item.items()}
    if isinstance(item, tuple | list):
        if not is_row and isinstance(item, list) and not any(isinstance(element, str | Mapping) for element in item):
            return np.asarray(item)
        return tuple(_convert_lists_to_arrays(value, False) for value in item)
    return item


def _split_features_and_targets(batch: Any) -> tuple[Nested, Nested]:
    if isinstance(batch, Mapping) and (key := next((key for key in TARGET_KEYS if key in batch), None)):
        return {name: value for name, value in batch.items() if name != key}, batch[key]
    if not isinstance(batch, tuple | list) or len(batch) < 2:
        raise CellfedError(f"a row must be (features, targets), or a dict with one of {', '.join(TARGET_KEYS)}")
    return batch[0] if len(batch) == 2 else tuple(batch[:-1]), batch[-1]
