"""A training task together with the data and the network that it uses."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, cast

import numpy as np
import torch
from torch import Tensor

from cellfed_core.config.schema.learning import Training
from cellfed_core.models.network import Network
from cellfed_core.models.readout import Readout
from cellfed_core.models.tensors import map_nested
from cellfed_core.protocol.layout import Vector
from subnode.data.batch_loaders import BatchLoader, TableBatchLoader
from subnode.execution.batches import compute_batch_size, sample_batch_indices
from subnode.execution.schedules import SchedulePlan
from subnode.execution.sequential import train_sequentially
from subnode.learners.learner import TrainingResult, TrainingTask

if TYPE_CHECKING:
    from subnode.learners.shared_network import SharedNetwork


@dataclass(slots=True)
class TrainingJob:
    """One subnode's `task`, ready to run sequentially or stacked with other jobs."""

    task: TrainingTask
    network: "SharedNetwork"
    readout: Readout
    batch_loader: BatchLoader
    settings: Training
    plan: SchedulePlan
    has_peers: bool = True
    """False if the run started with a single subnode."""
    batch_size: int = field(init=False)

    def __post_init__(self) -> None:
        self.batch_size = compute_batch_size(
            len(self.batch_loader), self.task.parameters.batch_size, bool(self.settings.epochs)
        )

    @property
    def optimizer_state(self) -> Mapping[str, Vector]:
        return self.task.optimizer_state

    @property
    def table_loader(self) -> TableBatchLoader:
        """The batch loader of a stacked job, whose rows are always in memory."""
        return cast(TableBatchLoader, self.batch_loader)

    def build_batch_indices(self, padded_size: int = 0) -> Vector:
        """Return the row indices of each step, with shape (steps, max(batch_size, `padded_size`)).

        A batch is padded by repeating its first rows.
        """
        step_count = self.task.parameters.iterations
        row_indices = sample_batch_indices(
            len(self.batch_loader), self.batch_size, step_count, self.task.seed, self.batch_loader.weights
        )
        if padded_size > self.batch_size:
            return row_indices.take(np.arange(padded_size), axis=1, mode="wrap")
        return row_indices

    def train_sequentially(self, network: Network) -> TrainingResult:
        """Run the task on `network`, which is the shared network or a replica of it."""

        def compute_loss(features: object, targets: object) -> Tensor:
            if self.settings.autocast:
                with torch.autocast(network.device.type, torch.bfloat16):
                    outputs = map_nested(_restore_precision, network.forward_adapter(network.module, features))
            else:
                outputs = network.forward_adapter(network.module, features)
            return self.readout.compute_losses(self.task.parameters.loss, outputs, targets).mean()

        loss_closures = (
            partial(compute_loss, *network.move_to_device(self.batch_loader.load_batch(row_indices)))
            for row_indices in self.build_batch_indices()
        )
        loss_state = self.network.get_loss_state(self.task.parameters.loss)
        return train_sequentially(network, self.task, self.plan, self.settings, loss_closures, loss_state)


def _restore_precision(output: Tensor) -> Tensor:
    return output.float() if output.dtype == torch.bfloat16 else output
