import numpy as np
import pytest

from cellfed_core.config.schema.data import Data
from cellfed_core.data.columns.features import align_shard_columns
from cellfed_core.data.readers.prediction_rows import read_features
from cellfed_core.data.sources import build_array_source, load_private_shard, open_source
from cellfed_core.errors import CellfedError

NO_SPLIT_SETTINGS = {"targets": ["y"], "test_share": 0, "validation_share": 0}


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).write_text(text)
    return directory


def test_one_file_gives_a_subnode_for_each_value_in_natural_order(tmp_path):
    write_files(tmp_path, {"a.csv": "ue,x,y\nue10,1,2\nue2,3,4\n"})
    source = open_source(Data(path=str(tmp_path / "a.csv"), subnode_by="UE", **NO_SPLIT_SETTINGS), seed=0)
    assert source.list_shard_ids() == ["ue2", "ue10"]
    assert source.load("ue10").training.features.tolist() == [[1]]
    with pytest.raises(CellfedError, match="no subnode 'ue1'; did you mean 'ue10'"):
        source.load("ue1")


def test_directory_yields_one_subnode_per_file_with_a_common_column_order(tmp_path):
    files = {"a.csv": "p,q,y\n1,2,0\n", "b.tsv": "Y\tQ\tP\n0\t4\t3\n", "~$a.csv": "lock", "notes.txt": "ours"}
    source = open_source(Data(path=str(write_files(tmp_path, files)), **NO_SPLIT_SETTINGS), seed=0)
    assert source.list_shard_ids() == ["a", "b"]
    assert (source.load("b").feature_names, source.load("b").training.features.tolist()) == (("p", "q"), [[3, 4]])


@pytest.mark.parametrize(
    ("files", "expected_message"),
    [
        ({"notes.txt": ""}, "has no file that ends in"),
        ({"a.csv": "", "a.tsv": ""}, "would both be subnode 'a'"),
        ({"a.csv": "ue,x,y\n1,0,0\n2,0,0\n"}, "must hold one value"),
    ],
)
def test_directory_without_one_subnode_per_file_is_rejected(tmp_path, files, expected_message):
    with pytest.raises(CellfedError, match=expected_message):
        open_source(Data(path=str(write_files(tmp_path, files)), subnode_by="ue", **NO_SPLIT_SETTINGS), seed=0)


def test_different_seed_repartitions_a_cached_file(tmp_path):
    write_files(tmp_path, {"a.csv": "x,y\n" + "".join(f"{row},0\n" for row in range(40))})
    settings = Data(path=str(tmp_path / "a.csv"), partition={"kind": "iid", "subnodes": 2}, **NO_SPLIT_SETTINGS)
    first_seed_rows, second_seed_rows = (
        set(open_source(settings, seed).load("ue-001").training.features.flat) for seed in (0, 1)
    )
    assert first_seed_rows != second_seed_rows


def test_source_is_cached_until_the_file_changes(tmp_path):
    settings = Data(path=str(write_files(tmp_path, {"a.csv": "x,y\n1,0\n"})), **NO_SPLIT_SETTINGS)
    assert open_source(settings, 0) is open_source(settings, 0)
    write_files(tmp_path, {"a.csv": "x,y\n25,0\n"})
    assert open_source(settings, 0).load("a").training.features.item() == 25


@pytest.mark.parametrize(
    ("text", "provided_id", "expected"),
    [("ue,x,y\n7,1,2\n", "mine", "mine"), ("ue,x,y\n7,1,2\n", None, "7"), ("x,y\n1,2\n", None, "phone")],
)
def test_a_private_file_is_named_by_option_then_column_then_file(tmp_path, text, provided_id, expected):
    write_files(tmp_path, {"phone.csv": text})
    name, shard = load_private_shard(Data(subnode_by="ue", **NO_SPLIT_SETTINGS), 0, tmp_path / "phone.csv", provided_id)
    assert (name, shard.feature_names, len(shard.training)) == (expected, ("x",), 1)


