"""The identity and the rows with which a subnode may rejoin under a member's id."""

import asyncio

import numpy as np
import pytest

import cellfed
from cellfed_core.config.schema.data import Data
from cellfed_core.data.sources import build_array_source
from cellfed_core.errors import CellfedError
from cellfed_core.models.tasks import tasks
from subnode.data.profile import build_data_profile
from subnode.learners.supervised import SupervisedLearner
from tests.cluster import Cluster

SCENARIO = {
    "data": {"path": "rows.csv", "task": "regression", "features": ["x"], "targets": ["y"], "subnode_by": "site"},
    "model": {"hidden": [4]},
    "rounds": 2,
}


def test_absent_member_id_is_reserved_for_its_original_identity(tmp_path):
    async def replace_subnode(cluster):
        await cluster.wait_for_round(2)
        cluster.tasks["ue-001"].cancel()
        with pytest.raises(CellfedError, match="'ue-001' belongs to a subnode with another"):
            await cluster.start_subnode("ue-001", state_directory=tmp_path / "stranger")
        cluster.start_subnode("", state_directory=tmp_path / "stranger")
        await asyncio.sleep(3)
        assert not cluster.central.get_status()["subnodes"]["ue-001"]["present"]
        cluster.start_subnode("")

    settings = {"rounds": 40, "federation.subnodes": 2, "federation.quorum": 2, "model.megabytes": 0.001}
    cluster = Cluster(tmp_path, "echo", settings | {"radio.samples_per_s": 100})
    members = cluster.run(replace_subnode).summary["subnodes"]
    assert {name for name, member in members.items() if member["present"]} == {"ue-001", "ue-002", "ue-003"}


@pytest.fixture
def train_on_rows(tmp_path, monkeypatch):
    """Return a function that trains on rows whose feature is their id, and returns the first site's ids per split."""

    def train_on_rows(row_ids, rounds, sites="bc"):
        rows = [f"{site},{row_id},{row_id % 7}" for row_id in row_ids for site in sites]
        (tmp_path / "rows.csv").write_text("\n".join(["site,x,y", *rows]))
        shards.clear()
        result = cellfed.simulate(SCENARIO, set={"rounds": rounds}, out="run", resume=rounds > 2)
        parts = (shards[0].training, shards[0].validation, shards[0].test)
        return result, [rows.features[:, 0].astype(int).tolist() for rows in parts]

    shards, original_init = [], SupervisedLearner.__init__
    monkeypatch.setattr(
        SupervisedLearner,
        "__init__",
        lambda self, stream, *rest: shards.append(stream.shard) or original_init(self, stream, *rest),
    )
    monkeypatch.chdir(tmp_path)
    return train_on_rows


def test_appended_rows_are_used_and_no_row_changes_its_split(train_on_rows):
    _, first = train_on_rows(range(50), 2)
    _, second = train_on_rows(range(51), 3)
    result, third = train_on_rows(np.random.default_rng(0).permutation(100), 4)
    for first_ids, second_ids, third_ids in zip(first, second, third, strict=True):
        assert set(first_ids) <= set(second_ids) < set(third_ids)
    assert sorted(row_id for part in third for row_id in part) == list(range(100))
    assert next(result.trace("LocalModelUpload", node="b", round=4))["fields"]["sample_count"] == len(third[0])
    assert [*result.trace("RowsChanged", node="b")][-1]["fields"]["test_rows"] == len(third[2])
    assert result.summary["metric"]["left_out"] == []
    assert train_on_rows(range(100), 5)[1] == third


def test_replaced_rows_are_rejected_and_the_finished_run_is_retained(train_on_rows):
    directory = train_on_rows(range(50), 2)[0].directory
    before = {path: path.read_bytes() for path in directory.path.glob("*.*")}
    with pytest.raises(CellfedError, match="may grow, but not be replaced"):
        train_on_rows(range(100, 150), 4)
    assert {path: path.read_bytes() for path in directory.path.glob("*.*")} == before
    assert [row["round"] for row in train_on_rows(range(50), 3)[0].rounds] == [1, 2, 3]


def test_new_subnode_in_the_data_does_not_replace_a_member(train_on_rows):
    train_on_rows(range(50), 2)
    members = train_on_rows(range(50), 3, sites="abc")[0].summary["subnodes"]
    assert {name: member["present"] for name, member in members.items()} == {"b": True, "c": True}
    with pytest.raises(CellfedError, match="no longer has the subnode 'c'"):
        train_on_rows(range(50), 4, sites="ab")


def test_profile_of_a_single_row_does_not_reveal_its_value():
    def serialize_profile(value):
        shard = build_array_source({"a": (np.array([[value]]), np.array([[1.0]]))}, data, 0).load("a")
        return build_data_profile(shard, tasks["regression"]).SerializeToString()

    data = Data(task="regression")
    assert serialize_profile(-71.0) == serialize_profile(-72.0)
