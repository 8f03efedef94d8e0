"""GRU and LSTM for a stack, computed step by step, since torch's kernels accept only one set of weights."""

from typing import Any

import torch
from torch import Tensor, nn

from subnode.execution.stacking.batch import StackedBatch, StackedWeights
from subnode.execution.stacking.dense import apply_dense


def _compute_tanh(values: Tensor) -> Tensor:
    """Compute tanh of `values` via the sigmoid, since `torch.tanh` is ten times slower on some CPUs."""
    return (values * 2).sigmoid_().mul(2).sub_(1)


def apply_recurrent(
    layer: nn.GRU | nn.LSTM, batch: StackedBatch, weights: StackedWeights, input: Tensor, hx: Any = None
) -> tuple[Tensor, Any]:
    """Apply the GRU or LSTM `layer` to `input` from the initial state `hx`, with each subnode's `weights`."""
    if layer.proj_size or layer.dropout == 1:
        raise NotImplementedError
    is_lstm, directions = isinstance(layer, nn.LSTM), ["", "_reverse"][: 1 + layer.bidirectional]
    values = input if layer.batch_first else input.transpose(0, 1)
    zeros = values.new_zeros(layer.num_layers * len(directions), len(values), layer.hidden_size)
    initial_states = zip(*((zeros, zeros) if hx is None else hx if is_lstm else (hx, zeros)), strict=True)
    final_states = []
    for layer_index in range(layer.num_layers):
        if layer_index and layer.training and layer.dropout:
            values = batch.apply_dropout(values, layer.dropout)
        passes = [
            _run_direction(layer, weights, f"l{layer_index}{direction}", values, *next(initial_states))
            for direction in directions
        ]
        values = torch.cat([result[0] for result in passes], dim=2) if layer.bidirectional else passes[0][0]
        final_states += [result[1:] for result in passes]
    hiddens, cells = (torch.stack(states) for states in zip(*final_states, strict=True))
    return values if layer.batch_first else values.transpose(0, 1), (hiddens, cells) if is_lstm else hiddens


def _run_direction(
    layer: nn.GRU | nn.LSTM, weights: StackedWeights, suffix: str, values: Tensor, hidden: Tensor, cell: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Run the layer and direction named by `suffix`. Return all step outputs and the final hidden and cell states."""
    order, step_outputs = -1 if suffix.endswith("reverse") else 1, []
    input_projections = apply_dense(values, weights[f"weight_ih_{suffix}"], weights.get(f"bias_ih_{suffix}"))
    for input_projection in input_projections.unbind(1)[::order]:
        hidden_projection = apply_dense(hidden, weights[f"weight_hh_{suffix}"], weights.get(f"bias_hh_{suffix}"))
        if isinstance(layer, nn.LSTM):
            input_gate, retention_gate, candidate, output_gate = (input_projection + hidden_projection).chunk(4, dim=1)
            cell = retention_gate.sigmoid() * cell + input_gate.sigmoid() * _compute_tanh(candidate)
            hidden = output_gate.sigmoid() * _compute_tanh(cell)
        else:
            sizes = [2 * layer.hidden_size, layer.hidden_size]
            (gates, candidate) = input_projection.split(sizes, dim=1)
            (hidden_gates, hidden_candidate) = hidden_projection.split(sizes, dim=1)
            reset_gate, retention_gate = (gates + hidden_gates).sigmoid().chunk(2, dim=1)
            new_hidden = _compute_tanh(torch.addcmul(candidate, reset_gate, hidden_candidate))
            hidden = torch.lerp(new_hidden, hidden, retention_gate)
        step_outputs.append(hidden)
    return torch.stack(step_outputs[::order], dim=1), hidden, cell
