"""One subnode's entry of `data`: arrays, data frames, tuples or dicts of them, or a dataset."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from cellfed.api.inputs.collections import ArrayCollection, Collate, DatasetCollection, PairDataset
from cellfed.inference.arrays import get_column_names, to_numpy_array
from cellfed_core.errors import CellfedError
from cellfed_core.models.tensors import Nested, map_nested


@dataclass(frozen=True)
class SubnodeRows:
    """One subnode's rows, with their column names and the columns used for splitting."""

    rows: ArrayCollection | DatasetCollection
    feature_names: tuple[str, ...] = ()
    target_names: tuple[str, ...] = ()
    split_columns: Mapping[str, NDArray[Any]] = field(default_factory=dict)

    def reorder_columns_like(self, reference: "SubnodeRows") -> "SubnodeRows":
        """Return these rows in the column order of `reference`, if both have the same column names."""
        ordered = self
        for values_attribute, names_attribute in (("features", "feature_names"), ("targets", "target_names")):
            current_names, expected_names = getattr(self, names_attribute), getattr(reference, names_attribute)
            if current_names != expected_names and sorted(current_names) == sorted(expected_names):
                values = getattr(self.rows, values_attribute)[:, [current_names.index(name) for name in expected_names]]
                reordered_rows = replace(ordered.rows, **{values_attribute: values})
                ordered = replace(ordered, rows=reordered_rows, **{names_attribute: expected_names})
        return ordered


def parse_subnode_rows(owner_label: str, provided: Any, collate: Collate | None) -> SubnodeRows:
    """Parse the `provided` entry of `data`, batched by `collate`. `owner_label` names it in error messages."""
    if type(provided) is TensorDataset and len(provided.tensors) == 2 and not collate:  # arrays allow stacked training
        provided = provided.tensors
    is_pair = isinstance(provided, tuple | list) and (
        len(provided) == 2 or (len(provided) == 3 and _has_split_columns(provided))
    )
    if is_pair:
        rows = _parse_pair(owner_label, provided, collate)
    else:
        rows = SubnodeRows(DatasetCollection(_validate_dataset(owner_label, provided), collate))
    if not len(rows.rows):
        raise CellfedError(f"{owner_label} has no rows")
    return rows


def _has_split_columns(provided: Any) -> bool:
    return hasattr(provided[2], "keys") and (isinstance(provided, tuple) or not hasattr(provided[0], "keys"))


def _parse_pair(owner_label: str, provided: Any, collate: Collate | None) -> SubnodeRows:
    columns = {name: to_numpy_array(extra[name], owner_label) for extra in provided[2:] for name in extra.keys()}  # noqa: SIM118
    if collate:
        return SubnodeRows(DatasetCollection(PairDataset(*provided[:2]), collate), split_columns=columns)
    arrays = [_convert_to_arrays(values, owner_label, split_tuples=True) for values in provided[:2]]
    if (
        len(set(_get_array_lengths(arrays))) > 1
        and len(set(_get_array_lengths(row_tuple_arrays := _parse_tuples_as_rows(provided, owner_label) or arrays)))
        == 1
    ):
        arrays = row_tuple_arrays
    feature_lengths, target_lengths = (_get_array_lengths(values) for values in arrays)
    if not feature_lengths or not target_lengths or len({*feature_lengths, *target_lengths}) > 1:
        row_counts = [
            " and ".join(map(str, dict.fromkeys(lengths))) or "no" for lengths in (feature_lengths, target_lengths)
        ]
        raise CellfedError(f"{owner_label} has {row_counts[0]} rows of features but {row_counts[1]} of targets")
    collection = ArrayCollection(arrays[0], arrays[1], feature_lengths[0])
    return SubnodeRows(collection, get_column_names(provided[0]), get_column_names(provided[1]), columns)


def _parse_tuples_as_rows(provided: Any, owner_label: str) -> list[Nested] | None:
    """Parse tuples as sequences of rows, as `zip(*pairs)` produces; return None if that fails."""
    try:
        return [_convert_to_arrays(values, owner_label, split_tuples=False) for values in provided[:2]]
    except CellfedError:
        return None


def _convert_to_arrays(values: Any, owner_label: str, split_tuples: bool) -> Nested:
    if isinstance(values, Mapping):
        return {key: _convert_to_arrays(value, owner_label, split_tuples) for key, value in values.items()}
    if (
        split_tuples
        and isinstance(values, tuple)
        and values
        and all(len(getattr(element, "shape", ())) for element in values)
    ):
        return tuple(to_numpy_array(element, owner_label) for element in values)
    return np.atleast_1d(to_numpy_array(values, owner_label))


def _get_array_lengths(nested: Nested) -> list[int]:
    lengths: list[int] = []
    map_nested(lambda array: lengths.append(len(array)), nested, np.ndarray)
    return lengths


def _validate_dataset(owner_label: str, provided: Any) -> Any:
    if isinstance(provided, DataLoader):
        raise CellfedError(f"{owner_label} is a DataLoader; give its `dataset`, and its `collate_fn` as `collate`")
    if get_column_names(provided):
        raise CellfedError(
            f"{owner_label} is a single data frame; pass (frame[feature_columns], frame[target_columns])"
        )
    if isinstance(provided, IterableDataset):  # splitting and shuffling need random access by index
        return list(provided)
    if isinstance(provided, tuple) or (
        isinstance(provided, list) and provided and not isinstance(provided[0], tuple | Mapping)
    ):
        raise CellfedError(f"{owner_label} must be (features, targets), not {len(provided)} items")
    is_dataset = hasattr(provided, "__len__") and hasattr(provided, "__getitem__")
    if not is_dataset or isinstance(provided, str | Mapping) or hasattr(provided, "__array__"):
        raise CellfedError(f"{owner_label} must be (features, targets) or a torch dataset")
    return provided
