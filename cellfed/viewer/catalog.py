"""The runs and studies that a viewer server exposes, keyed by their URL names."""

from collections.abc import Sequence
from pathlib import Path

from cellfed.studies.study_directory import STUDY_LOCK, is_study_directory
from cellfed_core.errors import CellfedError
from cellfed_core.storage.run_directory import RunDirectory, get_runs_directory


class RunCatalog:
    """The directories in `paths` or, if empty, the current contents of `runs/`. Keys are never joined to paths."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.is_watching = not paths
        self._provided_paths: dict[str, Path] = {}
        for path in paths:
            directory = path if is_study_directory(path) else RunDirectory.find_existing(path).path
            name = directory.resolve().name
            unique_name = f"{name}~{len(self._provided_paths) + 1}" if name in self._provided_paths else name
            self._provided_paths[unique_name] = directory

    def __str__(self) -> str:
        return " and ".join(map(str, self._provided_paths.values())) or f"the newest run in {get_runs_directory()}/"

    @property
    def second_run_key(self) -> str | None:
        """The key of the run to compare with the first, if two were provided."""
        keys = [key for key, path in self._provided_paths.items() if not is_study_directory(path)]
        return keys[1] if len(keys) > 1 else None

    def list_entries(self) -> dict[str, Path]:
        """Return the runs and studies by key, with the default entry first."""
        if not self.is_watching:
            return self._provided_paths
        marker_files = [*get_runs_directory().glob("*/scenario.toml"), *get_runs_directory().glob(f"*/{STUDY_LOCK}")]
        marker_files.sort(key=lambda marker_file: -marker_file.stat().st_mtime_ns)
        return {marker_file.parent.name: marker_file.parent for marker_file in marker_files}

    def list_study_runs(self, study: str) -> dict[str, Path]:
        """Return the run directories of the study with the key `study`, by key."""
        marker_files = sorted(self.list_entries()[study].glob("runs/*/scenario.toml"))
        return {f"{study}/{marker_file.parent.name}": marker_file.parent for marker_file in marker_files}

    def list_runs(self) -> dict[str, Path]:
        """Return all run directories by key, including those of studies."""
        run_paths: dict[str, Path] = {}
        for key, path in self.list_entries().items():
            run_paths |= self.list_study_runs(key) if is_study_directory(path) else {key: path}
        return run_paths

    def find_entry(self, key: str | None) -> tuple[str, Path]:
        """Return the key and path of entry `key`, or of the default entry if `key` is None."""
        entries = self.list_entries()
        if not entries:
            raise CellfedError(f"waiting for a run to appear in {get_runs_directory()}/")
        key = key or next(iter(entries))
        study = key.partition("/")[0]
        if study != key and study in entries:
            entries = self.list_study_runs(study)
        if key not in entries:
            raise CellfedError(f"this link is to the run {key!r:.80}, which this viewer does not have")
        return key, entries[key]
