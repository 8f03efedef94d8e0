"""The ids that the operator has revoked."""

import time
from pathlib import Path
from typing import Any

from cellfed_core.security.invitations import Invitation
from cellfed_core.security.keys import get_state_directory
from cellfed_core.storage.run_directory import RunDirectory, read_document, write_document

FILE_NAME = "revoked.json"


class Revocations:
    """Revoked subnode ids, persisted in the state directory and in the run directory."""

    def __init__(self, path: Path | None = None) -> None:
        """`path` is outside any run directory, since an invitation is valid for later runs too."""
        self._paths = [path] if path else []
        self._revoked = _read_entries(path) if path else {}

    @classmethod
    def load_from_state_directory(cls) -> "Revocations":
        """Load the revocations that apply to all runs."""
        return cls(get_state_directory() / FILE_NAME)

    def bind_to_run(self, directory: RunDirectory) -> None:
        """Also read and write the copy in `directory`, which applies wherever and however that run is resumed."""
        if (path := directory.checkpoint / FILE_NAME) not in self._paths:
            self._paths.append(path)
            for subnode, entry in _read_entries(path).items():
                _merge_entry(self._revoked, subnode, entry)

    def add_revocation(self, subnode: str, run_id: str) -> None:
        """Record that `subnode` is revoked in `run_id`, in every bound file."""
        entry = {"at": time.time(), "runs": [run_id]}
        _merge_entry(self._revoked, subnode, entry)
        for path in self._paths:
            entries = _read_entries(path)  # Another run may have added entries.
            _merge_entry(entries, subnode, entry)
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_document(path, {"revoked": entries}, durable=True)

    def is_revoked(self, subnode: str, run_id: str, invitation: Invitation | None) -> bool:
        """Return True if `subnode` is revoked. Without an `invitation` (shared token), only `run_id` is considered."""
        if not (entry := self._revoked.get(subnode)):
            return False
        return bool(invitation.issued_at <= entry["at"] if invitation else run_id in entry["runs"])


def _read_entries(path: Path) -> dict[str, Any]:
    return dict(read_document(path)["revoked"]) if path.exists() else {}


def _merge_entry(entries: dict[str, Any], subnode: str, entry: dict[str, Any]) -> None:
    previous = entries.get(subnode, entry)
    entries[subnode] = {"at": max(previous["at"], entry["at"]), "runs": sorted({*previous["runs"], *entry["runs"]})}
