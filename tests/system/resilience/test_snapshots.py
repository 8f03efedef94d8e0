"""A checkpoint either loads exactly as it was saved or is rejected."""

from contextlib import suppress

import numpy as np
from safetensors.numpy import save_file

import cellfed
from cellfed_core.errors import CellfedError
from cellfed_core.storage.snapshots import Snapshot, SnapshotStore

SAVED_SNAPSHOT = Snapshot({"age": 12.5}, {"a": np.arange(6, dtype=np.float32).reshape(2, 3).T, "steps": np.array(7)})


def convert_to_builtins(snapshot):
    return snapshot and (
        snapshot.metadata,
        {name: (array.dtype, array.tolist()) for name, array in snapshot.arrays.items()},
    )


def test_bit_flip_or_truncation_never_loads_a_different_snapshot(tmp_path, caplog):
    (snapshots := SnapshotStore(tmp_path)).save_snapshot(1, SAVED_SNAPSHOT)
    assert convert_to_builtins(snapshots.load_snapshot(1)) == convert_to_builtins(SAVED_SNAPSHOT)
    (path,) = tmp_path.iterdir()
    original = path.read_bytes()
    flipped = [
        original[:offset] + bytes([original[offset] ^ bit]) + original[offset + 1 :]
        for offset in range(len(original))
        for bit in (1, 3, 16)
    ]
    for damaged in [*flipped, *(original[:length] for length in range(len(original)))]:
        path.write_bytes(damaged)
        with suppress(CellfedError):  # the corruption may have increased the format version
            assert convert_to_builtins(snapshots.load_snapshot(1)) in (None, convert_to_builtins(SAVED_SNAPSHOT))
    assert caplog.messages[-1] == f"{path} is damaged, and is not used"


def test_a_checkpoint_of_version_1_needs_no_checksum(tmp_path):
    save_file({"a": np.ones(2)}, tmp_path / "round.4.safetensors", {"format_version": "1", "facts": "{}"})
    assert SnapshotStore(tmp_path).load_snapshot(4).arrays["a"].tolist() == [1, 1]


def test_model_files_are_readable_only_by_their_owner():
    directory = cellfed.simulate("echo", set={"rounds": 1, "model.megabytes": 0.001}).directory
    assert {path.stat().st_mode & 0o077 for path in directory.path.rglob("*.safetensors")} == {0}
