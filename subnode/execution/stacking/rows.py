"""Gathers the batches of a stack from its subnodes' rows, which stay on a GPU while its memory permits."""

import threading
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from cellfed_core.protocol.layout import Vector
from subnode.data.batch_loaders import TableBatchLoader
from subnode.execution.accelerator import reserve_memory
from subnode.execution.training_job import TrainingJob

MAX_GATHERED_VALUES = 1 << 20
# Batches of several steps are gathered in one call and copied apart. Above this size, the copy costs more than a call.
MAX_COPIED_BATCH_VALUES = 1 << 13
# Serializes small NumPy calls: two threads that make them concurrently spend most of their time on GIL contention.
NUMPY_LOCK = threading.Lock()


def iterate_steps(jobs: Sequence[TrainingJob], padded_rows: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each step's features and targets for the unfinished `jobs`, which are a prefix of them."""
    with NUMPY_LOCK:
        device, batches = jobs[0].network.device, [job.build_batch_indices(padded_rows) for job in jobs]
    resident_tables = [_get_resident_table(job.table_loader, device) for job in jobs]
    if all(resident_tables):
        return _gather_on_device(resident_tables, batches)
    return _gather_on_host([job.table_loader for job in jobs], batches, device)


def _get_resident_table(loader: TableBatchLoader, device: torch.device) -> tuple[Tensor, ...]:
    """Return the features and targets of `loader` on the GPU `device`, or () if they do not stay there."""
    cache, tensors = vars(loader), [loader.features, loader.targets]
    if "resident_table" not in cache:
        is_resident = reserve_memory(loader, tensors * 2, device)  # a stack concatenates a second copy
        cache["resident_table"] = tuple(tensor.to(device) for tensor in tensors if is_resident)
    return tuple(cache["resident_table"])


def _gather_on_device(tables: list[tuple[Tensor, ...]], batches: list[Vector]) -> Iterator[tuple[Tensor, Tensor]]:
    features, targets = map(torch.cat, zip(*tables, strict=True))
    indices, offset = np.zeros((len(batches[0]), len(batches), batches[0].shape[1]), np.int64), 0
    for index, (rows, table) in enumerate(zip(batches, tables, strict=True)):
        indices[: len(rows), index], offset = rows + offset, offset + table[0].shape[0]
    step_counts = np.array(list(map(len, batches)))
    for step, step_indices in enumerate(torch.from_numpy(indices).to(features.device)):
        active_indices = step_indices[: (step_counts > step).sum()].flatten()
        yield features.index_select(0, active_indices), targets.index_select(0, active_indices)


def _gather_on_host(
    loaders: list[TableBatchLoader], batches: list[Vector], device: torch.device
) -> Iterator[tuple[Tensor, Tensor]]:
    features, targets = zip(*(loader.arrays for loader in loaders), strict=True)
    batch_values = batches[0].shape[1] * features[0][0].size
    is_small = batch_values <= MAX_COPIED_BATCH_VALUES
    steps_per_gather = max(1, MAX_GATHERED_VALUES // (len(loaders) * batch_values)) if is_small else 1

    def gather_rows(sources: Sequence[Vector], template: Tensor, row_indices: list[Vector]) -> Tensor:
        block = template.new_empty(len(row_indices), *row_indices[0].shape, *template.shape[1:])
        for source, rows, destination in zip(sources, row_indices, block.numpy(), strict=False):
            # modes other than "clip" buffer `out`, which adds a copy
            source.take(rows, axis=0, out=destination[: len(rows)], mode="clip")
        return block.to(device)

    for start in range(0, len(batches[0]), steps_per_gather):
        row_indices = [rows[start : start + steps_per_gather] for rows in batches if len(rows) > start]
        with NUMPY_LOCK:
            feature_block = gather_rows(features, loaders[0].features, row_indices)
            target_block = gather_rows(targets, loaders[0].targets, row_indices)
        lengths = np.array(list(map(len, row_indices)))
        for step in range(len(row_indices[0])):
            stack_size = int((lengths > step).sum())
            yield feature_block[:stack_size, step].flatten(0, 1), target_block[:stack_size, step].flatten(0, 1)
