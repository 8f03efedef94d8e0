"""FedAvg on pfl-research, under torchrun with one process per core.

`pfl_rounds.py ROUNDS CASE...` prints each case's round times. Its optimizations are enabled: user sizes for the
scheduler, torch's fused Adam, and the channels-last memory format for images.
"""

import os
import sys
import time
from functools import partial

import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data import FederatedDataset, get_user_sampler
from pfl.data.dataset import Dataset
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics, Weighted
from pfl.model.pytorch import PyTorchModel
from workloads import build_workload

OPTIMIZERS = {"sgd": torch.optim.SGD, "adam": partial(torch.optim.Adam, fused=True)}


class RoundEndRecorder(TrainingProcessCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def after_central_iteration(self, *_, **__) -> tuple[bool, Metrics]:
        self.times.append(time.perf_counter())
        return False, Metrics()


def convert_to_channels_last(_, __, output: torch.Tensor) -> torch.Tensor:
    return output.contiguous(memory_format=torch.channels_last)


def measure_round_end_times(case: str, rounds: int) -> list[float]:
    module, shards, optimizer, learning_rate, batch_size = build_workload(case)
    for layer in module.modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer.register_forward_hook(convert_to_channels_last)
    module.loss = lambda rows, labels, **_: torch.nn.functional.cross_entropy(module(rows), labels)
    module.metrics = lambda rows, labels, **_: {"users": Weighted(1, 1)}
    sizes = {user: len(rows) for user, (rows, _) in enumerate(shards)}
    users = FederatedDataset(
        lambda user: Dataset(shards[user], user_id=str(user)),
        get_user_sampler("minimize_reuse", list(sizes)),
        sizes if len(set(sizes.values())) > 1 else None,
    )
    FederatedAveraging().run(
        NNAlgorithmParams(rounds, evaluation_frequency=rounds + 1, train_cohort_size=len(sizes), val_cohort_size=0),
        SimulatedBackend(users, None),
        PyTorchModel(module, OPTIMIZERS[optimizer], torch.optim.SGD(module.parameters(), lr=1)),
        NNTrainHyperParams(local_num_epochs=1, local_learning_rate=learning_rate, local_batch_size=batch_size),
        NNEvalHyperParams(local_batch_size=batch_size),
        callbacks=[recorder := RoundEndRecorder()],
        send_metrics_to_platform=False,
    )
    return recorder.times


if __name__ == "__main__":
    for case in sys.argv[2:]:
        times = measure_round_end_times(case, int(sys.argv[1]))
        if os.environ["RANK"] == "0":
            print("case", case, *times, flush=True)
