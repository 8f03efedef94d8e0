"""Explicit splits (`test_path`, `split_by`, `order_by`) for shared files, private files and arrays."""

from pathlib import Path

import numpy as np
import pytest

from cellfed_core.config.schema.data import Data
from cellfed_core.data.sources import build_array_source, load_private_shard
from cellfed_core.errors import CellfedError
from tests.cellfed_core.data.tables import generate_timestamps, get_splits, load_shards, open_file_source, write_csv

ROW_INDICES = np.arange(100)


def get_split_row_ids(shard):
    return [sorted(rows.features[:, 0].astype(int).tolist()) for rows in get_splits(shard)]


def test_a_test_file_is_matched_by_subnode_and_column_name():
    write_csv("train.csv", ue=np.repeat(["a", "b"], 50), x=ROW_INDICES, z=-ROW_INDICES, y=ROW_INDICES)
    write_csv("test.csv", y=[0, 0, 0], note="dry", Z=[-1, -2, -3], X=[101, 102, 103], ue=["a", "a", "c"])
    data_source = open_file_source("train.csv", test_path="test.csv", subnode_by="ue")
    shard_a, shard_b = map(data_source.load, data_source.list_shard_ids())
    assert shard_a.test.features.tolist() == [[101, -1], [102, -2]]
    assert [len(rows) for rows in get_splits(shard_b)] == [42, 8, 0]
    assert {name: len(partition.rows) for name, partition in data_source.test_only_partitions.items()} == {"c": 1}


def test_test_directory_inside_the_data_directory_is_not_a_subnode():
    for name in "ab":
        write_csv(f"sites/{name}/log.csv", x=ROW_INDICES, y=ROW_INDICES)
        write_csv(f"sites/test/{name}.csv", x=[200], y=[0])
    shards_by_id = load_shards("sites", test_path=str(Path("sites/test").resolve()))
    assert {name: get_split_row_ids(shard)[2] for name, shard in shards_by_id.items()} == {"a": [200], "b": [200]}


def test_partitioned_test_rows_match_each_subnodes_classes():
    write_csv("train.csv", x=ROW_INDICES, y=ROW_INDICES % 4)
    write_csv("test.csv", x=ROW_INDICES[:40] + 100, y=ROW_INDICES[:40] % 4)
    partition_settings = {"kind": "shards", "subnodes": 2, "classes_each": 2}
    for shard in load_shards(
        "train.csv", test_path="test.csv", task="classification", partition=partition_settings
    ).values():
        assert (len(shard.test), set(shard.test.targets)) == (20, set(shard.training.targets))


def test_test_file_that_duplicates_training_rows_is_rejected(rng):
    write_csv("train.csv", ue="a", x=(x := rng.normal(size=100)), y=ROW_INDICES)
    write_csv("test.csv", ue="a", x=x[:30], y=ROW_INDICES[:30])
    with pytest.raises(CellfedError, match="30 of the 30 test rows are training rows too"):
        open_file_source("train.csv", test_path="test.csv", subnode_by="ue")


@pytest.mark.parametrize(("split_label", "expected_sizes"), [("Val", [70, 10, 20]), ("train", [68, 12, 20])])
def test_split_column_assigns_rows_and_is_not_a_feature(split_label, expected_sizes):
    write_csv("a/a.csv", x=ROW_INDICES, set=np.repeat(["TEST", "train", split_label], [20, 70, 10]), y=ROW_INDICES)
    shard = load_shards("a", split_by="set")["a"]
    assert ([len(rows) for rows in get_splits(shard)], get_split_row_ids(shard)[2], shard.feature_names) == (
        expected_sizes,
        list(range(20)),
        ("x",),
    )


def test_unknown_split_column_value_is_reported():
    write_csv("a/a.csv", x=[1, 2], set=["train", "tets"], y=0)
    with pytest.raises(CellfedError, match="line 3, column 'set': 'tets' is not train, validation or test"):
        open_file_source("a", split_by="set")


