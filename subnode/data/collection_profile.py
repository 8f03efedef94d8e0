"""Profiles a collection that is read batch by batch: its classes, and a sample for the scaling statistics."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from cellfed_core.data.partition import index_rows
from cellfed_core.data.provided_rows import ProvidedShard, RowCollection
from cellfed_core.data.readers.npz_table import to_text_array
from cellfed_core.data.sample_weights import concatenate_weights
from cellfed_core.data.shard import Rows, Shard
from cellfed_core.models import NO_LABEL
from cellfed_core.models.randomness import use_seeded_generators
from cellfed_core.models.units import convert_to_table
from cellfed_core.protocol import pb
from cellfed_core.protocol.layout import Vector

MAX_SAMPLE_ROWS, MAX_SAMPLE_VALUES = 4096, 1 << 22


class CollectionProfile(NamedTuple):
    """The sample, class names and usable rows of a collection."""

    sample: Shard
    """The first rows of each split, which is shuffled, as tables."""
    classes: list[str]
    splits: list[Rows]
    """The indices and weights of the training, validation and test rows, excluding unlabelled rows."""


def get_row_indices(rows: Rows) -> Vector:
    """Return the collection indices that are stored in the first feature column of `rows`."""
    return rows.features[:, 0].astype(np.int64)


def profile_collection(
    shard: ProvidedShard, collection: RowCollection, has_labels: bool, batch_size: int, ignore_labels: bool
) -> CollectionProfile:
    """Read the rows of `shard` from `collection` in batches of `batch_size`, and return their profile.

    All rows are read only if `has_labels`. Unreadable batches are skipped; the round that uses them reports the error.
    """
    form, samples, classes = shard.form, [], set[str]()
    splits = []
    if has_labels and form.one_hot:
        classes.update(map(str, range(form.targets[0].shape[-1])))
    with use_seeded_generators(0):
        for rows in (shard.training, shard.validation, shard.test):
            sampled_tables: list[Rows] = []
            row_count = value_count = 0
            is_labelled = np.ones(len(rows), bool)
            for span, batch in _iterate_readable_batches(collection, get_row_indices(rows), batch_size):
                tables = _convert_to_tables(batch, form, has_labels, ignore_labels)
                if has_labels and ignore_labels:
                    is_labelled[span] = find_labelled_rows(batch[1])
                if rows.weights is not None:
                    tables = replace(tables, weights=_expand_weights(rows.weights[span], batch[1], tables, has_labels))
                if has_labels and len(tables) == len(is_labelled[span]) and is_labelled[span].any():
                    tables = replace(tables, features=tables.features[is_labelled[span]])
                classes.update(np.unique(tables.targets).tolist() if has_labels else ())
                if row_count < MAX_SAMPLE_ROWS and value_count < MAX_SAMPLE_VALUES:
                    sampled_tables.append(tables)
                    row_count = row_count + len(tables)
                    value_count = value_count + tables.features.size + tables.targets.size
                elif not has_labels or form.one_hot:
                    break
            example_table = _convert_to_tables(shard.example, form, has_labels, ignore_labels)
            features = np.concatenate([example_table.features[:0], *(table.features for table in sampled_tables)])
            targets = np.concatenate([example_table.targets[:0], *(table.targets for table in sampled_tables)])
            samples.append(Rows(features, targets, weights=concatenate_weights(sampled_tables)))
            splits.append(index_rows(rows, np.flatnonzero(is_labelled)))
    if has_labels and not classes:
        classes.update(_convert_to_tables(shard.example, form, has_labels, ignore_labels).targets.tolist())
    training, validation, test = samples
    sample_shard = Shard(training, validation, test, shard.feature_names, target_names=shard.target_names)
    return CollectionProfile(sample_shard, sorted(classes), splits)


def find_labelled_rows(targets: Any) -> Vector:
    """Return a mask of the rows of a batch that have at least one label other than NO_LABEL."""
    return _count_labels(targets) > 0


def _count_labels(targets: Any) -> Vector:
    labels = np.asarray(targets)
    return np.asarray((labels != NO_LABEL).reshape(len(labels), -1).sum(axis=1))


def _expand_weights(weights: Vector, targets: Any, table: Rows, has_labels: bool) -> Vector:
    """Return a weight for each entry of `table.targets`, which has one per label or per row, or a placeholder."""
    if has_labels and (label_counts := _count_labels(targets)).sum() == len(table.targets):
        return np.repeat(weights, label_counts)
    return weights[: len(table.targets)]


def extract_labels(targets: Any, form: pb.RowForm, ignore_labels: bool) -> Vector:
    """Return the labels in `targets` as a flat array of strings, excluding NO_LABEL entries."""
    labels = np.asarray(targets)
    if form.one_hot:
        labels = labels.argmax(axis=1)
    elif labels.dtype.kind in "if" and (ignore_labels or labels.ndim > 1):
        labels = labels[labels != NO_LABEL]
    return to_text_array(labels.reshape(-1), "the labels")


def _iterate_readable_batches(
    collection: RowCollection, indices: Vector, batch_size: int
) -> Iterator[tuple[slice, tuple[Any, Any]]]:
    for start in range(0, len(indices), batch_size):
        batch = None
        with suppress(Exception):
            batch = collection.load_batch(indices[start : start + batch_size])
        if batch is not None:
            yield slice(start, start + batch_size), batch


def _convert_to_tables(batch: tuple[Any, Any], form: pb.RowForm, has_labels: bool, ignore_labels: bool) -> Rows:
    """Convert `batch` to tables. Features or targets that are not tabular become one column of zeros."""
    features, targets = batch
    is_table = form.HasField("features") and not form.ragged
    table = convert_to_table(features) if is_table else np.zeros((1, 1), np.float32)
    table = table.astype(np.result_type(table, np.float32), copy=False)
    if has_labels:
        return Rows(table, extract_labels(targets, form, ignore_labels))
    if form.ragged or form.targets[0].name:
        return Rows(table, np.zeros((1, 1)))
    return Rows(table, convert_to_table(targets).reshape(len(targets), -1).astype(float))
