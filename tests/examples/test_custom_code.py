"""Runs the custom table, module and policy examples as examples/README.md describes."""

import re
import runpy

import pytest

from cellfed import Result, policy
from tests.cellfed.traces.commands import run_cli
from tests.paths import ROOT

EXAMPLES = ROOT / "examples"


def test_csv_example_predicts_the_room_of_a_new_scan(tmp_path):
    directory = EXAMPLES / "own-csv"
    assert "4 subnodes" in run_cli("check", directory / "rooms.toml").stdout
    run_cli("simulate", directory / "rooms.toml", "--out", run := tmp_path / "rooms")
    predicted = run_cli("predict", run, "--subnode", "13", directory / "new-scans.csv")
    assert predicted.stdout.split() == ["room", "office", "kitchen", "lab"]


def test_module_example_estimates_the_delay_within_one_tap(capsys):
    result = runpy.run_path(EXAMPLES / "own_module.py")["result"]
    assert type(result.model("roof").module).__name__ == "DelayNet"
    (delay_ns,) = re.findall(r"placed at (\d+) ns", capsys.readouterr().out)
    assert int(delay_ns) == pytest.approx(70, abs=10)


def test_policy_example_selects_round_robin(tmp_path, request):
    request.addfinalizer(lambda: policy.entries.pop("take_turns", None))
    run_cli("simulate", EXAMPLES / "own-policy/turns.toml", "--set=rounds=6", "--out", run := tmp_path / "turns")
    expected_selections = [["ue-001", "ue-002"], ["ue-003", "ue-004"], ["ue-005", "ue-006"]]
    assert [record["destinations"] for record in Result(run).trace("Selection")] == 2 * expected_selections
