"""Tests that invalid input produces one error line and a nonzero exit status, and modifies no file."""

import socket

import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

from cellfed_core.storage.run_directory import get_runs_directory
from tests.cellfed.runtime.commands import RunProcess, run_failing_command
from tests.cluster import Cluster
from tests.system.hosts.test_keys import read_files

pytestmark = pytest.mark.thorough

TABLE_SCENARIO_TOML = (
    '[data]\npath = "rows.csv"\ntask = "regression"\nfeatures = ["x"]\ntargets = ["height"]\nsubnode_by = "site"\n'
)


@pytest.fixture
def finished_run(tmp_path):
    return Cluster(tmp_path, "echo", {"rounds": 2, "model.megabytes": 0.001}).run().directory


def test_unknown_setting_is_rejected_with_a_suggestion():
    assert "did you mean" in (line := run_failing_command("run", "echo", "--set", "federation.methd=fedavg"))
    assert "methd" in line


@pytest.mark.parametrize(
    ("csv_text", "expected_name"), [(None, "rows.csv"), ("site,x,y\n" + "a,1,2\nb,3,4\n" * 10, "height")]
)
def test_missing_file_or_column_is_named_in_the_error(tmp_path, csv_text, expected_name):
    (tmp_path / "table.toml").write_text(TABLE_SCENARIO_TOML)
    if csv_text:
        (tmp_path / "rows.csv").write_text(csv_text)
    assert expected_name in run_failing_command("run", tmp_path / "table.toml")
    assert not any(get_runs_directory().iterdir())


def test_port_in_use_is_reported():
    with socket.create_server(("127.0.0.1", 0)) as occupied_socket:
        port = occupied_socket.getsockname()[1]
        assert f"port {port} of 127.0.0.1: Address already in use" in run_failing_command("run", "echo", "--port", port)
    assert not any(get_runs_directory().iterdir())


@pytest.mark.parametrize("command", [["subnode", "--wait", 0], ["status"]], ids=lambda arguments: arguments[0])
def test_unreachable_central_node_is_reported(command):
    with socket.socket() as non_listening_socket:
        non_listening_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{non_listening_socket.getsockname()[1]}"
        assert f"no node responds at {address}" in run_failing_command(*command, "--central", address)


def test_nonempty_output_directory_is_never_overwritten(finished_run, tmp_path):
    original_contents = read_files(tmp_path)
    assert "holds a finished run" in run_failing_command("run", "echo", "--out", finished_run.path)
    assert "is not an empty directory" in run_failing_command("simulate", "echo", "--out", tmp_path)
    assert read_files(tmp_path) == original_contents


def test_settings_cannot_change_on_resuming(finished_run):
    assert "seed cannot change" in run_failing_command(
        "run", "echo", "--resume", "--out", finished_run.path, "--set", "seed=1"
    )


@pytest.mark.parametrize("name", ["scenario.toml", "status.json"])
def test_newer_file_format_is_rejected_with_the_file_name(finished_run, name):
    text = (path := finished_run.path / name).read_text()
    path.write_text(text.replace("format_version = 3", "format_version = 9").replace('version": 3', 'version": 9'))
    command = ["status"] if name == "status.json" else ["run", "echo", "--resume", "--out"]
    assert f"{name} has format version 9; this cellfed reads versions up to 3" in run_failing_command(
        *command, finished_run.path
    )


@pytest.mark.parametrize("node", ["central", "manager"])
def test_newer_checkpoint_format_is_rejected_and_the_files_are_unchanged(finished_run, node):
    finished_run.summary.unlink()
    for path in (finished_run.checkpoint / node).iterdir():
        with safe_open(path, "np") as file:
            tensors, metadata = {name: file.get_tensor(name) for name in file.keys()}, file.metadata()  # noqa: SIM118
        save_file(tensors, path, metadata | {"format_version": "9"})
    original_contents = read_files(finished_run.checkpoint / node)
    with RunProcess(finished_run.path, {}, "--resume") as run:
        last_line = run.wait_for_exit(expected_status=1).splitlines()[-1]
    assert last_line.endswith(f"{node}/round.2.safetensors has format version 9; this cellfed reads versions up to 3")
    assert read_files(finished_run.checkpoint / node) == original_contents
