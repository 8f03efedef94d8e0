import json
import shutil
import statistics

import pytest

import cellfed
from cellfed.studies import compare
from tests.cellfed.traces.commands import run_cli as invoke_cli

pytestmark = pytest.mark.thorough

SMALL_SETTINGS = {"rounds": 3, "federation.subnodes": 4, "model.hidden": [8], "training.iterations": 5}
LEARNING_RATES = [1e-6, 0.1]
METHOD_STUDY_OPTIONS = {
    "methods": ["fedavg", "local"],
    "seeds": 2,
    "learning_rates": LEARNING_RATES,
    "tune": False,
    "set": SMALL_SETTINGS,
    "jobs": 1,
}
POLICY_STUDY_OPTIONS = {
    "policies": ["deadline", "all"],
    "seeds": 2,
    "set": SMALL_SETTINGS | {"federation.method": "fedavg"},
    "jobs": 1,
}


@pytest.fixture(scope="module")
def method_study(tmp_path_factory):
    return compare("positioning", out=tmp_path_factory.mktemp("methods"), **METHOD_STUDY_OPTIONS)


@pytest.fixture(scope="module")
def policy_study(tmp_path_factory):
    return compare("positioning", out=tmp_path_factory.mktemp("policies"), **POLICY_STUDY_OPTIONS)


def filter_results(study, **labels):
    return [outcome.result for outcome in study.outcomes if labels.items() <= outcome.trial.labels.items()]


