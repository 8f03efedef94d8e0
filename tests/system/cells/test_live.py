"""Several central nodes as real processes."""

import signal
from contextlib import ExitStack

import numpy as np
import pytest

import cellfed
from cellfed_core.transport.addresses import require_free_port
from tests.cellfed.runtime.commands import (
    LONG_RUN_SETTINGS,
    CommandProcess,
    RunProcess,
    format_set_options,
    run_failing_command,
    run_to_completion,
)
from tests.cluster import read_model_bytes
from tests.system.cells.network import list_handovers

MOBILITY_SETTINGS = {
    "radio.environment": "umi",
    "radio.radius_m": 60,
    "radio.mobility_m_per_s": 30,
    "radio.samples_per_s": 20,
    "radio.min_bps_per_hz": 1e-6,  # no outage, so that all subnodes train
}
MOBILITY_SETTINGS |= {"radio.time_scale": 0, "federation.central_nodes": 3, "federation.subnodes": 6, "rounds": 8}
ECHO_SETTINGS = MOBILITY_SETTINGS | {
    "model.megabytes": 0.001,
    "federation.method": "fedavgm",
    "federation.cell_rounds": 3,
}
TRAINING_SETTINGS = MOBILITY_SETTINGS | {
    "model.hidden": [6],
    "training.iterations": 3,
    "tests.every": 2,
    "tests.min_rounds": 0,
}
pytestmark = pytest.mark.slow


def run_command(*arguments):
    with CommandProcess(*arguments) as command:
        return command.wait_for_exit()


@pytest.mark.parametrize(
    "scenario, settings, arguments",
    [
        ("echo", ECHO_SETTINGS, []),
        ("handover", TRAINING_SETTINGS, ["--tls", "--hosts", 2]),
        ("handover", TRAINING_SETTINGS | {"federation.cell_rounds": 2}, []),
        ("handover", TRAINING_SETTINGS | {"selection.policy": "paoi", "radio.resource_blocks": 1}, []),
        ("handover", TRAINING_SETTINGS | {"federation.timing": "buffered", "federation.buffer": 2}, []),
        ("handover", TRAINING_SETTINGS | {"tests.configured": True, "tests.max_switches": 1}, []),
    ],
    ids=["two-tiers", "relayed", "adaptive-in-two-tiers", "selected", "buffered", "configured-tests"],
)
def test_a_run_has_the_handovers_and_the_models_of_its_simulation(scenario, settings, arguments, tmp_path):
    simulated = cellfed.simulate(scenario, set=settings, out=tmp_path / "simulated")
    run_to_completion(tmp_path / "live", settings, *arguments, scenario=scenario)
    live = cellfed.Result(tmp_path / "live")

    assert {entry["outcome"] for entry in list_handovers(live)} == {"completed"}
    assert list_handovers(live) == list_handovers(simulated)
    assert read_model_bytes(live.path) == read_model_bytes(simulated.path)


@pytest.mark.parametrize("resume_command", ["run", "simulate"])
def test_an_interrupted_run_resumes_to_the_same_models(resume_command, tmp_path):
    settings = ECHO_SETTINGS | {"rounds": 30, "federation.min_round_s": 0.1}
    with RunProcess(tmp_path / "live", settings) as run:
        run.wait_for_round(4)
        run.process.send_signal(signal.SIGINT)
        run.wait_for_exit(expected_status=130)
    run_command(resume_command, "echo", "--resume", "--out", run.directory.path)

    baseline = cellfed.simulate("echo", set=settings, out=tmp_path / "calm")
    assert list(run.trace("Resumed"))
    assert read_model_bytes(run.directory.path) == read_model_bytes(baseline.path)


def test_an_interrupted_run_can_be_stopped(tmp_path):
    with RunProcess(tmp_path, ECHO_SETTINGS | {"rounds": 10**6}) as run:
        run.wait_for_round(4)
        run.process.send_signal(signal.SIGINT)
        run.wait_for_exit(expected_status=130)
    run_command("stop", tmp_path)

    summary = cellfed.Result(tmp_path).summary
    assert (summary["stopped_by"], summary["rounds"]) == ("operator", run.finished_rounds)
    assert all(entry["model"] for entry in summary["subnodes"].values())


