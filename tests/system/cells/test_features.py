"""Without a radio, each feature gives the same models with several cells as with one central node."""

from collections import Counter

import numpy as np
import pytest

import cellfed
from tests.ai_mgmt_node.alignment.test_supervised import SIZES, generate_beam_data
from tests.cluster import read_model_bytes
from tests.system.cells.network import MultiCellCluster, compute_max_model_difference, list_handovers

MODEL = {"model.hidden": [6], "training.iterations": 3, "training.schedule": "constant"}
SETTINGS = MODEL | {"rounds": 5, "federation.subnodes": 6}
TESTED = SETTINGS | {"tests.every": 2, "tests.min_rounds": 0, "training.learning_rate": 0.2, "training.iterations": 10}
BUFFERED = SETTINGS | {"rounds": 8, "federation.timing": "buffered", "federation.buffer": 2}
MOBILITY = {"radio.environment": "umi", "radio.radius_m": 60, "radio.mobility_m_per_s": 60, "radio.samples_per_s": 30}
MOBILITY |= {"radio.min_bps_per_hz": 1e-6}  # no outage, so that all subnodes train
THREE_CELLS = {"federation.central_nodes": 3}
thorough = pytest.mark.thorough


def simulate_and_compare(path, settings, scenario="clusters", **options):
    expected = cellfed.simulate(scenario, set=settings, out=path / "one", **options)
    actual = cellfed.simulate(scenario, set=settings | THREE_CELLS, out=path / "several", **options)
    assert len({entry["cell"] for entry in actual.summary["subnodes"].values()}) > 1
    assert compute_max_model_difference(expected.path, actual.path) < 1e-5
    return actual


def assert_resume_is_exact(path, settings, expected, scenario="clusters", **options):
    cellfed.simulate(scenario, set=settings | {"rounds": 4}, out=path / "resumed", **options)
    actual = cellfed.simulate(
        scenario, set={"rounds": settings["rounds"]}, out=path / "resumed", resume=True, **options
    )
    assert read_model_bytes(actual.path) == read_model_bytes(expected.path)


@pytest.mark.parametrize(
    "method, alignment", [("fedavg", "stretch"), pytest.param("adaptive", "compress", marks=thorough)]
)
def test_aligned_variants_and_a_larger_newcomer(method, alignment, tmp_path):
    data = {name: generate_beam_data(*size) for name, size in SIZES.items()}
    settings = MODEL | {"rounds": 6, "federation.method": method}
    settings |= {"model.alignment": alignment, "events": [{"round": 2, "subnode": "largest", "action": "attach"}]}
    result = simulate_and_compare(tmp_path, settings, {}, data=data)

    assert result.model("largest").predict(data["largest"][0]).shape == (240,)
    assert_resume_is_exact(tmp_path, settings | THREE_CELLS, result, {}, data=data)


@thorough
def test_aligned_variants_survive_handovers(tmp_path):
    data = {name: generate_beam_data(*size) for name, size in SIZES.items()}
    settings = MODEL | MOBILITY | {"rounds": 6, "model.alignment": "stretch", "radio.cells": 3}
    settings |= {"radio.mobility": "straight", "data.scaling": "subnode"}
    assert list_handovers(simulate_and_compare(tmp_path, settings, {}, data=data))


@thorough
@pytest.mark.parametrize("method", ["fedavg", "adaptive"])
def test_start_from_with_cell_rounds_retains_the_models(method, tmp_path):
    settings = SETTINGS | THREE_CELLS | {"federation.method": method, "federation.cell_rounds": 2, "tests.every": 0}
    previous = cellfed.simulate("clusters", set=settings, out=tmp_path / "previous")
    settings |= {"rounds": 2, "model.start_from": str(previous.path), "training.learning_rate": 1e-9}
    result = cellfed.simulate("clusters", set=settings, out=tmp_path / "run")
    assert compute_max_model_difference(previous.path, result.path) < 1e-5


