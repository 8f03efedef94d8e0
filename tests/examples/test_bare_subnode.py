"""examples/bare-subnode attaches to real processes."""

import subprocess
import sys
from contextlib import contextmanager

from cellfed import Result
from cellfed_core.storage.run_directory import RunDirectory
from tests.cellfed.traces.commands import run_cli, spawn_cli, wait_for_address
from tests.paths import ROOT
from tests.system.hosts.waiting import wait_until

EXAMPLES = ROOT / "examples"
PROJECT_PACKAGES = ("cellfed", "cellfed_core", "central_node", "ai_mgmt_node", "subnode")
# A module that is None in sys.modules cannot be imported.
ISOLATED_SCRIPT = f"""
import runpy, sys
sys.modules.update(dict.fromkeys({PROJECT_PACKAGES}))
runpy.run_path({str(EXAMPLES / "bare-subnode/bare_subnode.py")!r}, run_name="__main__")
"""


@contextmanager
def start_bare_subnode(*arguments):
    with subprocess.Popen([sys.executable, "-c", ISOLATED_SCRIPT, *arguments]) as process:
        try:
            yield process
        finally:
            process.terminate()


def test_bare_subnode_attaches_and_its_uploads_are_aggregated(tmp_path):
    directory, invitation = RunDirectory(tmp_path / "run"), tmp_path / "invitation"
    run_cli("invite", "--output", invitation)
    changes = ["--set=rounds=1000000", "--set=federation.min_round_s=0.2"]
    trace = Result(directory.path).trace

    def count_aggregations(subnode, *processes):
        assert all(process.poll() is None for process in processes)
        assert not any(trace("Rejected"))
        return len(list(trace("Aggregation", node=subnode)))

    with spawn_cli("run", EXAMPLES / "bare-subnode/linear.toml", *changes, "--out", directory.path) as run:
        address = wait_for_address(directory, run)
        wait_until(lambda: count_aggregations("campus", run), "the first round", poll_interval_s=0.1)
        with start_bare_subnode(address, invitation, EXAMPLES / "own-data-compose/private/harbour.csv") as subnode:
            wait_until(
                lambda: count_aggregations("harbour", run, subnode) >= 3,
                "three rounds with harbour",
                poll_interval_s=0.1,
            )

    assert [record["step"] for record in trace("LocalModelUpload", node="harbour")][:3] == ["S1107", "S22", "S22"]
    # "harbour" has a lower path loss than every initial subnode, so its training must shift the global model.
    errors_db = [record["fields"]["metrics"]["rmse"] for record in trace("Measurement", node="harbour")]
    assert errors_db[1] < 0.9 * errors_db[0]
