"""Finds the model files that a server offers: those of a run directory, or of one process's subnodes."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

from cellfed.api.results import Result
from cellfed.inference.model_set import ModelSet
from cellfed.inference.subnode_model import load_model
from cellfed_core.errors import CellfedError
from cellfed_core.storage.model_history import HistoryIndex
from cellfed_core.storage.run_directory import RunDirectory, read_document

if TYPE_CHECKING:
    from cellfed.inference.trained_model import TrainedModel

GLOBAL_NAME = "global"


class ModelFile(NamedTuple):
    """A version of a model, and the function that loads it."""

    version: int
    path: Path
    load: Callable[[], "TrainedModel"]


class ModelSource(Protocol):
    """The models of a server. Each call reads the disk, and raises CellfedError if the answer does not exist yet."""

    def list_names(self) -> list[str]:
        """Return the model names. The first one also answers as `default`."""

    def list_versions(self, name: str) -> list[int]:
        """Return the retained versions of the model `name`."""

    def find_file(self, name: str, version: int | None) -> ModelFile:
        """Return `version` of the model `name`, or its active version if that is None."""


class RunSource:
    """The global model and each subnode's model in the run at `path`; by default, in the newest run at any time."""

    def __init__(self, path: Path | None, subnode: str | None = None) -> None:
        """With `subnode`, only that subnode's model is offered."""
        self._path, self._subnode = path, subnode
        self._cached_run: tuple[object, Result] | None = None

    def list_names(self) -> list[str]:
        return list(self._get_subnode_ids(self._open_run().open_models()))

    def list_versions(self, name: str) -> list[int]:
        return [row["version"] for row in self._open_run().list_versions()]

    def find_file(self, name: str, version: int | None) -> ModelFile:
        models = (run := self._open_run()).open_models(version)
        subnode = self._get_subnode_ids(models).get(name, name)
        return ModelFile(models.version, models.find_file(subnode), lambda: run.model(subnode, version=models.version))

    def _open_run(self) -> Result:
        """Reuse the parsed scenario and summary until one of their files changes."""
        directory = RunDirectory.find_existing(self._path)
        key = [path.exists() and (path, path.stat().st_mtime_ns) for path in (directory.scenario, directory.summary)]
        if not self._cached_run or self._cached_run[0] != key:
            self._cached_run = key, Result(directory.path)
        return self._cached_run[1]

    def _get_subnode_ids(self, models: ModelSet) -> dict[str, str | None]:
        if self._subnode is not None:
            return {self._subnode: self._subnode}
        return {GLOBAL_NAME: None, **{f"subnode-{id}" if id == GLOBAL_NAME else id: id for id in models.subnodes}}


class SubnodeSource:
    """The models of the subnodes whose history directories the document at `path` lists, by id."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def list_names(self) -> list[str]:
        return list(self._read_directories())

    def list_versions(self, name: str) -> list[int]:
        return sorted(HistoryIndex.load(self._read_directories()[name]).get_entries_by_version())

    def find_file(self, name: str, version: int | None) -> ModelFile:
        index = HistoryIndex.load(directory := self._read_directories()[name])
        if not (entry := index.active if version is None else index.get_entries_by_version().get(version)):
            raise CellfedError(f"{name!r} has no {'active model yet' if version is None else f'version {version}'}")
        path = directory / entry.file_name
        return ModelFile(entry.version if version is None else version, path, lambda: load_model(path))

    def _read_directories(self) -> dict[str, Path]:
        if not self._path.exists():
            raise CellfedError("no subnode has joined a run yet")
        return {subnode: Path(directory) for subnode, directory in read_document(self._path)["subnodes"].items()}
