import pytest

from cellfed.runtime.preflight.scenario_checks import check_scenario
from cellfed.scenarios import load_scenario
from cellfed_core.config.loading import apply_overrides
from cellfed_core.errors import CellfedError


def test_a_generated_task_has_as_many_subnodes_as_the_limit_allows():
    scenario = apply_overrides(load_scenario("clusters"), {"federation.subnodes": 25_000})
    with pytest.raises(CellfedError, match=r"exceed limits\.subnodes"):
        check_scenario(scenario)
    assert len(set(check_scenario(apply_overrides(scenario, {"limits.subnodes": 25_000})).started_ids)) == 25_000
