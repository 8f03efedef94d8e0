"""Worker processes change no result, and none outlives its simulation."""

import csv
import logging
import os
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import cellfed
from subnode.execution.workers import pool
from subnode.execution.workers.arena import Arena

pytestmark = pytest.mark.skipif(not pool.can_fork(), reason="workers need Linux without a GPU")

SETTINGS = {"rounds": 3, "training.epochs": 1, "training.optimizer": "adam", "training.learning_rate": 0.01}


def make_rows():
    generator = torch.Generator().manual_seed(0)
    features = [torch.randn(count, 6, generator=generator) for count in (30, 50, 90, 45, 70)]
    return {f"s{index}": (rows, rows[:, 0].gt(0).long()) for index, rows in enumerate(features)}


def make_stackable():
    return nn.Sequential(nn.Linear(6, 700), nn.Dropout(0.1), nn.ReLU(), nn.Linear(700, 2))


def make_stateful():
    gain = 0.5

    class Stateful(nn.Linear):
        call_count = 0

        def forward(self, rows):
            self.call_count += self.training
            return super().forward(rows + torch.randn_like(rows) * gain / (1 + self.call_count))

    return Stateful(6, 2)


def simulate_outputs(worker_count, *scenario, settings=SETTINGS, **arguments):
    result = cellfed.simulate(*scenario, set=settings | {"simulation.worker_count": worker_count}, **arguments)
    models = {path.name: path.read_bytes() for path in result.path.glob("models/**/*.safetensors")}
    weights = {name: data[8 + int.from_bytes(data[:8], "little") :] for name, data in models.items()}
    assert weights
    return weights, [{key: value for key, value in row.items() if key != "wall_s"} for row in result.rounds]


@pytest.fixture
def remote_calls(monkeypatch):
    """The names of the calls that were sent to workers."""
    names, send_calls = [], pool.Worker.send_calls

    def record_calls(worker, calls, encoder):
        names.extend(call.name for call in calls)
        send_calls(worker, calls, encoder)

    monkeypatch.setattr(pool.Worker, "send_calls", record_calls)
    return names


@pytest.mark.parametrize(("model", "method"), [(make_stackable, "adaptive"), (make_stateful, "ditto")])
def test_results_do_not_depend_on_worker_count(model, method, remote_calls, caplog):
    arguments = {"model": model, "data": make_rows(), "settings": SETTINGS | {"federation.method": method}}
    children = psutil.Process().children()
    expected = simulate_outputs(1, **arguments)
    assert not remote_calls
    assert simulate_outputs(3, **arguments) == expected
    assert {"train", "compute_test_metrics"} <= set(remote_calls)
    assert "worker" not in caplog.text
    assert psutil.Process().children() == children


def test_only_rows_in_memory_are_read_by_workers(remote_calls):
    class CustomDataset(TensorDataset):
        pass

    class TwoInputs(nn.Bilinear):
        def forward(self, first, second):
            return super().forward(first, second)

    def simulate_dataset(worker_count, dataset_type):
        data = {name: dataset_type(rows, -rows, labels) for name, (rows, labels) in make_rows().items()}
        return simulate_outputs(worker_count, model=TwoInputs(6, 6, 2), data=data, settings=SETTINGS | {"rounds": 1})

    torch.manual_seed(0)
    expected = simulate_dataset(2, CustomDataset)
    assert not remote_calls
    torch.manual_seed(0)
    assert simulate_dataset(2, TensorDataset) == expected
    assert "train" in remote_calls


def test_dead_worker_costs_no_round(monkeypatch, caplog):
    arguments, send_calls, killed_pids = {"model": make_stackable, "data": make_rows()}, pool.Worker.send_calls, []
    expected = simulate_outputs(1, **arguments)

    def kill_in_round_2(worker, calls, encoder):
        if calls and calls[0].name == "train" and calls[0].arguments[0].round == 2 and not killed_pids:
            killed_pids.append(worker._pid)
            os.kill(worker._pid, signal.SIGKILL)
        send_calls(worker, calls, encoder)

    monkeypatch.setattr(pool.Worker, "send_calls", kill_in_round_2)
    assert simulate_outputs(2, **arguments) == expected
    assert killed_pids and "a worker process has died" in caplog.text


def test_module_that_changes_a_closure_variable_runs_in_one_process(caplog):
    caplog.set_level(logging.INFO, "cellfed")
    batch_sizes = []

    class Recording(nn.Linear):
        def forward(self, rows):
            batch_sizes.append(len(rows))
            return super().forward(rows)

    recorded = []
    for worker_count in (1, 2):
        simulate_outputs(worker_count, model=lambda: Recording(6, 2), data=make_rows())
        recorded.append(sorted(batch_sizes))
        batch_sizes.clear()
    assert recorded[0] == recorded[1]
    assert "uses one process" in caplog.text


def test_arena_retains_only_referenced_blocks():
    arena, data = Arena(1), np.full(20_000, 7, np.uint8)
    blocks = [arena.store_bytes(data) for _ in range(3)]
    view = arena.adopt_block(blocks[0]).view(np.int32)[5:]
    arena.adopt_block(blocks[1])
    assert list(arena.released_blocks[0]) == [blocks[1]]
    arena.free_block(blocks[1])
    assert arena.store_bytes(data[:19_000])[0] == blocks[1][0]
    arena.close()
    assert [arena.get_view(block).max() for block in blocks] == [7, 0, 0]
    del view
    assert not arena.get_view(blocks[0]).any()


@pytest.mark.thorough
def test_reinforcement_learning_does_not_depend_on_worker_count(remote_calls):
    settings = {"rounds": 2, "federation.subnodes": 4, "training.epochs": 1}
    expected = simulate_outputs(1, "power-control", settings=settings)
    assert simulate_outputs(2, "power-control", settings=settings) == expected
    assert "train" in remote_calls


@pytest.mark.thorough
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_signal_leaves_no_worker_and_run_resumes(tmp_path, signal_number):
    settings = {"federation.subnodes": 4, "training.schedule": "constant", "training.momentum": 0.5}
    settings |= {"federation.method": "fedavg", "training.iterations": 2}
    options = [f"--set={key}={value}" for key, value in settings.items()]
    command = [sys.executable, "-m", "cellfed", "simulate", "clusters", "--out", tmp_path / "run", *options]
    command += ["--set=rounds=100000", "--set=simulation.worker_count=3"]
    with psutil.Popen(command, start_new_session=True, stderr=subprocess.PIPE, text=True) as process:
        while len(workers := process.children()) < 2:
            assert process.poll() is None
            time.sleep(0.05)
        (os.killpg if signal_number == signal.SIGINT else os.kill)(process.pid, signal_number)
        assert "Traceback" not in process.communicate(timeout=60)[1]
    psutil.wait_procs(workers, 2)
    assert all(not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE for worker in workers)
    if signal_number == signal.SIGINT:
        with (tmp_path / "run" / "rounds.csv").open() as file:
            settings["rounds"] = len(list(csv.DictReader(file))) + 2
        resumed = simulate_outputs(2, "clusters", settings=settings, out=tmp_path / "run", resume=True)
        assert resumed[0] == simulate_outputs(1, "clusters", settings=settings)[0]
