"""Describes an environment's spaces for the central node, and converts policy outputs to actions."""

import numpy as np
from gymnasium.spaces import Box, Discrete

from cellfed_core.environments import VectorEnvironment
from cellfed_core.protocol import pb
from cellfed_core.protocol.layout import Vector
from cellfed_core.protocol.model_specs import unscale_values


def build_space_profile(vector_env: VectorEnvironment) -> pb.DataProfile:
    """Return the data profile of the observation and action spaces of `vector_env`.

    An unsupported space has only a name, which the central node quotes in its rejection. An action's name includes its
    range, so that only subnodes with equal ranges share a scaling.
    """
    observations = vector_env.single_observation_space
    actions = vector_env.single_action_space
    profile = pb.DataProfile()
    if isinstance(observations, Box) and len(observations.shape) == 1:
        profile.input_shape[:] = observations.shape
    else:
        profile.features.names.append(str(observations))
    if isinstance(actions, Discrete):
        centres, half_ranges = np.arange(int(actions.n), dtype=float) + int(actions.start), np.ones(int(actions.n))
        names, profile.discrete_actions = [f"choice {centre:.0f}" for centre in centres], True
    elif isinstance(actions, Box) and actions.is_bounded() and np.issubdtype(actions.low.dtype, np.floating):
        low, high = (bound.astype(float).ravel() for bound in (actions.low, actions.high))
        centres, half_ranges = (high + low) / 2, (high - low) / 2
        names = [f"action {index} from {low[index]:g} to {high[index]:g}" for index in range(len(low))]
    else:
        profile.targets.names.append(str(actions))
        return profile
    profile.outputs = len(names)
    profile.targets.CopyFrom(pb.ColumnSummary(names=names, mean=centres.tobytes(), variance=(half_ranges**2).tobytes()))
    return profile


def convert_to_actions(outputs: Vector, model_spec: pb.Blueprint) -> Vector:
    """Convert `outputs` to the actions of `model_spec`: the argmax, or [-1, 1] mapped to each action's range."""
    if model_spec.discrete_actions:
        choices: Vector = np.rint(np.frombuffer(model_spec.targets.centre)).astype(np.int64)[outputs.argmax(axis=1)]
        return choices
    return unscale_values(np.clip(outputs, -1, 1), model_spec.targets).astype(np.float32)
