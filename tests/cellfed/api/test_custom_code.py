"""A custom model, loss, task, policy, type rule and aggregator, through every entry point."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import cellfed
from cellfed_core.transport.addresses import require_free_port
from tests.cellfed.api.federations import make_regression_data
from tests.cellfed.traces.commands import run_cli as run_command
from tests.cellfed.traces.commands import spawn_cli

CUSTOM_CODE_PATH = Path(__file__).with_name("custom_code.py")
SCENARIO = """
rounds = 2
data = { path = "rows.npz", subnode_by = "site", targets = ["y"], task = "worst_case" }
model = { structure = "without_bias" }
selection = { policy = "last_two" }
tests = { rule = "above_six" }
federation = { method = "adaptive", aggregator = "first_share", server_momentum = 0 }
"""
SCRIPT = """
import asyncio

class Own(nn.Linear):
    def __init__(self):
        super().__init__(3, 1, bias=False)

async def notebook_cell():
    with np.load("rows.npz") as rows:
        data = {site: (rows["x"][rows["site"] == site], rows["y"][rows["site"] == site]) for site in "abc"}
    for train in (cellfed.run, cellfed.simulate):
        print(train("own.toml", model=Own, data=data, out=train.__name__).model("b").predict([[1, 2, 3]]))

asyncio.run(notebook_cell())
"""


@pytest.fixture
def scenario(tmp_path):
    """Write the scenario. Teardown restores the registries, so that each entry point must register the code."""
    data = make_regression_data(rows=(20, 20, 60))
    x, y = (np.concatenate(arrays) for arrays in zip(*data.values(), strict=True))
    np.savez(tmp_path / "rows.npz", x=x, y=y, site=np.repeat(list(data), [20, 20, 60]))
    (path := tmp_path / "own.toml").write_text(SCENARIO)
    yield path
    for registry in (cellfed.model, cellfed.loss, cellfed.task, cellfed.policy, cellfed.type_rule, cellfed.aggregator):
        for name in ("without_bias", "always_seven", "worst_case", "last_two", "above_six", "first_share"):
            registry.entries.pop(name, None)


def assert_custom_code_was_used(result):
    assert (result.summary["metric"]["name"], result.subnodes[2]["metrics"]["rows"]) == ("worst_error", 12)
    assert [row["rounds_selected"] for row in result.subnodes] == [0, 2, 2]
    assert {record["fields"]["validation_loss"] for record in result.trace("LocalModelUpload")} == {7}
    assert {row["type"] for row in result.subnodes} == {"individualized"}
    ((name, weights),) = load_file(result.directory.get_model_path()).items()
    assert name == "weight" and np.ptp(weights) < 1e-6 and weights[0, 0] == pytest.approx(0.25)


def test_code_registered_in_this_process(scenario):
    runpy.run_path(CUSTOM_CODE_PATH)
    assert_custom_code_was_used(cellfed.simulate(scenario))


def test_a_plugin_on_the_command_line(scenario, tmp_path):
    with pytest.raises(cellfed.CellfedError, match="unknown task 'worst_case'"):
        run_command("simulate", scenario)
    run_command("simulate", scenario, f"--set=plugins=['{CUSTOM_CODE_PATH}']", "--out", run := tmp_path / "run")
    assert_custom_code_was_used(cellfed.Result(run))

    with pytest.raises(cellfed.CellfedError, match="unknown model 'without_bias'"):
        run_command("predict", run, tmp_path / "rows.npz")
    assert (
        len(run_command("predict", run, tmp_path / "rows.npz", "--plugin", CUSTOM_CODE_PATH).stdout.split()) == 1 + 100
    )


@pytest.mark.thorough
def test_a_plugin_on_separate_services_as_under_compose(scenario, tmp_path):
    central, manager = (f"127.0.0.1:{require_free_port('127.0.0.1', 0)}" for _ in range(2))
    options = [
        f"--set=plugins=['{CUSTOM_CODE_PATH}']",
        "--listen",
        central,
        "--manager",
        manager,
        "--out",
        tmp_path / "run",
    ]
    environment = os.environ | {"CELLFED_PLUGINS": str(CUSTOM_CODE_PATH)}
    with (
        spawn_cli("ai-mgmt-node", "--listen", manager, env=environment),
        spawn_cli("central-node", scenario, *options) as central_node,
        spawn_cli("subnode", "--central", central, "--count", 3, "--wait", 60, env=environment),
    ):
        assert central_node.wait(90) == 0
    assert_custom_code_was_used(cellfed.Result(tmp_path / "run"))


@pytest.mark.thorough
def test_code_and_arrays_in_a_scripts_main_reach_real_processes(scenario, tmp_path):
    (tmp_path / "script.py").write_text(CUSTOM_CODE_PATH.read_text() + SCRIPT)
    script = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, stdout=subprocess.PIPE, check=True)
    live, simulated = script.stdout.splitlines()
    assert live == simulated
    assert_custom_code_was_used(cellfed.Result(tmp_path / "run"))


@pytest.mark.parametrize(
    ("registry", "key", "entry", "cause"),
    [
        ("loss", "training.loss", lambda *_: 0.5, "loss 'faulty' must return a tensor"),
        ("aggregator", "federation.aggregator", lambda *_: 0.0, "aggregator 'faulty' must return 4 values"),
        ("aggregator", "federation.aggregator", lambda *_: 1 / 0, "management node failed with ZeroDivisionError"),
        ("policy", "selection.policy", lambda _: ["a"], "must return a list or array of integer indices"),
        ("task", "data.task", cellfed.Task("size", "distance", lambda *_: {"other": 1}), "gives no 'size'"),
    ],
)
def test_an_invalid_plugin_result_raises_an_error_that_names_the_cause(monkeypatch, registry, key, entry, cause):
    monkeypatch.setitem(getattr(cellfed, registry).entries, "faulty", entry)
    with pytest.raises(cellfed.CellfedError, match=cause):
        cellfed.simulate(data=make_regression_data(), set={"rounds": 1, "model.hidden": [], key: "faulty"})
