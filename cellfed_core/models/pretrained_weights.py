"""Detection of modules with provided weights, such as pretrained ones, as opposed to random initialization."""

from collections.abc import Mapping

import numpy as np
from torch import nn

from cellfed_core.models import is_built_in_structure, models
from cellfed_core.models.copying import ModuleTemplate
from cellfed_core.models.network import build_module
from cellfed_core.models.tensors import to_numpy
from cellfed_core.protocol import pb
from cellfed_core.protocol.layout import Vector


def has_pretrained_weights(model_spec: pb.Blueprint, initial_arrays: Mapping[str, Vector]) -> bool:
    """Return whether the weights of `model_spec` are independent of the seed.

    They are if another seed reproduces all parameters in `initial_arrays`, or one that is not a constant or an
    identity.
    """
    if is_built_in_structure(model_spec.structure):
        return False
    if isinstance(models[model_spec.structure], ModuleTemplate):
        return True
    reseeded = pb.Blueprint()
    reseeded.CopyFrom(model_spec)
    reseeded.seed ^= 1
    parameters = dict(build_module(reseeded).named_parameters())
    reproduced = [
        initial_arrays[name]
        for name, parameter in parameters.items()
        if name in initial_arrays
        and not nn.parameter.is_lazy(parameter)
        and np.array_equal(initial_arrays[name], to_numpy(parameter))
    ]
    return len(reproduced) == len(parameters) or any(len(np.unique(values)) > 2 for values in reproduced)
