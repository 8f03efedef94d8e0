"""By default, a split that would leak test data is corrected, and any other split stays random."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view
from safetensors.numpy import load_file

from cellfed_core.config.schema.data import Data
from cellfed_core.data.sources import build_array_source
from cellfed_core.errors import CellfedError
from cellfed_core.storage.model_files import read_model_spec
from tests.cellfed_core.data.tables import (
    generate_ar1_series,
    generate_timestamps,
    get_splits,
    load_shards,
    open_file_source,
    train_on_file,
    write_csv,
)


def count_leaked_values(loaded_shards, key):
    """Return the number of distinct `key` rows that occur in both the training and test splits of `loaded_shards`."""
    training, test = (
        {tuple(row) for shard in loaded_shards for row in key(getattr(shard, split_name))}
        for split_name in ("training", "test")
    )
    return len(training & test)


def test_repeated_scans_of_a_position_stay_together_on_all_subnodes(rng):
    positions = np.tile(rng.uniform(0, 50, (40, 2)), (3, 1))
    write_csv("a.csv", ue=np.repeat([1, 2, 3], 40), rss=rng.normal(size=120), e=positions[:, 0], n=positions[:, 1])
    columns = {"task": "position", "targets": ["e", "n"], "subnode_by": "ue"}
    assert count_leaked_values(load_shards("a.csv", **columns).values(), lambda rows: rows.targets) == 0
    assert "40 distinct among 120" in open_file_source("a.csv", **columns).notes[0]
    assert count_leaked_values(load_shards("a.csv", split="random", **columns).values(), lambda rows: rows.targets) > 5


def test_repeated_positions_are_detected_in_unused_coordinate_columns(rng):
    position_ids = rng.permutation(np.repeat(np.arange(30), 10))
    write_csv(
        "d/a.csv",
        rss=position_ids + rng.uniform(0, 0.5, 300),
        PosX=position_ids % 6,
        PosY=position_ids // 6,
        y=position_ids % 2,
    )
    loaded_shards = load_shards("d", task="classification", features=["rss"]).values()
    assert count_leaked_values(loaded_shards, lambda rows: rows.features.astype(int)) == 0


def test_repeated_distances_and_duplicate_rows_stay_in_one_split(rng):
    distances = np.repeat(rng.uniform(1, 20, 30), 10)
    ranging_shard = build_array_source({"a": (rng.normal(size=(300, 2)), distances)}, Data(), 0).load("a")
    assert count_leaked_values([ranging_shard], lambda rows: rows.targets) == 0
    duplicated_rows = rng.permutation(np.tile(rng.normal(size=(100, 4)), (2, 1)))
    assert (
        count_leaked_values(
            [build_array_source({"a": (duplicated_rows, rng.normal(size=200))}, Data(), 0).load("a")],
            lambda rows: rows.features,
        )
        == 0
    )


@pytest.mark.parametrize(
    ("stride", "newest_first", "channels"), [(1, False, 1), (1, True, 1), (4, False, 1), (1, False, 3)]
)
def test_sliding_windows_are_tested_on_their_last_rows(rng, stride, newest_first, channels):
    series = rng.normal(size=(400, channels))
    windows = np.moveaxis(sliding_window_view(series[:-1], 8, axis=0), -1, 1)[::stride].squeeze()
    targets = series[8::stride, 0]
    shard = build_array_source({"a": (windows[:, ::-1] if newest_first else windows, targets)}, Data(), 0).load("a")
    assert shard.test.targets[:, 0].tolist() == targets[-len(shard.test) :].tolist()
    if stride == 1:
        assert shard.test.last[:, 0].tolist() == targets[-len(shard.test) - 1 : -1].tolist()


def test_ordered_windows_use_their_last_value_as_the_persistence_baseline(rng):
    windows = sliding_window_view(rng.normal(size=300), 7)
    shard = build_array_source({"a": (windows[:, :4], windows[:, 6])}, Data(order_by="row"), 0).load("a")
    assert shard.test.last[:, 0].tolist() == shard.test.features[:, 3].tolist()


def test_shuffled_windows_are_rejected(rng):
    windows = rng.permutation(sliding_window_view(rng.normal(size=300), 11))
    with pytest.raises(CellfedError, match="overlapping windows in a shuffled order"):
        build_array_source({"a": (windows[:, :10], windows[:, 10])}, Data(), 0)


@pytest.mark.parametrize("has_timestamps", [True, False])
def test_time_series_uses_its_latest_rows_as_the_test_split(rng, has_timestamps):
    y, order = generate_ar1_series(rng, 300), rng.permutation(300) if has_timestamps else np.arange(300)
    time = {"Timestamp": np.array(generate_timestamps(300))[order]} if has_timestamps else {}
    write_csv("d/a.csv", **time, x=generate_ar1_series(rng, 300)[order], y=y[order])
    assert set(load_shards("d", features=["x"])["a"].test.targets[:, 0]) == set(y[240:])


def test_classes_recorded_one_after_another_are_each_split_in_time(rng):
    write_csv(
        "d/a.csv",
        time=generate_timestamps(300),
        x=(x := generate_ar1_series(rng, 300)),
        y=np.repeat(["hall", "lab", "roof"], 100),
    )
    shard = load_shards("d", task="classification", features=["x"])["a"]
    assert set(shard.test.features[:, 0]) == set(x.reshape(3, 100)[:, 80:].ravel())


LEAK_FREE_GENERATORS = {
    "independent rows": lambda rng: (rng.normal(size=(300, 12)), rng.normal(size=300)),
    "a sorted sweep": lambda rng: (x := np.sort(rng.uniform(0, 9, (300, 1)), axis=0), np.sin(x)),
    "a grid": lambda rng: (x := np.mgrid[:20, :20].reshape(2, -1).T, x.sum(axis=1) + rng.normal(size=400)),
    "whole decibels": lambda rng: (x := rng.integers(0, 15, (300, 2)), x.sum(axis=1) - 90.0),
    "a counter and its successor": lambda rng: (np.arange(300)[:, None] + np.arange(8), rng.normal(size=300)),
    "rows sorted by class": lambda rng: (
        rng.normal(size=(300, 4)) + (y := np.arange(300) // 100)[:, None] * 9,
        y.astype(str),
    ),
    "a codebook": lambda rng: (rng.normal(size=(16, 8))[(y := rng.integers(0, 16, 300))], y.astype(str)),
    "smooth spectra": lambda rng: (rng.normal(size=(300, 32)).cumsum(axis=1).round(), rng.normal(size=300)),
}


@pytest.mark.parametrize("generate_data", LEAK_FREE_GENERATORS.values(), ids=LEAK_FREE_GENERATORS)
def test_rows_that_do_not_leak_are_split_at_random(rng, generate_data):
    pair = generate_data(rng)
    assert not build_array_source(
        {"a": pair}, Data(task="classification" if pair[1].dtype.kind == "U" else "regression"), 0
    ).notes


SPLIT_SETTINGS = {
    "test_path": {},
    "split_by": {"split_by": "set"},
    "order_by": {"order_by": "t"},
    "window": {"order_by": "t", "window": 3},
}


@settings(max_examples=12, deadline=None, derandomize=True)
@given(
    split_mode=st.sampled_from(list(SPLIT_SETTINGS)),
    task=st.sampled_from(["regression", "classification"]),
    partition_settings=st.sampled_from([{"subnode_by": "ue"}, {"partition": {"kind": "iid", "subnodes": 2}}]),
    scaling=st.sampled_from(["auto", "subnode"]),
    seed=st.integers(0, 99),
)
@pytest.mark.thorough
def test_changing_test_rows_or_later_rows_changes_no_model(split_mode, task, partition_settings, scaling, seed):
    def generate_rows(rng, count, start, categories):
        x = rng.normal(len(categories), 1, count)
        if split_mode in ("order_by", "window"):
            x[rng.random(count) < 0.2] = np.nan
        y = rng.choice(categories, count) if task == "classification" else rng.normal(len(categories), 1, count)
        t = start + np.arange(count) * (len(categories) - 1) ** 3
        return {
            "ue": np.arange(count) % 2,
            "t": t,
            "set": np.full(count, "test" if start else "train"),
            "x": x,
            "mode": rng.choice(categories, count),
            "y": y,
        }

    def train_models(later_rows):
        initial_rows, directory = (
            generate_rows(np.random.default_rng(seed), 80, 0, ["a", "b"]),
            Path(tempfile.mkdtemp(dir=".")),
        )
        data = {
            "task": task,
            "features": ["x", "mode"],
            "scaling": scaling,
            **partition_settings,
            **SPLIT_SETTINGS[split_mode],
        }
        if split_mode == "test_path":
            data["test_path"] = write_csv(directory / "test.csv", **later_rows)
        else:
            initial_rows = {name: np.r_[values, later_rows[name]] for name, values in initial_rows.items()}
        result = train_on_file(
            write_csv(directory / "rows.csv", **initial_rows),
            {"rounds": 2, "model.hidden": [4], "tests.every": 1},
            **data,
        )
        assert sum(subnode["test_rows"] for subnode in result.subnodes) > 0
        paths = sorted(result.directory.models.iterdir())
        return [
            (read_model_spec(path), {name: tensor.tobytes() for name, tensor in load_file(path).items()})
            for path in paths
        ]

    rng = np.random.default_rng(seed + 1)
    count = (
        20 if "order_by" in SPLIT_SETTINGS[split_mode] else 34
    )  # with order_by, the test split is the last 20% of all rows
    assert train_models(generate_rows(rng, 20, 80, ["a", "b"])) == train_models(
        generate_rows(rng, count, 90, ["a", "new", "other"])
    )


def test_split_correction_neither_drops_nor_duplicates_rows(rng):
    write_csv("d/a.csv", x=generate_ar1_series(rng, 200), y=(y := generate_ar1_series(rng, 200)))
    assert sorted(np.concatenate([rows.targets[:, 0] for rows in get_splits(load_shards("d")["a"])])) == sorted(y)
