"""The layout of a run directory, and functions that read and write its files."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import orjson

from cellfed_core.common.portability import rename_durably, rename_with_retry
from cellfed_core.errors import CellfedError
from cellfed_core.storage.formats import FORMAT_VERSION, validate_format_version
from cellfed_core.storage.locks import acquire_lock


def get_runs_directory() -> Path:
    """Return the default parent of run directories: `$CELLFED_RUNS`, or else `runs`."""
    return Path(os.environ.get("CELLFED_RUNS", "runs"))


def encode_file_name(subnode_id: str) -> str:
    """Percent-encode `subnode_id` for use in a file name."""
    return quote(subnode_id, safe="")


def format_model_file_name(subnode_id: str) -> str:
    """Return the name of the model file of `subnode_id`."""
    return f"subnode-{encode_file_name(subnode_id)}.safetensors"


@dataclass(frozen=True)
class RunDirectory:
    """The paths of the files of the run that is stored at `path`."""

    path: Path

    @classmethod
    def allocate_new(cls, name: str) -> "RunDirectory":
        """Return an unused directory under `runs/`, named after `name` and the current time, without creating it."""
        stem = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
        names = (stem if suffix == 1 else f"{stem}-{suffix}" for suffix in range(1, 10**6))
        return cls(next(get_runs_directory() / name for name in names if not (get_runs_directory() / name).exists()))

    @classmethod
    def find_latest(cls) -> "RunDirectory | None":
        """Return the run under `runs/` whose scenario was written last, or None if there is no run."""
        scenario_paths = sorted(get_runs_directory().glob("*/scenario.toml"), key=lambda path: path.stat().st_mtime_ns)
        return cls(scenario_paths[-1].parent) if scenario_paths else None

    @classmethod
    def find_existing(cls, path: Path | None) -> "RunDirectory":
        """Return the run at `path`, which is its directory or its trace file. None selects the latest run."""
        if path and path == cls(path.parent).trace and path.is_file():
            path = path.parent
        directory = cls(path) if path else cls.find_latest()
        if directory is None:
            raise CellfedError(f"there is no run in {get_runs_directory()}/; name a run directory")
        if not (directory.scenario.exists() or directory.trace.exists()):
            raise CellfedError(f"{directory.path} is not a run directory: it has no scenario.toml or trace.jsonl")
        return directory

    @property
    def scenario(self) -> Path:
        return self.path / "scenario.toml"

    @property
    def trace(self) -> Path:
        return self.path / "trace.jsonl"

    @property
    def rounds(self) -> Path:
        return self.path / "rounds.csv"

    @property
    def measurements(self) -> Path:
        return self.path / "measurements.jsonl"

    @property
    def status(self) -> Path:
        return self.path / "status.json"

    @property
    def summary(self) -> Path:
        return self.path / "summary.json"

    @property
    def checkpoint(self) -> Path:
        return self.path / "checkpoint"

    @property
    def address(self) -> Path:
        """The file with the address on which the central node last listened."""
        return self.checkpoint / "address"

    @property
    def models(self) -> Path:
        return self.path / "models"

    @property
    def versions(self) -> Path:
        return self.path / "versions"

    @property
    def rollback_order(self) -> Path:
        return self.versions / "rollback.json"

    def get_model_path(self, subnode_id: str | None = None) -> Path:
        """Return the path of the model file of `subnode_id`, or of the global model if it is None."""
        if subnode_id is None:
            return self.models / "global.safetensors"
        private_path = self.subnode_models / format_model_file_name(subnode_id)
        return private_path if private_path.exists() else self.models / private_path.name

    @property
    def subnode_models(self) -> Path:
        """The directory in which, under `[privacy]`, the subnodes that the run launched save their models."""
        return self.path / "subnode-models"

    @property
    def privacy(self) -> Path:
        return self.path / "privacy.json"

    @contextmanager
    def hold_lock(self) -> Iterator[None]:
        """Hold the central node's exclusive lock. The operating system releases it if the process exits."""
        self.checkpoint.mkdir(parents=True, exist_ok=True)
        with (self.checkpoint / "lock").open("ab") as lock:
            if not acquire_lock(lock, timeout_s=1.0):  # is_live() may briefly hold a shared lock
                raise CellfedError(f"another central node is running in {self.path}")
            yield

    def is_live(self) -> bool:
        """Return True if a central node holds the run's lock."""
        if not (self.checkpoint / "lock").exists():
            return False
        with (self.checkpoint / "lock").open("rb") as lock:
            return not acquire_lock(lock, shared=True)


def read_complete_lines(path: Path) -> list[bytes]:
    """Return the lines of the file at `path`, without an unterminated last line. A missing file has no lines."""
    return path.read_bytes().split(b"\n")[:-1] if path.exists() else []


def write_atomically(path: Path, content: bytes | memoryview, durable: bool = False) -> None:
    """Replace the file at `path` with `content`. With `durable`, also flush it so that it survives a power loss."""
    temporary_path = path.with_name(f".{path.name}.partial")
    temporary_path.write_bytes(content)
    (rename_durably if durable else rename_with_retry)(temporary_path, path)


def write_document(path: Path, document: dict[str, Any], durable: bool = False) -> None:
    """Atomically write `document` to `path` as JSON with a `format_version`. With `durable`, also flush it to disk."""
    options = orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE
    write_atomically(path, orjson.dumps({"format_version": FORMAT_VERSION, **document}, option=options), durable)


def read_document(path: Path) -> dict[str, Any]:
    """Return the JSON document at `path`. Raise CellfedError if it is missing, corrupt or of a newer format."""
    if not path.exists():
        raise CellfedError(f"{path} does not exist yet")
    try:
        document: dict[str, Any] = orjson.loads(path.read_bytes())
    except orjson.JSONDecodeError as error:
        raise CellfedError(f"{path} is damaged: {error}") from None
    validate_format_version(document.get("format_version"), path)
    return document