def load_from_all_sources(columns, **settings):
    """Yield shards of the same shuffled `columns`, loaded from a directory, a private file and arrays."""
    order = np.random.default_rng(0).permutation(100)
    columns = {name: np.asarray(values)[order] for name, values in columns.items()}
    path, data = Path(write_csv("sites/a.csv", x=order, y=order, **columns)), Data(targets=["y"], **settings)
    yield load_shards("sites", **settings)["a"]
    yield load_private_shard(data, 0, path, None)[1]
    yield build_array_source({"a": (order[:, None], order, columns)}, data, 0).load("a")


def test_order_by_assigns_the_latest_rows_to_the_test_split():
    for shard in load_from_all_sources({"when": generate_timestamps(100)}, order_by="when"):
        assert get_split_row_ids(shard) == [list(range(65)), list(range(65, 80)), list(range(80, 100))]


def test_rows_with_equal_timestamps_stay_in_one_split():
    for shard in load_from_all_sources({"day": ROW_INDICES // 30}, order_by="day"):
        assert [len(rows) for rows in get_splits(shard)] == [60, 30, 10]


def test_split_by_and_keep_together_apply_to_every_source_type():
    for shard in load_from_all_sources({"set": np.where(ROW_INDICES < 10, "test", "train")}, split_by="set"):
        assert get_split_row_ids(shard)[2] == list(range(10))
    for shard in load_from_all_sources({"link": ROW_INDICES // 5}, keep_together=["link"]):
        assert sum(len({row_id // 5 for row_id in split_row_ids}) for split_row_ids in get_split_row_ids(shard)) == 20


def test_group_never_extends_into_a_later_split_under_order_by():
    for shard in load_from_all_sources(
        {"t": ROW_INDICES, "link": ROW_INDICES // 30}, order_by="t", keep_together=["link"]
    ):
        assert get_split_row_ids(shard) == [list(range(65)), [], list(range(90, 100))]


def test_explicit_test_rows_are_retained_with_keep_together_and_order_by():
    columns = {"t": ROW_INDICES, "link": ROW_INDICES // 30, "set": np.where(ROW_INDICES < 80, "train", "test")}
    for shard in load_from_all_sources(columns, order_by="t", keep_together=["link"], split_by="set"):
        assert get_split_row_ids(shard)[2] == list(range(80, 100))


def test_private_subnode_loads_only_its_rows_from_a_shared_test_file():
    path = Path(write_csv("mine.csv", ue="a", x=ROW_INDICES, y=ROW_INDICES))
    write_csv("test.csv", ue=["a", "b"], x=[101, 102], y=0)
    settings = Data(targets=["y"], subnode_by="ue", test_path="test.csv")
    assert get_split_row_ids(load_private_shard(settings, 0, path, None)[1])[2] == [101]
    assert get_split_row_ids(load_private_shard(settings, 0, path, None, Path("test.csv"))[1])[2] == [101, 102]


def test_array_source_accepts_test_arrays_and_reports_a_missing_column():
    pair = (ROW_INDICES[:, None], ROW_INDICES)
    assert get_split_row_ids(build_array_source({"a": pair}, Data(), 0, {"a": ([[500]], [0])}).load("a"))[2] == [500]
    with pytest.raises(CellfedError, match=r"give it as \(features, targets, \{'link': values\}\)"):
        build_array_source({"a": pair}, Data(keep_together=["link"]), 0)


def test_coordinate_columns_beside_arrays_allow_test_data_and_dropped_rows():
    columns = {"x": ROW_INDICES, "y": ROW_INDICES, "sample_weight": ROW_INDICES > 0}
    test_data = {"a": (ROW_INDICES[:10, None] + 100, ROW_INDICES[:10])}
    shard = build_array_source(
        {"a": (ROW_INDICES[:, None], ROW_INDICES, columns)}, Data(task="regression"), 0, test_data
    ).load("a")
    training, validation, test = get_split_row_ids(shard)
    assert sorted(training + validation) == list(range(1, 100))
    assert test == list(range(100, 110))
