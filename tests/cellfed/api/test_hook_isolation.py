"""A hook that `forward` registers or removes belongs to that subnode, also on a replica and after a resume."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import cellfed
from cellfed_core.models.unregistered_state import UnregisteredState


def add_offset(offset, layer, inputs, outputs):
    return outputs + offset


class LateHook(nn.Module):
    def __init__(self, kind="closure"):
        super().__init__()
        self.linear, self.kind, self.step_count, self.offset = nn.Linear(4, 1), kind, 0, 0.0
        nn.init.constant_(self.linear.weight, 0.5)
        nn.init.zeros_(self.linear.bias)

    def add_instance_offset(self, layer, inputs, outputs):
        return outputs + self.offset

    def forward(self, rows):
        self.step_count += self.training
        if self.training and self.step_count == 2:
            self.offset = offset = float(rows.mean())
            hooks = {
                "closure": lambda layer, inputs, outputs: outputs + offset * self.step_count,
                "method": self.add_instance_offset,
                "partial": partial(add_offset, offset),
            }
            if self.kind == "gradient":
                self.handle = self.linear.weight.register_hook(lambda gradient: gradient + offset)
            else:
                self.handle = self.linear.register_forward_hook(hooks[self.kind])
        if self.training and self.step_count == 5:
            self.handle.remove()
        return self.linear(rows)


def run_step(module, value):
    module.zero_grad()
    (output := module(torch.full((1, 4), value))).backward()
    return output.item(), module.linear.weight.grad.tolist()


@pytest.mark.parametrize("kind", ["closure", "method", "partial", "gradient"])
def test_subnodes_on_shared_replicas_equal_separate_modules(kind):
    replicas = [LateHook(kind) for _ in range(2)]
    states = [UnregisteredState(replica, list(replica.parameters())) for replica in replicas]
    separate, stored = {value: LateHook(kind) for value in (1.0, 3.0)}, {}
    for step in range(6):
        replica, state = replicas[step % 2], states[step % 2]
        for value, module in separate.items():
            with state.use_changes(stored.get(value)):
                assert run_step(replica, value) == run_step(module, value)
                stored[value] = np.frombuffer(state.read_changes().tobytes(), np.uint8)


def simulate_local(offset, round_count=2, **arguments):
    rows = np.random.default_rng(0).normal(size=(40, 4)).astype("float32")
    data = {"a": (rows + offset, rows[:, 0]), "b": (rows + 1, rows[:, 1])}
    settings = {"rounds": round_count, "federation.method": "local", "training.iterations": 2}
    result = cellfed.simulate(model=LateHook, data=data, set=settings | {"training.schedule": "constant"}, **arguments)
    return result.model("b").module.linear.weight


def test_hook_is_isolated_across_a_resume(tmp_path):
    simulate_local(5, round_count=1, out=tmp_path / "run")
    assert torch.equal(simulate_local(5, out=tmp_path / "run", resume=True), simulate_local(0))
