"""Evaluates models on a common random input. This is the only module of the management node that needs torch."""

import numpy as np

from cellfed_core.common.seeds import create_generator
from cellfed_core.models.network import Network
from cellfed_core.models.units import convert_scaled_features, uses_original_features
from cellfed_core.protocol import pb
from cellfed_core.protocol.layout import Vector, Vectors

PROBE_ROW_COUNT = 64


class Probe:
    """Runs a model on random rows that are distributed like scaled features. It never uses a subnode's data."""

    def __init__(self, model_spec: pb.Blueprint) -> None:
        self._network = Network(model_spec)
        # Sample column by column, so that a variant with more inputs extends the same rows.
        shape = (int(np.prod(model_spec.input_shape)), PROBE_ROW_COUNT)
        columns = create_generator(model_spec.seed, "probe").standard_normal(shape, np.float32)
        rows = np.ascontiguousarray(columns.T).reshape(PROBE_ROW_COUNT, *model_spec.input_shape)
        are_integer_ids = np.dtype(model_spec.form.features.dtype or float).kind in "biu" and uses_original_features(
            model_spec
        )
        self._rows = convert_scaled_features(rows > 0 if are_integer_ids else rows, model_spec)

    def compute_outputs(self, weights: Vectors) -> Vector:
        """Return the outputs for `weights`, flattened output-major so that additional outputs extend the vector."""
        return np.ravel(self._network.compute_outputs(weights, self._rows).numpy().T)
