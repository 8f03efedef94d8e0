"""Model files and summary entries from before a run was extended, retained for absent subnodes."""

from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

import xxhash

from cellfed_core.coordination.member import Member
from cellfed_core.storage.run_directory import RunDirectory, read_document, write_document

# The fields of a summary entry that describe the model file.
MODEL_FIELDS = ("type", "own_share", "metric", "metrics", "test_rows")


def archive_summary(directory: RunDirectory) -> None:
    """Move the entries of summary.json in `directory` to an archive, with model file checksums, to reopen the run."""
    if directory.summary.exists():
        entries = {
            subnode: entry | {"checksum": checksum}
            for subnode, entry in read_document(directory.summary)["subnodes"].items()
            if (checksum := _compute_checksum(directory.get_model_path(subnode)))
        }
        write_document(_get_archive_path(directory), {"subnodes": entries}, durable=True)
        directory.summary.unlink()


class PreviousModels:
    """Decides which archived model files and summary entries remain valid."""

    def __init__(
        self, directory: RunDirectory, members: Mapping[str, Member], active: Container[str], scripted: Container[str]
    ) -> None:
        self._directory, self._members, self._active, self._scripted = directory, members, active, scripted
        path = _get_archive_path(directory)
        self._entries: dict[str, dict[str, Any]] = read_document(path)["subnodes"] if path.exists() else {}

    def is_retained(self, subnode: str) -> bool:
        """Return True if `subnode` is absent and has not trained since its model file was written.

        A subnode in `scripted` is excluded, so that its model does not depend on where the run was stopped.
        """
        if subnode in self._active or subnode in self._scripted or not (entry := self._get_matching_entry(subnode)):
            return False
        return bool(entry.get("last_counted_round") == self._members[subnode].last_upload_round)

    def describe_absent(self, subnode: str) -> dict[str, Any]:
        """Return the summary fields of the absent `subnode`, whose last measurement was not of the saved model."""
        if entry := self._get_matching_entry(subnode):
            return {field: entry[field] for field in MODEL_FIELDS if field in entry}
        return {"metric": None, "metrics": {}}

    def _get_matching_entry(self, subnode: str) -> dict[str, Any] | None:
        entry = self._entries.get(subnode)
        return (
            entry if entry and entry["checksum"] == _compute_checksum(self._directory.get_model_path(subnode)) else None
        )


def _compute_checksum(path: Path) -> str | None:
    return xxhash.xxh3_64_hexdigest(path.read_bytes()) if path.exists() else None


def _get_archive_path(directory: RunDirectory) -> Path:
    return directory.checkpoint / "previous_models.json"
