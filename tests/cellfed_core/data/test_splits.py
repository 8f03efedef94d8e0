import numpy as np
import pytest

from cellfed_core.config.schema.data import Data, Partition
from cellfed_core.data.sources import build_array_source, load_private_shard, open_source
from cellfed_core.data.splitting.partitioning import partition_rows
from cellfed_core.errors import CellfedError

LABELS = np.repeat(list("abcdefghij"), 200)


def get_split_row_ids(shard):
    return [set(rows.features[:, 0].tolist()) for rows in (shard.training, shard.validation, shard.test)]


def split_row_ids(row_count, seed=0, **settings):
    row_ids = np.arange(row_count)[:, None]
    return get_split_row_ids(build_array_source({"a": (row_ids, row_ids)}, Data(**settings), seed).load("a"))


@pytest.mark.parametrize(
    ("row_count", "expected_sizes"), [(1, [1, 0, 0]), (2, [1, 0, 1]), (3, [1, 1, 1]), (100, [65, 15, 20])]
)
def test_every_row_is_in_one_split_and_training_has_priority(row_count, expected_sizes):
    split = split_row_ids(row_count)
    assert [len(split_ids) for split_ids in split] == expected_sizes
    assert set.union(*split) == set(range(row_count))


def test_only_the_seed_changes_the_test_rows():
    training, _, test = split_row_ids(100)
    assert split_row_ids(100, validation_share=0.4)[2] == test != split_row_ids(100, seed=1)[2]
    reduced_training, _, same_test = split_row_ids(100, training_fraction=0.2)
    assert (len(reduced_training), reduced_training < training, same_test) == (13, True, test)


def test_keep_together_groups_are_in_one_split_across_subnodes(tmp_path):
    rng = np.random.default_rng(0)
    lines = [
        f"{ue},{position_id},0"
        for ue in range(12)
        for position_id in rng.choice(60, 8, replace=False)
        for _ in range(3)
    ]
    (tmp_path / "a.csv").write_text("\n".join(["ue,spot,y", *lines]))
    columns = {"features": ["spot"], "targets": ["y"], "subnode_by": "ue", "keep_together": ["spot"]}
    source = open_source(Data(path=str(tmp_path / "a.csv"), **columns), seed=0)
    splits = [get_split_row_ids(source.load(name)) for name in source.list_shard_ids()]
    training, validation, test = (set.union(*split_ids) for split_ids in zip(*splits, strict=True))
    assert not (training & validation or training & test or validation & test)
    assert all(len(subnode_training) >= 3 and subnode_test for subnode_training, _, subnode_test in splits)


def test_private_files_agree_on_groups_regardless_of_number_format(tmp_path):
    settings, splits = Data(features=["spot"], targets=["y"], keep_together=["spot"]), []
    for name, row in {"a.csv": "{}.5;0", "b.csv": "{},50;0"}.items():
        (tmp_path / name).write_text("\n".join(["spot;y", *map(row.format, range(100))]))
        splits.append(get_split_row_ids(load_private_shard(settings, 0, tmp_path / name, None)[1]))
    assert splits[0] == splits[1]


@pytest.mark.parametrize("kind", ["iid", "dirichlet", "shards"])
def test_partition_assigns_every_row_once_and_is_deterministic(kind):
    first, repeated, reseeded = (
        np.concatenate([*partition_rows(LABELS, Partition(kind=kind), seed).values()]) for seed in (0, 0, 1)
    )
    assert sorted(first) == list(range(len(LABELS)))
    assert first.tolist() == repeated.tolist() != reseeded.tolist()


def test_class_shards_give_each_subnode_equal_row_counts_per_class():
    for rows in partition_rows(LABELS, Partition(kind="shards", subnodes=10, classes_each=2), 0).values():
        assert np.unique(LABELS[rows], return_counts=True)[1].tolist() == [100, 100]


@pytest.mark.parametrize(("alpha", "low", "high"), [(0.1, 0.55, 1), (100, 0.1, 0.15)])
def test_a_smaller_alpha_lets_one_class_dominate(alpha, low, high):
    row_indices_per_subnode = partition_rows(LABELS, Partition(alpha=alpha, subnodes=10, min_rows=20), 0).values()
    assert min(map(len, row_indices_per_subnode)) >= 20
    assert (
        low
        < np.mean(
            [np.unique(LABELS[rows], return_counts=True)[1].max() / len(rows) for rows in row_indices_per_subnode]
        )
        < high
    )


@pytest.mark.parametrize(
    ("targets", "partition", "expected_message"),
    [
        (np.zeros((50, 1)), {}, "needs class labels"),
        (LABELS, {"min_rows": 101}, "2000 rows cannot give 20 subnodes 101 each"),
        (LABELS, {"kind": "shards", "subnodes": 4}, "10 classes cannot be assigned"),
        (LABELS[:5], {"kind": "iid"}, "5 rows are too few"),
    ],
)
def test_infeasible_partition_is_rejected(targets, partition, expected_message):
    with pytest.raises(CellfedError, match=expected_message):
        partition_rows(targets, Partition(**partition), 0)