def test_run_continues_and_restarts_a_killed_central_node(tmp_path):
    with RunProcess(tmp_path, LONG_RUN_SETTINGS | {"federation.central_nodes": 3}) as run:
        run.wait_for_round(3)
        run.wait_for_child("central-node").kill()
        run.wait_until(
            lambda: any(entry["cause"] == "return" for entry in list_handovers(run)), "its subnode came back"
        )
        run_command("stop", tmp_path)
        run.wait_for_exit()

    assert [entry["cause"] for entry in list_handovers(run)] == ["reestablishment", "return"]
    assert {entry["cell"] for entry in cellfed.Result(tmp_path).subnodes} == {0, 1, 2}


@pytest.fixture
def separate_nodes(tmp_path):
    """Yield the processes (two cells, a host of three subnodes, the management node) and the node addresses."""
    manager, *cells = (f"127.0.0.1:{require_free_port('127.0.0.1', 0)}" for _ in range(4))
    settings = format_set_options(LONG_RUN_SETTINGS | {"federation.central_nodes": 2})
    with ExitStack() as stack:
        nodes = [
            stack.enter_context(CommandProcess(*arguments))
            for arguments in (
                ("central-node", "--cell", 0, "--listen", cells[0], "--manager", manager),
                ("central-node", "--cell", 1, "--listen", cells[1], "--manager", manager),
                ("subnode", "--central", cells[0], "--count", 3, "--wait", 60),
                ("ai-mgmt-node", "--listen", manager, "--scenario", "echo", "--out", tmp_path, *settings),
            )
        ]
        nodes[-1].wait_until(lambda: "individualized" in nodes[-1].output, "a round")
        yield nodes, manager, cells


def test_separately_started_nodes_execute_operator_commands(separate_nodes, tmp_path):
    (first_cell, *other_nodes, leader), manager, cells = separate_nodes
    result = cellfed.Result(tmp_path)

    assert "is in cell 0 already" in run_failing_command("handover", "ue-001", 0, "--central", cells[1])
    assert "the cells are 0 to 1" in run_failing_command("handover", "ue-001", 2, "--central", cells[1])
    with CommandProcess("central-node", "--cell", 5, "--listen", cells[2], "--manager", manager) as invalid_cell:
        assert "there is no cell 5" in invalid_cell.wait_for_exit(expected_status=1)
    assert "from cell 0 to cell 1" in run_command("handover", "ue-001", 1, "--central", cells[0])
    leader.wait_until(lambda: list_handovers(result), "the handover")
    first_cell.process.kill()
    leader.wait_until(lambda: "cell 0 offline" in leader.output, "a round without cell 0")
    run_command("stop", tmp_path)
    for node in (*other_nodes, leader):
        node.wait_for_exit()

    handover_causes = [(entry["subnode"], entry["cause"]) for entry in list_handovers(result)]
    assert handover_causes == [("ue-001", "operator"), ("ue-003", "reestablishment")]
    assert [(entry["cell"], entry["present"]) for entry in result.subnodes] == [(1, True)] * 3


def test_subnodes_leave_a_suspended_central_node_and_return_when_it_resumes(separate_nodes, tmp_path):
    (first_cell, *_, leader), *_ = separate_nodes

    first_cell.process.suspend()
    leader.wait_until(lambda: "cell 0 offline  3 subnodes" in leader.output, "all trained in cell 1")
    first_cell.process.resume()
    result = cellfed.Result(tmp_path)
    leader.wait_until(lambda: len(list_handovers(result)) == 4, "two came back", poll_interval_s=0.5)

    print(f"rounds paused for {np.diff([row['wall_s'] for row in result.rounds]).max():.1f} s")
    assert [entry["cause"] for entry in list_handovers(result)] == ["reestablishment"] * 2 + ["return"] * 2


def test_run_continues_while_a_central_node_is_suspended(tmp_path):
    with RunProcess(tmp_path, LONG_RUN_SETTINGS | {"federation.central_nodes": 3}) as run:
        run.wait_for_round(3)
        run.wait_for_child("central-node").suspend()
        run.wait_until(lambda: "offline  3 subnodes" in run.output, "all trained in the other cells")
        run_command("stop", tmp_path)
        run.wait_for_exit()

    assert [(entry["cause"], entry["outcome"]) for entry in list_handovers(run)] == [("reestablishment", "completed")]
