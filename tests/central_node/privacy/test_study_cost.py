"""A study states the privacy budget that its runs spend together."""

import pytest

from cellfed.scenarios import load_scenario
from cellfed.studies import compare
from cellfed.studies.custom_inputs import CustomInputs
from cellfed.studies.privacy_cost import describe_privacy_cost
from cellfed.studies.trials import Outcome, build_seed_trials


def make_outcomes(settings, seed_count):
    trials = build_seed_trials(load_scenario("echo", settings), {}, seed_count, CustomInputs(None, None, None, None))
    return [Outcome(trial, None, "failed") for trial in trials]


def test_each_distinct_run_counts_once_with_its_epsilon():
    reported = make_outcomes({"privacy.epsilon": 1}, 2) + make_outcomes({"privacy.epsilon": 4}, 1)
    tuning = make_outcomes({"privacy.epsilon": 1}, 4)
    text = " ".join(describe_privacy_cost(reported + make_outcomes({}, 1), tuning))
    assert "privacy.epsilon of 1 to 4, and this study has 5 (2 for tuning, 3 reported)" in text
    assert "epsilon 8 at delta 5e-05" in text and "without privacy.epsilon (1)" in text
    assert describe_privacy_cost(make_outcomes({}, 2), []) == []


@pytest.mark.thorough
def test_compare_prints_the_count_of_its_tuning_trials_and_runs(tmp_path):
    settings = {"rounds": 1, "model.megabytes": 0.001, "federation.subnodes": 3, "privacy.epsilon": 2}
    findings = compare(
        "echo", methods=["fedavg"], seeds=1, learning_rates=[0.1, 0.2], tune=False, set=settings, out=tmp_path, jobs=1
    )
    assert len(list((tmp_path / "runs").iterdir())) == 3
    assert "this study has 3 (2 for tuning, 1 reported)" in str(findings)
    assert "epsilon 6 at delta 3e-05" in str(findings)
