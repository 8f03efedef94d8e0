"""Durable files are synced before and after their rename, with F_FULLFSYNC on macOS."""

import errno
import os
import stat
import sys

import pytest

from cellfed.scenarios import load_scenario
from cellfed_core.coordination.revocations import Revocations
from cellfed_core.privacy.ledger import PrivacyLedger
from cellfed_core.storage.run_directory import RunDirectory
from cellfed_core.storage.snapshots import Snapshot, SnapshotStore

fcntl = pytest.importorskip("fcntl")
F_FULLFSYNC = 51
WRITERS = {
    "privacy.json": lambda path: PrivacyLedger(RunDirectory(path), load_scenario("echo"), has_started=False),
    "revoked.json": lambda path: Revocations(path / "revoked.json").add_revocation("a", "run"),
    "round.1.durable.safetensors": lambda path: SnapshotStore(path).save_snapshot(1, Snapshot({}, {}), durable=True),
}


def emulate_macos(monkeypatch, on_full_sync):
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", F_FULLFSYNC, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", on_full_sync)


@pytest.mark.parametrize("name", WRITERS)
def test_file_is_synced_before_its_rename_and_the_directory_after(monkeypatch, tmp_path, name):
    calls = []

    def record_call(descriptor, command):
        calls.append((command, stat.S_ISDIR(os.fstat(descriptor).st_mode), (tmp_path / name).exists()))

    emulate_macos(monkeypatch, record_call)
    WRITERS[name](tmp_path)
    assert calls == [(F_FULLFSYNC, False, False), (F_FULLFSYNC, True, True)]


def test_only_an_unsupported_full_sync_is_ignored(monkeypatch, tmp_path):
    def fail_with_error_code(*_):
        raise OSError(error_code, os.strerror(error_code))

    emulate_macos(monkeypatch, fail_with_error_code)
    error_code = errno.EIO
    with pytest.raises(OSError, match="Input/output"):
        WRITERS["privacy.json"](tmp_path)
    error_code = errno.ENOTSUP
    WRITERS["privacy.json"](tmp_path)
    assert (tmp_path / "privacy.json").exists()
