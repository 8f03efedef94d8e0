"""Starting, joining, stopping and resuming a run."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys

import psutil
import pytest

import cellfed
from cellfed_core.transport.addresses import require_free_port
from tests.cellfed.runtime.commands import (
    LONG_RUN_SETTINGS,
    CommandProcess,
    RunProcess,
    format_set_options,
    have_exited,
    run_failing_command,
    run_to_completion,
)
from tests.cellfed.traces.commands import run_cli as invoke_cli
from tests.cluster import read_model_bytes, read_trace_records
from tests.system.hosts.waiting import wait_until

pytestmark = pytest.mark.thorough

STATEFUL_SETTINGS = {"federation.method": "fedavgm", "uplink.compression": "topk", "model.megabytes": 0.001}


def test_missing_redis_logs_one_line_and_falls_back_to_grpc(tmp_path):
    output = run_to_completion(tmp_path / "run", {"rounds": 3}, env={**os.environ, "PATH": str(tmp_path)})
    assert [line for line in output.splitlines() if "redis" in line.lower().replace(str(tmp_path).lower(), "")] == [
        "redis-server is not installed, so broadcasts go to each subnode over gRPC."
    ]
    assert {record["mode"] for record in read_trace_records(tmp_path / "run")} == {"unicast", None}
    assert read_model_bytes(tmp_path / "run") == read_model_bytes(
        cellfed.simulate("echo", set={"rounds": 3}).directory.path
    )


def test_subnode_attaches_to_a_running_job_and_killing_it_does_not_block_rounds(tmp_path):
    with RunProcess(tmp_path, LONG_RUN_SETTINGS | {"federation.method": "individualized"}) as run:
        run.wait_for_round(1)
        with CommandProcess("subnode", "--central", run.address, "--id", "ue-005") as attaching_subnode:
            attaching_subnode.wait_until(
                lambda: any(run.trace("Aggregation", node="ue-005")), "upload aggregation", poll_interval_s=0.2
            )
            run.wait_for_round(run.finished_rounds + 1)
        run.wait_for_round(run.finished_rounds + 3)  # Completes well before the 30-minute round deadline.
        steps = [record["step"] for record in run.trace(node="ue-005") if record["step"].startswith("S11")]
        (leave_record,) = run.trace("Left")
    assert steps == sorted(steps)
    assert sorted(set(steps)) == [f"S110{step_number}" for step_number in range(1, 8)]
    assert (leave_record["destinations"], leave_record["fields"]["reason"]) == (["ue-005"], "its stream failed")


def test_separate_nodes_exit_and_delete_their_state_when_training_ends(tmp_path, monkeypatch):
    monkeypatch.setenv("CELLFED_STATE", str(tmp_path))
    central_address, manager_address = (f"127.0.0.1:{require_free_port('127.0.0.1', 0)}" for _ in range(2))
    settings = format_set_options(STATEFUL_SETTINGS | {"rounds": 3, "federation.subnodes": 2})
    with (
        CommandProcess("ai-mgmt-node", "--listen", manager_address) as manager_process,
        CommandProcess(
            "central-node", "echo", *settings, "--listen", central_address, "--manager", manager_address
        ) as central_process,
        CommandProcess("subnode", "--central", central_address, "--count", 2, "--wait", 200) as subnode_process,
    ):
        for node in (subnode_process, central_process, manager_process):
            node.wait_for_exit()
    assert [path.name for path in (*tmp_path.glob("subnodes/*"), *tmp_path.glob("manager/*"))] == ["identity"]


@pytest.mark.parametrize(
    ("signal_number", "expected_status"), [(signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)]
)
def test_an_interrupted_run_leaves_no_process_and_resumes_to_the_same_models(tmp_path, signal_number, expected_status):
    settings = STATEFUL_SETTINGS | {"rounds": 40, "federation.subnodes": 3, "federation.min_round_s": 0.1}
    with RunProcess(tmp_path, settings) as run:
        run.wait_for_round(2)
        children = run.process.children(recursive=True)
        run.process.send_signal(signal_number)
        output = run.wait_for_exit(expected_status)
        wait_until(lambda: have_exited(children), "the nodes to end", 0.05)
        stopped_after = run.finished_rounds
    assert ("add --resume to continue" in output) == (signal_number == signal.SIGINT)
    assert json.loads(invoke_cli("status", tmp_path, "--json").output)["state"] == "stopped"
    assert "LocalModelUpload" in invoke_cli("trace", tmp_path, "--round", 2).output
    assert "unfinished run" in run_failing_command("simulate", "echo", "--out", tmp_path)

    run_to_completion(tmp_path, {}, "--resume")

    resumed = cellfed.Result(tmp_path)
    assert [record["fields"]["finished_rounds"] for record in resumed.trace("Resumed")] == [stopped_after]
    assert [row["round"] for row in resumed.rounds] == list(range(1, 41))
    assert read_model_bytes(tmp_path) == read_model_bytes(cellfed.simulate("echo", set=settings).directory.path)


def test_stop_ends_a_live_run_with_the_models_of_its_last_round(tmp_path):
    with RunProcess(tmp_path, LONG_RUN_SETTINGS) as run:
        run.wait_for_round(2)
        assert "after its current round" in invoke_cli("stop", tmp_path).output
        assert "when stopped" in run.wait_for_exit()
    rounds = cellfed.Result(tmp_path).summary["rounds"]
    assert read_model_bytes(tmp_path) == read_model_bytes(
        cellfed.simulate("echo", set=LONG_RUN_SETTINGS | {"rounds": rounds}).directory.path
    )


def test_central_node_exits_after_the_stop_command(tmp_path, monkeypatch):
    """In a container, the `stop` command would be killed if the central node exited first."""
    monkeypatch.setenv("CELLFED_STATE", str(tmp_path))
    address, settings = (
        f"127.0.0.1:{require_free_port('127.0.0.1', 0)}",
        LONG_RUN_SETTINGS | {"federation.topology": "direct"},
    )
    delayed_exit_script = "import atexit, sys; atexit.register(sys.stdin.read); from cellfed.cli import main; main()"
    with (
        CommandProcess("central-node", "echo", *format_set_options(settings), "--listen", address) as central,
        CommandProcess("subnode", "--central", address, "--count", 3, "--wait", 200),
    ):
        central.wait_until(lambda: re.search("^round [1-9]", central.output, re.MULTILINE), "a round")
        with subprocess.Popen(
            [sys.executable, "-c", delayed_exit_script, "stop"], stdin=subprocess.PIPE
        ) as stop_process:
            central.wait_until(lambda: "Finished." in central.output, "the end of training")
            with pytest.raises(psutil.TimeoutExpired):
                central.process.wait(1)
        assert stop_process.returncode == 0
        central.wait_for_exit()


def test_an_interrupted_simulation_is_stopped_or_resumed_at_its_last_round(tmp_path):
    settings = STATEFUL_SETTINGS | {"rounds": 10**6, "federation.subnodes": 3}
    with CommandProcess("simulate", "echo", *format_set_options(settings), "--out", tmp_path / "run") as command:
        command.wait_until(lambda: "round " in command.output.replace("round 0", ""), "a round")
        command.process.send_signal(signal.SIGINT)
        assert "add --resume to continue" in command.wait_for_exit(130)
    shutil.copytree(tmp_path / "run", tmp_path / "copy")

    assert "when stopped" in invoke_cli("stop", tmp_path / "copy").output
    rounds = cellfed.Result(tmp_path / "copy").summary["rounds"]
    cellfed.simulate("echo", set={"rounds": rounds + 2}, out=tmp_path / "run", resume=True)

    for name, round_count in (("copy", rounds), ("run", rounds + 2)):
        uninterrupted = cellfed.simulate("echo", set=settings | {"rounds": round_count})
        assert read_model_bytes(tmp_path / name) == read_model_bytes(uninterrupted.directory.path)
        (resumed,) = cellfed.Result(tmp_path / name).trace("Resumed")
        assert resumed["fields"]["finished_rounds"] == rounds