def test_table_row_aggregates_the_seeds_of_one_method_and_learning_rate(method_study):
    assert [(row["method"], row["learning_rate"]) for row in method_study.table] == [("fedavg", 0.1), ("local", 0.1)]
    row, (first, second) = method_study.table[0], filter_results(method_study, method="fedavg", learning_rate=0.1)
    assert row["mean"] == pytest.approx((first.mean + second.mean) / 2)
    assert row["spread"] == pytest.approx(abs(first.mean - second.mean) / 2**0.5)
    assert row["worst"] == pytest.approx((first.worst + second.worst) / 2)
    assert row["downlink_bytes"] == sum(round_row["downlink_bytes"] for round_row in first.rounds + second.rounds) / 2
    assert (method_study.path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_settings_are_chosen_on_a_seed_that_is_not_reported(method_study):
    assert {outcome.trial.scenario.seed for outcome in method_study.outcomes} == {0, 1}
    assert [outcome.trial.scenario.seed for outcome in method_study.tuning] == [10_000] * 4


def test_a_difference_is_paired_by_seed(method_study):
    pairs = zip(
        filter_results(method_study, method="fedavg"), filter_results(method_study, method="local"), strict=True
    )
    first, second = (fedavg_result.mean - local_result.mean for fedavg_result, local_result in pairs)
    # 97.5% quantile of Student's t with one degree of freedom.
    row, half_width = method_study.table[0], 12.7062 * abs(first - second) / 2
    assert (row["versus"], row["difference"]) == ("local", pytest.approx((first + second) / 2))
    assert row["difference_high"] - row["difference"] == pytest.approx(half_width, rel=1e-4)
    assert row["difference"] - row["difference_low"] == pytest.approx(half_width, rel=1e-4)
    assert f"fedavg - local  {row['difference']:+.3g}" in str(method_study)


def test_knn_and_the_global_model_are_shown(method_study):
    assert [row["global_mean"] for row in method_study.table] == [method_study.table[0]["mean"], None]
    per_subnode, pooled = method_study.references
    assert pooled["mean"] < per_subnode["mean"] < method_study.table[0]["other_trivial_mean"] / 3
    for text in (
        str(method_study),
        *((method_study.path / name).read_text() for name in ("table.tex", "references.csv")),
    ):
        assert "kNN per subnode" in text and "kNN pooled" in text
    for row in method_study.table:
        assert (row["knn_versus"], row["knn_difference"]) == ("kNN pooled", pytest.approx(row["mean"] - pooled["mean"]))
        assert row["knn_difference_low"] < row["knn_difference"] < row["knn_difference_high"]
    assert "local - kNN pooled" in str(method_study)


def test_reused_worker_matches_a_standalone_simulation(method_study):
    last_outcome = method_study.outcomes[-1]
    assert cellfed.simulate(last_outcome.trial.scenario).subnodes == last_outcome.result.subnodes


@pytest.mark.parametrize(
    ("metric", "rate"),
    [
        ({"mean": 0.0, "worst": 0.0, "weighted_mean": 0.0}, 0.1),
        ({"validation_mean": 0.0}, 1e-6),
        ({"validation_mean": None}, 0.1),
    ],
)
def test_learning_rate_is_selected_by_the_validation_metric_only(method_study, tmp_path, metric, rate):
    study_copy = shutil.copytree(method_study.path, tmp_path / "copy")
    low_rate_labels = {"method": "fedavg", "policy": "paoi", "learning_rate": 1e-6}
    (result,) = (outcome.result for outcome in method_study.tuning if outcome.trial.labels == low_rate_labels)
    summary = result.summary | {"metric": result.summary["metric"] | metric}
    (study_copy / result.directory.summary.relative_to(method_study.path)).write_text(json.dumps(summary))
    assert [row["learning_rate"] for row in compare("positioning", out=study_copy, **METHOD_STUDY_OPTIONS).table] == [
        rate,
        0.1,
    ]


def test_the_command_takes_lists_with_commas_or_repeated_and_prints_the_table(method_study):
    options = [f"--set={key}={value}" for key, value in SMALL_SETTINGS.items()]
    options += ["--method=fedavg", "--method=local,fedavg", "--learning-rates=1e-6, 0.1", "--seeds=2", "--no-tune"]
    output = invoke_cli("compare", "positioning", *options, "--out", method_study.path)
    assert "4 of 4 runs are already done" in output.stderr
    header, fedavg, *_ = map(str.split, output.stdout.splitlines())
    assert header[:5] == ["method", "rate", "mean_distance", "spread", "worst"]
    assert fedavg[:3] == ["fedavg", "0.1", f"{method_study.table[0]['mean']:.4g}"]


def test_deadline_policy_runs_for_the_duration_of_the_all_policy(policy_study):
    for deadline_result, all_result in zip(
        filter_results(policy_study, policy="deadline"), filter_results(policy_study, policy="all"), strict=True
    ):
        assert len(all_result.rounds) == 3 < len(deadline_result.rounds)
        assert (
            deadline_result.rounds[-2]["emulated_s"]
            < all_result.rounds[-1]["emulated_s"]
            <= deadline_result.rounds[-1]["emulated_s"]
        )
        assert deadline_result.summary["stopped_by"] == "time"


def test_learning_rate_decays_over_the_time_budget(policy_study):
    deadline_result = filter_results(policy_study, policy="deadline")[0]
    starts_s = [0, *(row["emulated_s"] for row in deadline_result.rounds)]
    for record in deadline_result.trace("TrainingInstruction"):
        parameters = record["fields"]["parameters"]
        if "iterations" in parameters:
            is_first_half = starts_s[record["round"] - 1] < deadline_result.scenario.stopping.emulated_s / 2
            assert (parameters["learning_rate"] > deadline_result.scenario.training.learning_rate / 2) == is_first_half


def test_default_target_is_the_final_metric_of_the_all_policy(policy_study):
    deadline_policy, all_policy = policy_study.table
    assert deadline_policy["target"] == all_policy["target"] == pytest.approx(all_policy["mean"])
    assert all_policy["reached"] == 2
    assert deadline_policy["jain_index"] < all_policy["jain_index"] == 1


def test_time_to_an_explicit_target_is_computed_from_existing_runs(policy_study):
    reachable, unreachable = (
        compare("positioning", out=policy_study.path, target=target, **POLICY_STUDY_OPTIONS).table[0]
        for target in (1e6, 0)
    )
    first_rounds_s = [result.rounds[0]["emulated_s"] for result in filter_results(policy_study, policy="deadline")]
    assert (reachable["reached"], reachable["time_to_target_s"]) == (2, statistics.fmean(first_rounds_s))
    assert (unreachable["reached"], unreachable["time_to_target_s"]) == (0, None)


def test_policy_budget_can_be_equal_rounds_or_a_time_fraction(tmp_path):
    settings = {"rounds": 4, "model.megabytes": 0.001, "radio.resource_blocks": 8}
    options = {"policies": ["all", "deadline"], "seeds": 1, "set": settings, "out": tmp_path}
    assert [row["rounds"] for row in compare("echo", equal_rounds=True, **options).table] == [4, 4]
    all_policy, deadline_policy = filter_results(compare("echo", time_share=0.5, **options))
    assert deadline_policy.scenario.stopping.emulated_s == all_policy.rounds[-1]["emulated_s"] / 2


@pytest.mark.parametrize(
    ("options", "expected_error"),
    [
        (["--method=fedavgg"], "unknown method 'fedavgg'; did you mean 'fedavg'"),
        (["--policy=all,paio"], "did you mean 'paoi'"),
        (["--learning-rates=fast"], "takes numbers, not 'fast'"),
        (["--learning-rates=-1"], "training.learning_rate = -1"),
        (["--learning-rates=1,2", "--set=data.validation_share=0"], "chosen on validation rows"),
        (["--time-share=0"], "must be a positive number"),
    ],
)
def test_invalid_comparison_is_rejected_before_any_run_starts(tmp_path, options, expected_error):
    with pytest.raises(cellfed.CellfedError, match=expected_error):
        invoke_cli("compare", "positioning", *options, "--out", tmp_path / "study")
    assert not (tmp_path / "study").exists()
