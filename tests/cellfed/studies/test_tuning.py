import math
from types import SimpleNamespace
from typing import ClassVar

import pytest

import cellfed
from cellfed.scenarios import load_scenario
from cellfed.studies.tuning import CoordinateSearch, run_searches
from cellfed.studies.tuning_grids import MOMENTUM_KEY, build_tuning_grids
from cellfed_core.methods.registry import methods

DEFAULT_MOMENTUM = methods["adaptive"].server_momentum


def run_synthetic_search(grids, loss_function, max_value=math.inf):
    """Run a grid search in which `loss_function` replaces training; values above `max_value` are rejected."""

    def build_trial(point):
        if max(point.values()) > max_value:
            raise cellfed.CellfedError("too large")
        return point

    def compute_outcome(point):
        metric = {"validation_mean": loss_function(**point), "higher_is_better": False}
        return SimpleNamespace(result=SimpleNamespace(summary={"metric": metric}))

    search = CoordinateSearch(grids, build_trial)
    run_searches(SimpleNamespace(run=lambda points, **_: list(map(compute_outcome, points))), [search])
    return search


@pytest.mark.parametrize(
    ("values", "optimum", "expected_values"),
    [
        ([0.1, 1.0, 10.0], 1, [0.1, 1, 10]),
        ([0.1, 1.0, 10.0], 0.01, [0.001, 0.01, 0.1, 1, 10]),
        ([0.1, 0.2], 0.4, [0.1, 0.2, 0.4, 0.8]),
        ([2, 3, 4], 6, [2, 3, 4, 6, 9]),
        ([2, 3, 4], 1, [1, 2, 3, 4]),
    ],
)
def test_grid_expands_until_optimum_is_interior(values, optimum, expected_values):
    search = run_synthetic_search({"x": values}, lambda x: abs(math.log(x / optimum)))
    assert (search.best_point, search.boundary_keys) == ({"x": optimum}, set())
    assert sorted(x for (x,) in search.outcomes) == expected_values


def test_grid_expansion_stops_on_plateau_at_limit_or_after_four_steps():
    assert len(run_synthetic_search({"x": [1.0, 2.0]}, lambda x: 0).outcomes) == 2
    assert run_synthetic_search({"x": [1.0, 2.0]}, lambda x: -x, max_value=5).best_point == {"x": 4}
    unbounded_search = run_synthetic_search({"x": [1.0, 2.0]}, lambda x: -x)
    assert (unbounded_search.best_point, unbounded_search.boundary_keys) == ({"x": 32}, {"x"})


def test_a_setting_is_tuned_again_after_another_has_changed():
    search = run_synthetic_search(
        {"x": [1, 2, 3], "m": [0.0, 0.7]}, lambda x, m: abs(x - (2 if m else 3)) - 2 * m, max_value=3
    )
    assert search.best_point == {"x": 2, "m": 0.7}


def build_method_grids(method, **overrides):
    return build_tuning_grids(load_scenario("positioning", {"federation.method": method} | overrides), overrides)


def test_momentum_grid_depends_on_method():
    momenta = {
        name: build_method_grids(name).get(MOMENTUM_KEY)
        for name in ("fedavg", "fedavgm", "ditto", "fedper", "ifca", "local")
    }
    assert momenta == dict.fromkeys(("fedavgm", "ditto", "fedper"), [DEFAULT_MOMENTUM]) | {  # noqa: RUF024
        "fedavg": [0],
        "ifca": [0, DEFAULT_MOMENTUM],
        "local": None,
    }


def test_user_overrides_are_not_tuned():
    assert (
        build_method_grids(
            "ditto", **{"federation.ditto_mu": 0.05, MOMENTUM_KEY: 0.2, "methods.ditto.steps_share": 1.0}
        )
        == {}
    )


@pytest.mark.thorough
def test_custom_method_is_tuned_and_ditto_uses_the_same_iteration_count(tmp_path):
    class Shrink(cellfed.Method):
        tuned: ClassVar = {"factor": (0.25, 1.0), MOMENTUM_KEY: (0.0,)}
        factor: float = 0.25

        def check(self, scenario):
            if self.factor > 1:
                raise cellfed.CellfedError("the factor must be 1 at most")

        def train(self, local, received):
            return {"model": self.factor * local.fit(received["model"])}

    small_settings = {"rounds": 2, "federation.subnodes": 2, "training.iterations": 5, "federation.ditto_mu": 0.05}
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(methods.entries, "shrink", Shrink)
        comparison = cellfed.compare(
            "clusters", methods=["shrink", "ditto"], seeds=1, set=small_settings, out=tmp_path, jobs=1
        )
    assert comparison.table[0]["settings"]["methods.shrink.factor"] == 1
    assert len(comparison.tuning) == 2
    assert {record["fields"]["iterations"] for record in comparison.outcomes[1].result.trace("LocalTraining")} == {5}
