"""With one cell round per global round, the models do not depend on the assignment of subnodes to cells."""

import pytest

from tests.cluster import Cluster, read_model_bytes
from tests.system.cells.network import MultiCellCluster, compute_max_model_difference, list_handovers

SMALL_SETTINGS = {
    "rounds": 5,
    "federation.subnodes": 6,
    "model.hidden": [6],
    "training.iterations": 3,
    "tests.every": 2,
}
SMALL_SETTINGS |= {"tests.min_rounds": 0, "radio.samples_per_s": 30}
SMALL_SETTINGS |= {"radio.min_bps_per_hz": 1e-6}  # no outage, so that all subnodes train
slow = pytest.mark.slow


def run_single_and_multi_cell(path, settings, scenario="handover"):
    single_cell = Cluster(path / "one", scenario, settings | {"federation.central_nodes": 1}).run()
    return single_cell, MultiCellCluster(path / "several", scenario, settings | {"federation.central_nodes": 3}).run()


@pytest.mark.parametrize(
    "method, settings",
    [
        ("adaptive", {}),
        pytest.param("scaffold", {}, marks=slow),
        pytest.param("adaptive", {"uplink.compression": "topk", "downlink.compression": "int8"}, marks=slow),
        pytest.param("adaptive", {"tests.rule": "threshold", "tests.on_management_request": True}, marks=slow),
        pytest.param("adaptive", {"model.individualized_layers": ["last"], "federation.groups": "cell"}, marks=slow),
        pytest.param("fedavg", {"backhaul.sums": False}, marks=slow),
        pytest.param("fedavg", {"federation.aggregator": "median"}, marks=slow),
        *(pytest.param(name, {}, marks=slow) for name in ("individualized", "fedamp", "ifca", "fednova", "local")),
    ],
)
def test_relayed_uploads_match_single_cell_models_exactly(method, settings, tmp_path):
    single_cell, multi_cell = run_single_and_multi_cell(
        tmp_path, SMALL_SETTINGS | {"federation.method": method} | settings
    )

    assert [entry for entry in list_handovers(multi_cell) if entry["outcome"] == "completed"]
    assert list(multi_cell.trace("LocalModelRelay")) and not list(multi_cell.trace("CellSum"))
    assert read_model_bytes(multi_cell.directory.path) == read_model_bytes(single_cell.directory.path)
    for column in ("mean", "worst", "selected", "individualized", "validation", "global_mean"):
        assert [row[column] for row in multi_cell.rounds] == [row[column] for row in single_cell.rounds]


@pytest.mark.parametrize(
    "method, settings",
    [
        ("fedavgm", {}),
        pytest.param("ditto", {"training.momentum": 0.5}, marks=slow),
        pytest.param("fedavg", {"downlink.form": "difference", "uplink.form": "difference"}, marks=slow),
        pytest.param("fedavg", {"data.scaling": "subnode", "federation.resources_by": "management"}, marks=slow),
        *(pytest.param(name, {}, marks=slow) for name in ("fedadam", "fedprox", "fedper", "fedrep", "finetune")),
    ],
)
def test_cell_sums_match_single_cell_models_within_rounding(method, settings, tmp_path):
    single_cell, multi_cell = run_single_and_multi_cell(
        tmp_path, SMALL_SETTINGS | {"federation.method": method} | settings
    )

    assert [entry for entry in list_handovers(multi_cell) if entry["outcome"] == "completed"]
    assert list(multi_cell.trace("CellSum")) and not list(multi_cell.trace("LocalModelRelay"))
    assert compute_max_model_difference(single_cell.directory.path, multi_cell.directory.path) < 1e-5


def test_scripted_events_match_single_cell_models_without_a_radio(tmp_path):
    events = [
        {"round": 2, "subnode": "ue-002", "action": "leave"},
        {"round": 3, "subnode": "ue-007", "action": "attach"},
        {"round": 3, "subnode": "ue-003", "action": "leave"},
        {"round": 4, "subnode": "ue-002", "action": "attach"},
    ]
    settings = {key: value for key, value in SMALL_SETTINGS.items() if not key.startswith("radio")}
    single_cell, multi_cell = run_single_and_multi_cell(
        tmp_path, settings | {"events": events, "attach.threshold": 0}, "clusters"
    )

    assert read_model_bytes(multi_cell.directory.path) == read_model_bytes(single_cell.directory.path)
    assert {entry["cell"] for entry in multi_cell.summary["subnodes"].values()} == {0, 1, 2}
