"""The published model versions of a run: `versions/N/` has `version.json` and a `models/` like the run's."""

import os
import secrets
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from cellfed_core.common.portability import rename_with_retry
from cellfed_core.errors import CellfedError
from cellfed_core.storage.run_directory import RunDirectory, read_document, write_document

MAX_VERSIONS = 10
# Older versions are deleted beyond this total size, but the newest two and a pinned one are always retained.
MAX_HISTORY_BYTES = 1 << 30


class RollbackOrder(NamedTuple):
    """The operator's last rollback. `version` is None once it is released."""

    id: str = ""
    version: int | None = None


def link_file(source: Path, destination: Path) -> None:
    """Hard-link `source` as `destination`, or copy it on a file system without hard links."""
    try:
        os.link(source, destination)
    except OSError:
        shutil.copy(source, destination)


@dataclass(frozen=True)
class VersionStore:
    """Reads and writes the versions of `run`. A version appears and disappears by one rename, so it is always whole."""

    run: RunDirectory

    @property
    def path(self) -> Path:
        return self.run.versions

    def list_versions(self) -> list[int]:
        """Return the retained version numbers in ascending order."""
        names = [path.name for path in self.path.iterdir()] if self.path.is_dir() else []
        return sorted(int(name) for name in names if name.isdecimal())

    def get_directory(self, version: int) -> RunDirectory:
        """Return the directory of `version`, whose model paths are those of a run directory."""
        return RunDirectory(self.path / str(version))

    def read_version(self, version: int) -> dict[str, Any]:
        """Return the document of `version`. Raise CellfedError if it is not retained."""
        if not (path := self.get_directory(version).path / "version.json").exists():
            retained = ", ".join(map(str, self.list_versions())) or "none"
            raise CellfedError(f"{self.run.path} has no version {version}; the retained versions are: {retained}")
        return read_document(path)

    def get_active_version(self) -> int | None:
        """Return the version that a rollback pinned, or else the newest; None if there is no version."""
        versions, pinned_version = self.list_versions(), self.read_order().version
        return pinned_version if pinned_version in versions else max(versions, default=None)

    def read_order(self) -> RollbackOrder:
        """Return the last rollback order, or an empty one."""
        if not (path := self.run.rollback_order).exists():
            return RollbackOrder()
        document = read_document(path)
        return RollbackOrder(document["id"], document["version"])

    def write_order(self, version: int | None, order_id: str = "") -> None:
        """Pin `version`, or release the pin if it is None. With a new `order_id`, a live run informs its subnodes."""
        order = RollbackOrder(order_id or secrets.token_hex(4), version)
        write_document(self.run.rollback_order, order._asdict(), durable=True)

    def create_staging_directory(self) -> RunDirectory:
        """Return an empty directory for the next version, after deleting what an interrupted publication left."""
        for name in (".staging", ".deleted"):
            shutil.rmtree(self.path / name, ignore_errors=True)
        (staging := RunDirectory(self.path / ".staging")).models.mkdir(parents=True)
        return staging

    def commit_version(self, staging: RunDirectory, document: dict[str, Any], version_bytes: int) -> None:
        """Publish `staging` with `document`, then delete the versions beyond the limits and those of replayed rounds.

        `version_bytes` is the size of one version's models.
        """
        version, pinned_version = document["version"], self.read_order().version
        if version == pinned_version and self.get_directory(version).path.exists():
            return shutil.rmtree(staging.path)
        write_document(staging.path / "version.json", document)
        self._delete_version(version)
        rename_with_retry(staging.path, self.get_directory(version).path)
        retained_count = max(2, min(MAX_VERSIONS, MAX_HISTORY_BYTES // max(version_bytes, 1)))
        versions = self.list_versions()
        retained = {pinned_version, *versions[: versions.index(version) + 1][-retained_count:]}
        for expired_version in set(versions) - retained:
            self._delete_version(expired_version)

    def _delete_version(self, version: int) -> None:
        with suppress(FileNotFoundError):
            rename_with_retry(self.get_directory(version).path, self.path / ".deleted")
            shutil.rmtree(self.path / ".deleted")
