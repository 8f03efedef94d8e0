"""Times each stacked layer's forward and backward pass against `torch.func.vmap` and a loop, in CPU time."""

import statistics
import time

import torch
from torch import nn
from torch.func import functional_call, vmap

from cellfed.runtime.process import tune_process
from subnode.execution.stacking.batch import StackedBatch
from subnode.execution.stacking.dense import apply_dense
from subnode.execution.stacking.layers import find_stacked_forward

ROW_COUNT, REPETITION_COUNT = 32, 9
# name: the layer, the shape of a row, and the stack size
CASES = {
    "Linear 16-32": (nn.Linear(16, 32), [16], 100),
    "Linear 520-128": (nn.Linear(520, 128), [520], 13),
    "LayerNorm 128": (nn.LayerNorm(128), [128], 13),
    "Conv1d 16-32": (nn.Conv1d(16, 32, 5), [16, 30], 7),
    "Conv2d 16-32": (nn.Conv2d(16, 32, 3, padding=1), [16, 8, 8], 4),
    "attention 32": (nn.MultiheadAttention(32, 4, batch_first=True), [16, 32], 10),
    "GRU 8-32": (nn.GRU(8, 32, batch_first=True), [16, 8], 10),
}


def measure_layer(layer: nn.Module, shape: list[int], stack_size: int) -> dict[str, float]:
    """Return each implementation's microseconds per subnode, for a step that includes the SGD update."""
    weights = {name: torch.stack([weight.detach()] * stack_size) for name, weight in layer.named_parameters()}
    rows, is_attention = torch.randn(stack_size, ROW_COUNT, *shape), isinstance(layer, nn.MultiheadAttention)
    options = {"need_weights": False} if is_attention else {}
    for tensor in (rows, *weights.values()):
        tensor.requires_grad_()

    def get_first(outputs):
        return outputs[0] if isinstance(outputs, tuple) else outputs

    def call_layer(subnode_weights, subnode_rows):
        return get_first(functional_call(layer, subnode_weights, (subnode_rows,) * (3 if is_attention else 1), options))

    def call_stacked():
        inputs = [rows.flatten(0, 1)] * (3 if is_attention else 1)
        batch = StackedBatch([ROW_COUNT] * stack_size, ROW_COUNT)
        return get_first(find_stacked_forward(layer)(layer, batch, weights, *inputs, **options))

    def call_loop():
        columns = zip(*(tensor.unbind() for tensor in (rows, *weights.values())), strict=True)
        return torch.cat([call_layer(dict(zip(weights, values, strict=True)), inputs) for inputs, *values in columns])

    if is_attention:
        layer.out_proj.forward = lambda values: apply_dense(
            values, weights["out_proj.weight"], weights["out_proj.bias"]
        )
    calls = {"stacked": call_stacked, "vmap": lambda: vmap(call_layer)(weights, rows), "loop": call_loop}
    if isinstance(layer, nn.RNNBase):  # vmap has no rule for recurrent kernels
        del calls["vmap"]
    times = {name: [] for name in calls}
    for _ in range(REPETITION_COUNT):
        for name, call in calls.items():
            start_time, outputs = time.process_time(), call()
            gradients = torch.autograd.grad(outputs, [*weights.values(), rows], outputs.detach())
            with torch.no_grad():
                torch._foreach_add_(list(weights.values()), gradients[:-1], alpha=-1e-9)
            times[name].append((time.process_time() - start_time) / stack_size * 1e6)
    return {name: statistics.median(values) for name, values in times.items()}


def benchmark_layers() -> None:
    torch.set_num_threads(1)
    with tune_process():
        for name, case in CASES.items():
            print(f"{name}: {', '.join(f'{key} {value:.0f} µs' for key, value in measure_layer(*case).items())}")


if __name__ == "__main__":
    benchmark_layers()
