"""The models of all subnodes on one machine must fit in its memory, which is lowered to 20 MB."""

import pytest

import cellfed
from cellfed.runtime.preflight.dry_run import check_start_up
from cellfed.scenarios import load_scenario
from cellfed_core.common import memory_limit
from cellfed_core.errors import CellfedError

SETTINGS = {"rounds": 1, "model.megabytes": 0.1, "federation.subnodes": 120, "data.generated.rows": 10}
ERROR_PATTERN = r"^120 subnodes with a model of 0\.1\d* MB each would take at least"


@pytest.fixture(autouse=True)
def lower_memory_limit(monkeypatch):
    monkeypatch.setattr(memory_limit, "get_memory_limit", lambda: 20_000_000)


@pytest.mark.parametrize("cell_count", [1, 2])
def test_simulate_rejects_models_past_the_memory_limit(cell_count):
    with pytest.raises(CellfedError, match=ERROR_PATTERN):
        cellfed.simulate("echo", set=SETTINGS | {"federation.central_nodes": cell_count})


def test_check_counts_all_initial_subnodes_but_only_the_selected_fraction():
    with pytest.raises(CellfedError, match=ERROR_PATTERN):
        check_start_up(load_scenario("echo", SETTINGS))
    sampled = SETTINGS | {"selection.policy": "random", "selection.fraction": 0.1}
    assert check_start_up(load_scenario("echo", sampled)).initial_count == 120