@thorough
def test_concurrent_newcomers_in_different_cells_get_distinct_class_indices(tmp_path):
    features, labels = generate_beam_data(4, 3)
    names = {"a": "xyx", "b": "yxy", "c": "xyx", "d": "xyp", "e": "xyq"}
    data = {name: (features, np.array(list(classes))[labels]) for name, classes in names.items()}
    events = [{"round": 2, "subnode": subnode, "action": "attach"} for subnode in "de"]
    settings = {"rounds": 4, "model.hidden": [6], "events": events} | THREE_CELLS
    result = cellfed.simulate({}, data=data, set=settings, out=tmp_path / "run")

    shorter, longer = sorted((list(result.model(subnode).classes) for subnode in "de"), key=len)
    assert shorter == longer[:3] and sorted(longer) == ["p", "q", "x", "y"]


@thorough
@pytest.mark.parametrize(
    "settings",
    [
        {"federation.method": "adaptive", "personalization.first_type": "individualized"},
        {"federation.method": "fedper"},
        {"federation.method": "local"},
        {"federation.method": "ditto", "privacy.secure_aggregation": True},
    ],
)
def test_start_from(settings, tmp_path):
    previous = cellfed.simulate("clusters", set=SETTINGS | settings | THREE_CELLS, out=tmp_path / "previous")
    simulate_and_compare(tmp_path, SETTINGS | settings | {"rounds": 2, "model.start_from": str(previous.path)})


@pytest.mark.parametrize(
    "settings",
    [
        {"tests.max_switches": 1, "tests.configured": True},
        pytest.param({"tests.max_switches": 1}, marks=thorough),
        pytest.param({"tests.result": "silent"}, marks=thorough),
        pytest.param({"federation.quorum": 6}, marks=thorough),
    ],
)
def test_type_decisions(settings, tmp_path):
    result = simulate_and_compare(tmp_path, TESTED | settings)

    if "tests.max_switches" in settings:
        decisions = [(record["round"], record["fields"]) for record in result.trace("TypeDecision")]
        switches = Counter(
            (round, fields["trigger"]) for round, fields in decisions if fields["type"] != fields["previous"]
        )
        assert set(switches.values()) == {1} and any(fields["capped"] for _, fields in decisions)


@thorough
@pytest.mark.parametrize(
    "settings",
    [{"federation.method": "fedavg"}, {"federation.method": "adaptive", "tests.every": 1, "tests.min_rounds": 0}],
)
def test_buffered_rounds(settings, tmp_path):
    settings = BUFFERED | settings
    assert_resume_is_exact(tmp_path, settings | THREE_CELLS, simulate_and_compare(tmp_path, settings))


@thorough
@pytest.mark.parametrize(
    "settings",
    [{"radio.cells": 3, "radio.mobility": "straight"}, THREE_CELLS, THREE_CELLS | {"federation.cell_rounds": 2}],
)
def test_buffered_rounds_with_handovers_resume_exactly(settings, tmp_path):
    settings = BUFFERED | MOBILITY | {"federation.method": "fedavg", "rounds": 16} | settings
    result = cellfed.simulate("clusters", set=settings, out=tmp_path / "run")

    assert {entry["outcome"] for entry in list_handovers(result)} == {"completed"}
    assert result.summary["rounds"] == 16
    assert_resume_is_exact(tmp_path, settings, result)


@thorough
@pytest.mark.parametrize("cell_rounds", [1, 2])
def test_buffered_rounds_survive_a_cell_lost_with_uploads_in_flight(cell_rounds, tmp_path):
    async def crash_cell(cluster):
        await cluster.wait_for_round(3)
        assert cluster.nodes[1].connection.steps.cell.round.uploads.pending
        cluster.crash_cell(1)

    settings = BUFFERED | THREE_CELLS | {"federation.method": "fedavg", "federation.cell_rounds": cell_rounds}
    result = MultiCellCluster(tmp_path, "clusters", settings | {"rounds": 12}).run(crash_cell)

    assert result.summary["rounds"] == 12
    assert all(entry["present"] and entry["cell"] != 1 for entry in result.summary["subnodes"].values())
