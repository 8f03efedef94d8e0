"""Helpers that write synthetic measurement files, load them and train on them."""

from pathlib import Path

import numpy as np

import cellfed
from cellfed_core.config.schema.data import Data
from cellfed_core.data.sources import open_source

FAST_SETTINGS = {"rounds": 12, "model.hidden": [32], "federation.measure_every": 100}


def write_csv(name, **columns):
    """Write `columns` to the CSV file `name` and return its path. NaN becomes an empty cell; scalars are broadcast."""
    path, values = Path(name), np.broadcast_arrays(*map(np.asarray, columns.values()))
    path.parent.mkdir(parents=True, exist_ok=True)
    rows = (
        ",".join("" if cell != cell else str(cell) for cell in row)
        for row in zip(*map(np.ndarray.tolist, values), strict=True)
    )
    path.write_text("\n".join([",".join(columns), *rows]) + "\n", encoding="utf-8")
    return str(path)


def open_file_source(path, seed=0, **settings):
    return open_source(Data(**{"path": str(Path(path).resolve()), "targets": ["y"], **settings}), seed)


def load_shards(path, **settings):
    data_source = open_file_source(path, **settings)
    return {shard_id: data_source.load(shard_id) for shard_id in data_source.list_shard_ids()}


def get_splits(shard):
    return shard.training, shard.validation, shard.test


def train_on_file(path, overrides=None, **settings):
    return cellfed.simulate(
        {"data": {"path": str(path), "targets": ["y"], **settings}}, set=FAST_SETTINGS | (overrides or {})
    )


def generate_ar1_series(rng, count, autocorrelation=0.95):
    """Return `count` samples of an AR(1) process with lag-1 `autocorrelation` and a variance near 1."""
    values = rng.normal(size=count) * np.sqrt(1 - autocorrelation**2)
    for index in range(1, count):
        values[index] += autocorrelation * values[index - 1]
    return values


def generate_timestamps(count, time_format="%Y-%m-%d %H:%M:%S", step_s=1, start="2024-03-13T09:58:00"):
    return [
        timestamp.strftime(time_format) for timestamp in (np.datetime64(start) + step_s * np.arange(count)).tolist()
    ]
