"""Selects the part of a subnode's unregistered module state that its saved model includes."""

import json
from collections.abc import Callable
from contextlib import suppress

import torch

from cellfed_core.models.network import Network
from cellfed_core.models.scalar_state import (
    Scalars,
    find_changed_scalars,
    list_counter_names,
    list_owner_paths,
    read_scalars,
    write_scalars,
)
from cellfed_core.models.tensors import Nested, list_leaf_tensors
from cellfed_core.protocol import pb
from cellfed_core.protocol.layout import Vector, Vectors
from cellfed_core.storage.model_files import MAX_SCALARS_LENGTH

ComputeOutputs = Callable[[Callable[[Nested], Nested]], Nested]


def export_state(
    network: Network, changes: Vector | None, weights: Vectors, compute_outputs: ComputeOutputs
) -> pb.SavedState:
    """Return the counters and flags in `changes`, and any other scalar that `compute_outputs` depends on.

    The result is incomplete if those do not reproduce the outputs.
    """
    if changes is None:
        return pb.SavedState()
    with network.use_state(None):
        network.load_weights(weights)
        initial, owner_paths = read_scalars(network.module), list_owner_paths(network.module)
    with network.use_state(changes):
        network.load_weights(weights)
        scalars = find_changed_scalars(network.module, initial)
        counter_names = list_counter_names(network.module, scalars)
        expected = [tensor.clone() for tensor in list_leaf_tensors(network.evaluate(weights, compute_outputs))]

    def reproduces_outputs(candidate: Scalars) -> bool:
        # The module may raise without the rest of its state.
        with network.use_state(None), suppress(Exception):
            write_scalars(network.module, candidate)
            actual = list_leaf_tensors(network.evaluate(weights, compute_outputs))
            torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-7, equal_nan=True)
            return True
        return False

    scalars = {name: value for name, value in scalars.items() if name.rpartition(".")[0] in owner_paths}
    counters = {name: value for name, value in scalars.items() if name in counter_names}
    if len(json.dumps(scalars)) > MAX_SCALARS_LENGTH:
        scalars = counters = counters if len(json.dumps(counters)) <= MAX_SCALARS_LENGTH else {}
    is_complete = reproduces_outputs(counters)
    if not is_complete and (is_complete := reproduces_outputs(scalars)):
        for name in sorted(scalars.keys() - counter_names):
            if reproduces_outputs(reduced := {key: value for key, value in scalars.items() if key != name}):
                scalars = reduced
    else:
        scalars = counters
    return pb.SavedState(
        scalars_json=json.dumps(scalars, sort_keys=True) if scalars else "",
        is_incomplete=not is_complete,
        affects_outputs=not reproduces_outputs({}),
    )


def import_state(network: Network, state: pb.SavedState) -> Vector | None:
    """Return the changes with which `network` runs as a model saved with `state` does."""
    with network.use_state(None):
        write_scalars(network.module, json.loads(state.scalars_json or "{}"))
        return network.unregistered_state.read_changes()