def test_joining_shard_is_reordered_only_if_it_has_all_federation_columns(tmp_path):
    write_files(tmp_path, {"a.csv": "Q,P,y\n2,1,0\n"})
    _, shard = load_private_shard(Data(**NO_SPLIT_SETTINGS), 0, tmp_path / "a.csv", None)
    assert align_shard_columns(shard, ["p", "q"], Data()).training.features.tolist() == [[1, 2]]
    assert align_shard_columns(shard, ["p", "r"], Data()) is shard


def test_prediction_file_needs_no_targets(tmp_path):
    write_files(tmp_path, {"a.csv": "note;Q;P\nx;100;1,5\n"})
    settings = Data(missing={"marker": 100, "fill": -105}, **NO_SPLIT_SETTINGS)
    assert read_features(settings, tmp_path / "a.csv", ["p", "q"]).features.tolist() == [[1.5, -105]]


def test_arrays_keep_their_shape_and_labels_become_text():
    images = np.arange(8).reshape(2, 1, 2, 2)
    shard = build_array_source({7: (images, [3, 3])}, Data(task="classification", **NO_SPLIT_SETTINGS), 0).load("7")
    assert (shard.training.features.shape, shard.training.targets.tolist()) == (images.shape, ["3", "3"])


@pytest.mark.parametrize(
    ("pair", "expected_message"),
    [
        (([[1], [2]], [1]), "2 rows of features but 1 of targets"),
        (([[1], [np.nan]], [1, 2]), "index 1.*missing"),
        (([["weak"]], [1]), "must be numbers"),
        (([1],), "must be a pair"),
    ],
)
def test_invalid_arrays_are_rejected_with_the_subnode_id(pair, expected_message):
    with pytest.raises(CellfedError, match=f"subnode 'a'.*{expected_message}"):
        build_array_source({"a": pair}, Data(), 0)


PER_COLUMN_MISSING = {"marker": 100, "fill": {"AP*": -105, "ap2": -90, "Speed": 1.5}}


def test_per_column_fill_applies_to_private_files_and_predictions(tmp_path):
    path = write_files(tmp_path, {"a.csv": "ap1,ap2,speed,metres,y\n100,,,100,0\n"}) / "a.csv"
    settings, expected_features = Data(missing=PER_COLUMN_MISSING, **NO_SPLIT_SETTINGS), [[-105, -90, 1.5, 100]]
    _, shard = load_private_shard(settings, 0, path, None)
    assert (
        shard.training.features.tolist()
        == read_features(settings, path, shard.feature_names).features.tolist()
        == expected_features
    )


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("ap1,ap2,speed,metres,y\n1,1,1,,0\n", "column 'metres': the value is missing; add the column to"),
        ("ap1,ap2,sped,y\n1,1,100,0\n", "no column 'Speed'; did you mean 'sped'"),
    ],
)
def test_per_column_fill_must_match_the_columns(tmp_path, text, expected_message):
    with pytest.raises(CellfedError, match=expected_message):
        load_private_shard(
            Data(missing=PER_COLUMN_MISSING, **NO_SPLIT_SETTINGS),
            0,
            write_files(tmp_path, {"a.csv": text}) / "a.csv",
            None,
        )


def test_arrays_reject_per_column_fill():
    with pytest.raises(CellfedError, match="must be one number"):
        build_array_source({"a": ([[1, 100]], [0])}, Data(missing=PER_COLUMN_MISSING), seed=0)


def test_a_private_file_cannot_join_generated_data(tmp_path):
    with pytest.raises(CellfedError, match=r"this run's data is generated \(positioning\)"):
        load_private_shard(
            Data(source="positioning"), 0, write_files(tmp_path, {"a.csv": "x,y\n1,2\n"}) / "a.csv", None
        )
