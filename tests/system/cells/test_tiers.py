"""Aggregation within cells, and the traffic and latency of the backhaul."""

import numpy as np
import pytest

import cellfed
from cellfed.runtime.preflight.scenario_checks import check_scenario
from cellfed.runtime.preflight.unused_settings import find_unused_settings
from cellfed.scenarios import load_scenario
from cellfed_core.config.loading import apply_overrides
from cellfed_core.methods.registry import build_method, methods
from tests.cluster import LINEAR, make_linear_data
from tests.system.cells.network import MultiCellCluster

TWO_CELLS = {"federation.central_nodes": 2}
ECHO_SETTINGS = TWO_CELLS | {"rounds": 10, "federation.subnodes": 8, "model.megabytes": 0.04}


def test_cells_drift_apart_between_global_rounds_and_are_weighted_by_their_rows(monkeypatch, tmp_path):
    steps, received_weights = {"a": 1, "b": 10, "c": 3}, {}

    class ConstantStepMethod(cellfed.Method):
        def train(self, local, received):
            received_weights[local.id, local.round] = float(received["model"].flat()[0])
            return {"model": received["model"] + 0.01 * steps[local.id]}

    monkeypatch.setitem(methods.entries, "walking", ConstantStepMethod)
    settings = TWO_CELLS | {"federation.method": "walking", "federation.cell_rounds": 2, "rounds": 4}
    MultiCellCluster(tmp_path, LINEAR, settings, make_linear_data(steps)).run()

    # a and c share cell 0, whose mean step is 2. After two rounds the cell models are 4 and 20, weighted 2:1.
    global_after_round_2 = (2 * 4 + 20) / 3
    for subnode, step in {"a": 2, "b": 10, "c": 2}.items():
        displacements = [100 * (received_weights[subnode, round] - received_weights[subnode, 1]) for round in (2, 3, 4)]
        assert displacements == pytest.approx([step, global_after_round_2, global_after_round_2 + step], rel=1e-4)


@pytest.mark.slow
def test_type_tests_select_among_global_cell_and_personalized_models(tmp_path):
    """Subnodes of a cell share a distribution but have few rows. Only s23 has enough rows, and is an outlier."""
    rng = np.random.default_rng(0)
    common_weights, cell_weights, outlier_weights = rng.normal(size=(3, 20, 1))

    def make_rows(weights, row_count):
        x = rng.normal(size=(row_count, 20))
        return x, x @ weights + 0.3 * rng.normal(size=(row_count, 1))

    data = {}
    for index in range(0, 24, 2):
        data[f"s{index:02}"], data[f"s{index + 1:02}"] = (
            make_rows(common_weights + cell_weights, 24),
            make_rows(common_weights - cell_weights, 24),
        )
    data["s23"] = make_rows(common_weights + 2 * outlier_weights, 100)
    settings = TWO_CELLS | {"federation.cell_rounds": 4, "rounds": 8, "tests.every": 4, "training.iterations": 6}
    settings |= {"training.learning_rate": 0.1}
    heterogeneous = MultiCellCluster(tmp_path / "split", LINEAR, settings, data).run().summary["subnodes"]
    homogeneous = MultiCellCluster(
        tmp_path / "alike", LINEAR, settings, {name: make_rows(common_weights, 24) for name in data}
    ).run()

    in_cell_0 = [entry for entry in heterogeneous.values() if entry["cell"] == 0]
    assert sum(entry["own_share"] == 0 for entry in in_cell_0) >= 10
    assert all(entry["metric"] < entry["global_metric"] for entry in in_cell_0)
    assert heterogeneous["s23"]["own_share"] >= 0.5
    assert sum(entry["type"] == "global" for entry in homogeneous.subnodes) >= 18


def test_sums_cross_the_backhaul_once_for_each_cell_and_global_round(tmp_path):
    model_bytes = 40_000
    for name, settings, uploads, rounds in (
        ("relayed", {"backhaul.sums": False}, 8, 10),
        ("summed", {}, 2, 10),
        ("two-tiers", {"federation.cell_rounds": 5}, 2, 2),
    ):
        result = MultiCellCluster(tmp_path / name, "echo", ECHO_SETTINGS | settings).run()
        # Each cell also receives the initial model, and one model per global round.
        models = (uploads + 2) * rounds + 2
        assert models <= result.summary["totals"]["backhaul_bytes"] / model_bytes <= 1.05 * models + 3


def test_the_backhaul_adds_its_delay_and_its_sending_time_to_global_rounds_alone(tmp_path):
    def measure_round_durations_s(name, rate_bps, delay_s):
        settings = {"federation.cell_rounds": 2, "rounds": 5, "backhaul": {"rate_bps": rate_bps, "delay_s": delay_s}}
        result = MultiCellCluster(tmp_path / name, "echo", ECHO_SETTINGS | settings | {"radio.fading": False}).run()
        return np.diff([row["emulated_s"] for row in result.rounds])[:3]

    added_s = measure_round_durations_s("slow", 1e6, 0.5) - measure_round_durations_s("instant", 1e15, 0)

    round_trip_s = 2 * (0.5 + 8 * 40_000 / 1e6)
    assert added_s == pytest.approx([round_trip_s, 0, round_trip_s], abs=0.01)


def test_curve_and_stopping_target_ignore_intermediate_cell_models():
    """Each cell model fits its subnodes immediately, while the mean of the cell models fits none."""
    x = np.random.default_rng(0).normal(size=(60, 1))
    settings = TWO_CELLS | {"federation.method": "fedavg", "federation.cell_rounds": 3, "rounds": 7}
    settings |= {"stopping.target": 0.5, "training.learning_rate": 0.1, "model.hidden": []}
    result = cellfed.simulate(data={"a": (x, x), "b": (x, -x)}, set=settings)

    assert result.summary["stopped_by"] == "rounds"
    means = {row["round"]: row["mean"] for row in result.rounds if row["mean"] is not None}
    assert list(means) == [3, 6, 7] and min(means.values()) > 0.5


def test_a_setting_that_only_the_summed_form_reads_can_be_tuned():
    scenario = apply_overrides(load_scenario("clusters"), {"methods.adaptive.rate_share": 0.15})
    summed = apply_overrides(scenario, TWO_CELLS | {"federation.cell_rounds": 2})

    assert build_method(check_scenario(summed).scenario).rate_share == 0.15
    assert "methods.adaptive.rate_share" in find_unused_settings(scenario).keys() - find_unused_settings(summed).keys()
