"""A federation with one weight w, which starts at 0. A subnode's rows all have x = 1 and the same y.

The loss is (w - y)^2 and the rate 0.25, so each step halves the gap between w and y.
"""

import numpy as np
import torch
from torch import nn

import cellfed
from cellfed.inference.trained_model import TrainedModel

SETTINGS = {
    "rounds": 1,
    "data.task": "regression",
    "data.scaling": "none",
    "data.validation_share": 0,
    "data.test_share": 0,
    "training.optimizer": "sgd",
    "training.iterations": 1,
    "training.learning_rate": 0.25,
    "training.schedule": "constant",
    "training.clip_norm": 0,
}


def make_rows(y, row_count=1, x=1.0):
    return np.full((row_count, 1), x, np.float32), np.full((row_count, 1), y, np.float32)


# Their aggregation weights are 1/4 and 3/4.
DEFAULT_DATA = {"a": make_rows(4), "b": make_rows(8, 3)}


def build_linear(weight=0.0, input_count=1):
    layer = nn.Linear(input_count, 1, bias=False)
    with torch.no_grad():
        layer.weight.fill_(weight)
    return layer


def simulate_method(method, data=DEFAULT_DATA, model=build_linear, **settings):
    """Simulate `method` on `data`. A keyword such as `training__iterations=2` sets `training.iterations`."""
    overrides = {key.replace("__", "."): value for key, value in settings.items()}
    return cellfed.simulate(model=model, data=data, set=SETTINGS | {"federation.method": method} | overrides)


def load_model_weights(result, subnode=None):
    """Return the saved weights of `subnode` or of the global model: a number, or a list if there are several."""
    module = TrainedModel(result.directory.get_model_path(subnode), result.scenario.data, result.factory).module
    values = torch.cat([tensor.flatten() for tensor in module.state_dict().values()]).tolist()
    return values[0] if len(values) == 1 else values
