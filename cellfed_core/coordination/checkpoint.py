"""The central node's checkpoint. The management node saves the models first, and each subnode saves its local state."""

import math
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import xxhash

from cellfed_core.coordination.member import Member
from cellfed_core.coordination.progress import Progress
from cellfed_core.errors import CellfedError
from cellfed_core.storage.migrations.central_checkpoint import upgrade_central_checkpoint
from cellfed_core.storage.run_directory import RunDirectory, read_document, write_document
from cellfed_core.storage.snapshots import Snapshot, SnapshotStore


@dataclass
class Checkpoint:
    """The central node's state after a finished round."""

    progress: Progress = field(default_factory=Progress)
    members: dict[str, Member] = field(default_factory=dict)
    variants: list[str] = field(default_factory=list)
    pending: Snapshot = field(default_factory=lambda: Snapshot({}, {}))
    """The uploads in flight or, with several central nodes, the federation's state; in the stored format version."""


def get_or_create_run_id(directory: RunDirectory) -> str:
    """Return the id of the run in `directory`, which separates runs on a shared Redis and in other nodes' state."""
    path = directory.checkpoint / "run.json"
    if not path.exists():
        write_document(path, {"run": secrets.token_hex(8)})
    return str(read_document(path)["run"])


def reopen_run(directory: RunDirectory, changed_settings: Mapping[str, tuple[Any, Any]]) -> None:
    """Clear `stopped_by` in the newest checkpoint in `directory`, so that the run can resume.

    `changed_settings` maps setting names to (old, new) values, and is stored for the Resumed event.
    """
    snapshots = SnapshotStore(directory.checkpoint / "central")
    if changed_settings:
        all_changes = read_pending_changes(directory) | dict(changed_settings)
        write_document(_get_changes_path(directory), {"changed": all_changes})
    for round_number in snapshots.list_rounds()[-1:]:
        if (snapshot := snapshots.load_snapshot(round_number)) and snapshot.metadata["progress"]["stopped_by"]:
            snapshot.metadata["progress"]["stopped_by"] = ""
            snapshots.save_snapshot(round_number, snapshot)


def read_pending_changes(directory: RunDirectory) -> dict[str, Any]:
    """Return the (old, new) values of the changed settings in `directory` that are not yet in the trace."""
    return dict(read_document(path)["changed"]) if (path := _get_changes_path(directory)).exists() else {}


def discard_pending_changes(directory: RunDirectory) -> None:
    """Delete the record of changed settings in `directory`."""
    _get_changes_path(directory).unlink(missing_ok=True)


def read_finished_round_count(directory: RunDirectory) -> int:
    """Return the round of the newest checkpoint in `directory`, or 0 if there is none."""
    return max(SnapshotStore(directory.checkpoint / "central").list_rounds(), default=0)


def read_initial_subnodes(directory: RunDirectory, count: int) -> list[str]:
    """Return the ids of the launched subnodes among the first `count` members of the run in `directory`.

    External subnodes that joined instead of a rejected initial subnode are excluded.
    """
    snapshots = SnapshotStore(directory.checkpoint / "central")
    newest_snapshot = next(filter(None, map(snapshots.load_snapshot, reversed(snapshots.list_rounds()))), None)
    initial_members = (
        upgrade_central_checkpoint(newest_snapshot, method="").metadata["members"][:count] if newest_snapshot else []
    )
    return [
        member["id"]
        for member in initial_members
        if not member["private_data"] and member["identity"] == initial_members[0]["identity"]
    ]


def _get_changes_path(directory: RunDirectory) -> Path:
    return directory.checkpoint / "changes.json"


class CheckpointStore:
    """Saves and loads the checkpoints in `directory` of a run of `method`. `is_due` selects the rounds to save."""

    def __init__(
        self, directory: RunDirectory, method: str, is_due: Callable[[Progress], bool] = lambda _: True
    ) -> None:
        self._method, self._is_due = method, is_due
        self._snapshots = SnapshotStore(directory.checkpoint / "central")
        self._variants_directory = directory.checkpoint / "variants"
        self._get_variant_checksum = cache(self._compute_variant_checksum)

    def save_checkpoint(
        self,
        progress: Progress,
        members: Mapping[str, Member],
        variants: Iterable[str],
        snapshot_pending_uploads: Callable[[], Snapshot],
        durable: bool,
    ) -> None:
        """Save `progress`, `members`, the ids in `variants` and the uploads in flight, if a checkpoint is due.

        `snapshot_pending_uploads` is only called in that case. With `durable`, the file is flushed to disk.
        """
        if not self._is_due(progress):
            return
        metadata: dict[str, Any] = {"progress": progress, "members": list(members.values()), "variants": list(variants)}
        metadata["checksums"] = {variant: self._get_variant_checksum(variant) for variant in variants}
        uploads, payloads, _ = snapshot_pending_uploads()
        snapshot = Snapshot(metadata | {"pending": uploads}, payloads)
        self._snapshots.save_snapshot(progress.finished_rounds, snapshot, durable)

    def load_newest_first(self, before_round: int | None = None) -> Iterator[Checkpoint]:
        """Yield the intact checkpoints, newest first; only those before `before_round`, if it is provided."""
        for round_number in reversed(self._snapshots.list_rounds()):
            if (before_round is None or round_number < before_round) and (
                snapshot := self._snapshots.load_snapshot(round_number)
            ):
                metadata = upgrade_central_checkpoint(snapshot, self._method).metadata
                for variant, checksum in metadata["checksums"].items():
                    if self._get_variant_checksum(variant) != checksum:
                        raise CellfedError(f"the initial model in {self._variants_directory} is damaged")
                members = {fields["id"]: Member(**fields) for fields in metadata["members"]}
                for member in members.values():  # JSON writes NaN as null
                    member.metrics = {
                        name: math.nan if value is None else value for name, value in member.metrics.items()
                    }
                pending = Snapshot(metadata["pending"], snapshot.arrays, snapshot.format_version)
                yield Checkpoint(Progress(**metadata["progress"]), members, metadata["variants"], pending)

    def _compute_variant_checksum(self, variant: str) -> str:
        paths = (self._variants_directory / f"{variant}.{extension}" for extension in ("model", "weights"))
        return "".join(xxhash.xxh3_64_hexdigest(path.read_bytes()) for path in paths)

    @property
    def has_checkpoint(self) -> bool:
        return bool(self._snapshots.list_rounds())
