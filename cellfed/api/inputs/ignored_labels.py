"""Labels that the loss ignores. They all become NO_LABEL, which classes, metrics and row counts exclude."""

import copy
from dataclasses import replace

import numpy as np

from cellfed.api.inputs.collections import ArrayCollection, replace_label
from cellfed.api.inputs.subnode_rows import SubnodeRows
from cellfed.api.inputs.targets import is_array
from cellfed.inference.arrays import to_numpy_array
from cellfed_core.models import NO_LABEL, losses
from cellfed_core.models.readout import LABEL_LOSSES
from cellfed_core.models.tensors import Nested
from subnode.data.collection_profile import find_labelled_rows

SCAN_BATCH_SIZE = 64


def get_ignore_index(loss_name: str | None) -> int:
    """Return the `ignore_index` of the `loss` argument, or NO_LABEL if it has none."""
    loss = losses.entries.get(loss_name) if loss_name == "own-loss" else None
    return int(vars(loss)["ignore_index"]) if type(loss) in LABEL_LOSSES else NO_LABEL


def reset_ignore_index(targets: Nested) -> None:
    """Register a copy of the loss that ignores NO_LABEL. For text or boolean `targets` it keeps its class index."""
    if is_array(targets) and to_numpy_array(targets, "the targets").dtype.kind in "iuf":
        losses.entries["own-loss"] = loss_copy = copy.copy(losses.entries["own-loss"])
        vars(loss_copy)["ignore_index"] = NO_LABEL


def mark_ignored_labels(entry: SubnodeRows, ignore_index: int) -> SubnodeRows:
    """Return `entry` with the label `ignore_index` replaced by NO_LABEL."""
    rows = entry.rows
    if isinstance(rows, ArrayCollection):
        return replace(entry, rows=replace(rows, targets=replace_label(rows.targets, ignore_index)))
    return replace(entry, rows=replace(rows, ignore_index=ignore_index))


def has_labelled_row(entry: SubnodeRows) -> bool:
    """Return whether `entry` has a label. An unreadable dataset returns True; its first round reports the error."""
    for start in range(0, len(entry.rows), SCAN_BATCH_SIZE):
        try:
            _, targets = entry.rows.load_batch(np.arange(start, min(start + SCAN_BATCH_SIZE, len(entry.rows))))
        except Exception:
            return True
        if find_labelled_rows(targets).any():
            return True
    return False
