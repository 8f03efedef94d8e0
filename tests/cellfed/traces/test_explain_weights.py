"""The aggregation weights that `cellfed explain` reports."""

import pytest

import cellfed
from tests.cellfed.traces.commands import run_cli


@pytest.mark.parametrize("settings", [{}, {"privacy.epsilon": 100}])
def test_sample_fractions_are_listed_only_if_they_weight_the_mean(settings):
    result = cellfed.simulate("echo", set={"rounds": 3, "model.megabytes": 0.001, "federation.subnodes": 4} | settings)
    text = run_cli("explain", result.path, "--subnode", "ue-001", "--round", 2).stdout
    assert "It aggregates round 1's 4 uploads by mean." in text
    assert text.count("25.0%") == (0 if settings else 4)
    assert ("clipped and equally weighted" in text) == bool(settings)
