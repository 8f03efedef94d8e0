"""Settings that conflict with privacy are rejected before training, and `check` reports the expected accuracy."""

import pytest
from typer.testing import CliRunner

from cellfed import CellfedError
from cellfed.cli import app
from cellfed.runtime.preflight.scenario_checks import check_scenario
from cellfed.scenarios import load_scenario

MASKED, PRIVATE = {"privacy.secure_aggregation": True}, {"privacy.epsilon": 8}


@pytest.mark.parametrize("mode", [MASKED, PRIVATE], ids=["masked", "private"])
@pytest.mark.parametrize(
    ("key", "value", "expected_message"),
    [
        ("federation.method", "ifca", "the method 'ifca'"),
        ("federation.aggregator", "median", "the aggregator 'median'"),
        ("uplink.compression", "topk", "uplink.compression"),
        ("limits.subnodes", 70_000, "limits.subnodes"),
    ],
)
def test_setting_is_rejected_under_both_privacy_modes(mode, key, value, expected_message):
    with pytest.raises(CellfedError, match=expected_message):
        check_scenario(load_scenario("positioning", mode | {key: value}))


@pytest.mark.parametrize(
    ("mode", "key", "value"),
    [
        (PRIVATE, "stopping.target", 1.0),
        (PRIVATE, "stopping.emulated_s", 100.0),
        (PRIVATE, "radio.battery_j", 100.0),
        (PRIVATE, "tests.max_switches", 1),
        (PRIVATE, "tests.rule", "threshold"),
        (MASKED, "uplink.access", "analog"),
        (MASKED, "federation.timing", "buffered"),
        (MASKED, "radio.resource_blocks", 2),
    ],
)
def test_setting_is_rejected_under_only_one_privacy_mode(mode, key, value):
    with pytest.raises(CellfedError, match=key):
        check_scenario(load_scenario("positioning", mode | {key: value}))
    check_scenario(load_scenario("positioning", (MASKED if mode is PRIVATE else PRIVATE) | {key: value}))


@pytest.mark.thorough
def test_check_reports_expected_accuracy_for_the_subnode_count():
    def run_check(*settings):
        arguments = [argument for setting in ("privacy.epsilon=8", *settings) for argument in ("--set", setting)]
        return CliRunner().invoke(app, ["check", "echo", *arguments], catch_exceptions=False).output

    small_run_output = run_check("federation.subnodes=16", "selection.policy=paoi", "radio.resource_blocks=8")
    assert (
        "little or nothing" in small_run_output
        and "'paoi' does not sample" in small_run_output
        and "subnodes in a round, or fewer" in small_run_output
    )
    large_run_output = run_check(
        "federation.subnodes=1000", "selection.policy=random", "selection.fraction=0.1", "rounds=60"
    )
    assert "a few percent" in large_run_output and "probability 0.1, which amplifies" in large_run_output
