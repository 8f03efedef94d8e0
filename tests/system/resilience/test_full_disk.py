"""A run on a file system that becomes full: a small tmpfs in a private mount namespace."""

import subprocess

import pytest

import cellfed
from cellfed_core.storage.snapshots import SnapshotStore
from tests.cellfed.runtime.commands import RunProcess, run_to_completion
from tests.cluster import read_model_bytes
from tests.requirements import skip_unless

pytestmark = pytest.mark.thorough

UNSHARE = ["unshare", "--map-root-user", "--mount"]
TMPFS_WRAPPER_SCRIPT = (
    'mount -t tmpfs -o size=$1 tmpfs "$2" || exit; disk=$2; shift 2; "$@"; s=$?; cp -r "$disk" "$disk.copy"; exit $s'
)


# The large model's checkpoint is the first write to fail. With the small one, it is the trace.
@pytest.mark.parametrize(("megabytes", "size"), [(0.2, "1700k"), (0.0001, "200k")], ids=["checkpoint", "trace"])
def test_full_disk_gives_a_one_line_error_and_the_run_resumes_from_its_last_round(tmp_path, megabytes, size):
    (disk := tmp_path / "disk").mkdir()
    probe = subprocess.run([*UNSHARE, "mount", "-t", "tmpfs", "tmpfs", disk], capture_output=True, timeout=60)
    skip_unless(probe.returncode == 0, "needs mount namespaces")
    settings = {"rounds": 60, "federation.subnodes": 4, "federation.method": "fedavgm", "model.megabytes": megabytes}

    with RunProcess(disk, settings, prefix=[*UNSHARE, "sh", "-c", TMPFS_WRAPPER_SCRIPT, "sh", size, disk]) as run:
        (error_line,) = [
            line
            for line in run.wait_for_exit(expected_status=1).splitlines()
            if not line.startswith(("Running", "round"))
        ]
    assert "No space left on device" in error_line
    assert str(disk) in error_line

    copy = tmp_path / "disk.copy"
    last_saved_round = max(SnapshotStore(copy / "checkpoint/central").list_rounds())
    run_to_completion(copy, {}, "--resume")
    assert 0 < last_saved_round == next(cellfed.Result(copy).trace("Resumed"))["fields"]["finished_rounds"]
    assert read_model_bytes(copy) == read_model_bytes(cellfed.simulate("echo", set=settings).directory.path)
