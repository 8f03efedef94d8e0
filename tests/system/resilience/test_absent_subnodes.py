"""An absent subnode retains its model, is reported with that model's metric, and cannot rejoin once revoked."""

import asyncio
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

import cellfed
from cellfed_core.coordination.checkpoint import get_or_create_run_id
from cellfed_core.coordination.reports.writer import ReportWriter
from cellfed_core.coordination.revocations import Revocations
from cellfed_core.data.sources import open_source
from cellfed_core.models.tasks import tasks
from cellfed_core.protocol import pb
from cellfed_core.storage.run_directory import read_document
from tests.cluster import Cluster
from tests.system.cells.network import MultiCellCluster

SMALL_SETTINGS = {
    "federation.subnodes": 3,
    "model.hidden": [8],
    "data.generated.rows": 60,
    "training.iterations": 2,
    "rounds": 4,
}
TWO_CELLS = {"federation.central_nodes": 2}


def extend_run(path, round_count):
    return cellfed.simulate("clusters", set={"rounds": round_count}, out=path, resume=True)


def create_cluster(tmp_path, settings):
    return (MultiCellCluster if "federation.central_nodes" in settings else Cluster)(
        tmp_path, "clusters", SMALL_SETTINGS | settings
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"federation.method": "ditto"},
        {"federation.method": "individualized"},
        pytest.param({"federation.method": "ditto"} | TWO_CELLS, marks=pytest.mark.thorough),
        pytest.param({"federation.method": "individualized"} | TWO_CELLS, marks=pytest.mark.thorough),
    ],
)
def test_attached_subnode_keeps_its_model_and_entry_through_extensions(tmp_path, settings):
    async def attach_subnode(cluster):
        await cluster.wait_for_round(2)
        cluster.start_subnode("ue-004")

    first_cluster = create_cluster(tmp_path, settings | {"rounds": 6})
    start_subnode = first_cluster.start_subnode
    first_cluster.start_subnode = lambda subnode: start_subnode(subnode, keeps_state=True)
    result = first_cluster.run(attach_subnode)
    entry, path = result.summary["subnodes"]["ue-004"], result.directory.get_model_path("ue-004")
    content = path.read_bytes()
    assert entry["present"] and entry["metric"] > 0

    def crash_before_summary(_):
        raise RuntimeError("crash")

    with pytest.MonkeyPatch.context() as patch, pytest.raises(RuntimeError, match="crash"):
        patch.setattr(ReportWriter, "write_final_reports", crash_before_summary)
        extend_run(result.directory.path, 8)
    assert not result.directory.summary.exists()
    for round_count in (10, 11):
        extended = extend_run(result.directory.path, round_count).summary
        assert extended["subnodes"]["ue-004"] == entry | {"present": False, "global_metric": None}
        assert path.read_bytes() == content


@pytest.mark.parametrize(
    "settings",
    [
        {"federation.method": "fedavg"},
        {"data.scaling": "subnode"} | TWO_CELLS,
        {"federation.method": "fedper"},
        pytest.param({"federation.method": "ditto", "data.scaling": "subnode"} | TWO_CELLS, marks=pytest.mark.thorough),
        pytest.param(
            {"federation.method": "ditto", "federation.timing": "buffered", "federation.buffer": 3},
            marks=pytest.mark.thorough,
        ),
    ],
)
def test_departed_subnode_is_reported_with_the_metric_of_its_saved_model(settings):
    events = [{"round": 2, "subnode": "ue-002", "action": "leave"}]
    result = cellfed.simulate("clusters", set=SMALL_SETTINGS | settings | {"events": events})
    rows = open_source(result.scenario.data, result.scenario.seed).load("ue-002").test
    expected = tasks[result.scenario.data.task].measure(
        result.model("ue-002").compute_outputs(rows.features), rows, np.array([])
    )
    metric_name = result.summary["metric"]["name"]
    assert result.summary["subnodes"]["ue-002"]["metric"] == pytest.approx(expected[metric_name], rel=1e-4)
    assert result.summary["metric"]["left_out"] == ["ue-002"]


@pytest.mark.parametrize(
    "settings",
    [
        {"federation.method": "ditto"},
        {"federation.method": "fedper"},
        pytest.param({"federation.method": "local"}, marks=pytest.mark.thorough),
        pytest.param(
            {"federation.method": "ditto", "privacy.secure_aggregation": True, "federation.subnodes": 4},
            marks=pytest.mark.thorough,
        ),
    ],
)
def test_departed_subnode_gets_the_weights_of_its_last_counted_round(settings):
    events = [{"round": 3, "subnode": "ue-002", "action": "leave"}]
    settings = SMALL_SETTINGS | {"training.schedule": "constant"} | settings
    expected = load_file(cellfed.simulate("clusters", set=settings | {"rounds": 2}).directory.get_model_path("ue-002"))
    result = extend_run(cellfed.simulate("clusters", set=settings | {"events": events}).directory.path, 5)
    if settings["federation.method"] == "fedper":  # the shared layer is that of the final global model
        global_weights = load_file(result.directory.get_model_path())
        expected |= {
            name: global_weights[name] for name in sorted(global_weights) if global_weights[name].shape[0] == 8
        }
    actual = load_file(result.directory.path / result.summary["subnodes"]["ue-002"]["model"])
    np.testing.assert_equal(actual, expected)


@pytest.mark.parametrize("settings", [{}, TWO_CELLS])
def test_revocation_moves_with_the_run_directory(tmp_path, settings):
    async def revoke_subnode(cluster):
        await cluster.wait_for_round(2)
        if settings:
            await cluster.nodes[0].forward_order(pb.OperatorOrder(kind=pb.ORDER_KIND_REVOKE, subnodes=["ue-002"]))
        else:
            await cluster.central.revoke_subnode("ue-002")
        await asyncio.wait([cluster.tasks["ue-002"]])

    result = create_cluster(tmp_path, settings).run(revoke_subnode)
    extended = extend_run(shutil.copytree(result.directory.path, tmp_path / "copy"), 6)
    assert [entry["present"] for entry in extended.subnodes] == [True, False, True]
    assert [entry["last_counted_round"] == 6 for entry in extended.subnodes] == [True, False, True]


@pytest.mark.parametrize("settings", [{}, TWO_CELLS])
def test_revocation_after_the_last_checkpoint_persists(settings):
    directory = cellfed.simulate("clusters", set=SMALL_SETTINGS | settings).directory
    Revocations.load_from_state_directory().add_revocation("ue-002", get_or_create_run_id(directory))
    before = read_document(directory.summary)["subnodes"]["ue-002"]
    after = extend_run(directory.path, 6).summary["subnodes"]["ue-002"]
    assert after == before | {"present": False, "global_metric": None}
