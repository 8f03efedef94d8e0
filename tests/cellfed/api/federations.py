"""Small federations whose training can be reproduced by a reference loop."""

import numpy as np
import torch

from cellfed import simulate

# All rows train in one batch, so a step does not depend on the shuffle order.
PLAIN_SGD_SETTINGS = {
    "rounds": 3,
    "data.validation_share": 0,
    "data.test_share": 0,
    "data.scaling": "pooled",
    "federation.method": "fedavg",
    "training.iterations": 2,
    "training.batch_size": 1000,
    "training.learning_rate": 0.05,
    "training.schedule": "constant",
    "training.optimizer": "sgd",
    "training.momentum": 0,
    "training.weight_decay": 0,
    "training.clip_norm": 0,
}


def make_regression_data(rows=(20, 30, 50), seed=0):
    """Return data with three features and one target. Each subnode has a different feature mean."""
    rng, data = np.random.default_rng(seed), {}
    for index, row_count in enumerate(rows):
        features = rng.normal(index, 1, (row_count, 3))
        data["abcdefgh"[index]] = features, 100 + features @ [[1.0], [-2.0], [0.5]]
    return data


def make_classification_data(rows=(60, 60), shape=(4,)):
    rng, data = np.random.default_rng(0), {}
    for index, row_count in enumerate(rows):
        labels = rng.choice(["los", "nlos"], row_count)
        data["abcdefgh"[index]] = (rng.normal(0, 1, (row_count, *shape)).T + 4 * (labels == "los")).T, labels
    return data


def simulate_plain_sgd(module, data, **overrides):
    """Simulate with PLAIN_SGD_SETTINGS. The keyword `training__momentum` overrides `training.momentum`."""
    return simulate(
        model=module,
        data=data,
        set=PLAIN_SGD_SETTINGS | {key.replace("__", "."): value for key, value in overrides.items()},
    )


def standardize_data(data):
    """Return each subnode's tensors, standardized with the pooled mean and standard deviation."""
    pooled = [np.concatenate(values) for values in zip(*data.values(), strict=True)]
    return {
        subnode: [
            torch.tensor((values - pooled_values.mean(axis=0)) / pooled_values.std(axis=0), dtype=torch.float32)
            for values, pooled_values in zip(pair, pooled, strict=True)
        ]
        for subnode, pair in data.items()
    }
