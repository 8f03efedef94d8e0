"""Identifies study directories. Separate so that the viewer can use it without importing the study engine."""

from pathlib import Path

from cellfed_core.storage.locks import acquire_lock

STUDY_LOCK = "study.lock"


def is_study_directory(path: Path) -> bool:
    """Return whether `path` contains a study lock file."""
    return (path / STUDY_LOCK).exists()


def is_study_running(path: Path) -> bool:
    """Return whether a command holds the lock of the study at `path`."""
    with (path / STUDY_LOCK).open("rb") as lock:
        return not acquire_lock(lock, shared=True)
