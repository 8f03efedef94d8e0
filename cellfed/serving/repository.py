"""Keeps the served models in memory, and switches each to its new version between two requests."""

import logging
import time
from contextlib import suppress
from dataclasses import dataclass

from cellfed.inference.trained_model import TrainedModel
from cellfed.serving.sources import ModelFile, ModelSource
from cellfed_core.errors import CellfedError, describe_error, escape_unprintable

log = logging.getLogger("cellfed")

DEFAULT_NAME = "default"
REFRESH_INTERVAL_S = 0.1
MAX_LOADED_MODELS = 64
MAX_LOAD_ATTEMPTS = 3


class ModelNotFoundError(CellfedError):
    """The source has no such model or version."""


class ModelNotReadyError(CellfedError):
    """The model has no usable active version yet."""


@dataclass
class LoadedModel:
    """One version of a model. Its weights never change: a switch replaces the whole object."""

    name: str
    version: int
    model: TrainedModel
    file_identity: tuple[int, int]
    expires_at: float = 0.0


class ModelRepository:
    """Loads the models of `source` on demand."""

    def __init__(self, source: ModelSource) -> None:
        self.source = source
        self._loaded: dict[tuple[str, int | None], LoadedModel] = {}
        self._last_failure = ""

    def get_model(self, name: str, version: int | None = None) -> LoadedModel:
        """Return `version` of the model `name`, by default the active one. If that fails to load, keep the previous."""
        key = name, version
        if (loaded := self._loaded.get(key)) and time.monotonic() < loaded.expires_at:
            return loaded
        try:
            loaded = self._load_current(name, version, loaded)
        except CellfedError as error:
            if loaded is None or version is not None:
                raise
            if str(error) != self._last_failure:
                log.warning("%s", escape_unprintable(f"{name!r} stays at version {loaded.version}: {error}"))
            self._last_failure = str(error)
        loaded.expires_at = time.monotonic() + REFRESH_INTERVAL_S
        self._loaded.pop(key, None)
        self._loaded = dict([*self._loaded.items(), (key, loaded)][-MAX_LOADED_MODELS:])
        return loaded

    def _load_current(self, name: str, version: int | None, previous: LoadedModel | None) -> LoadedModel:
        """Retry a failure: a publication may delete the files of an old version while they are being read."""
        for _ in range(MAX_LOAD_ATTEMPTS - 1):
            with suppress(ModelNotReadyError):
                return self._load_once(name, version, previous)
        return self._load_once(name, version, previous)

    def _load_once(self, name: str, version: int | None, previous: LoadedModel | None) -> LoadedModel:
        try:
            name, file = self._find_file(name, version)
            identity = _get_file_identity(file)
            if previous and previous.file_identity == identity:
                return LoadedModel(name, file.version, previous.model, identity)
            model = file.load()
            if _get_file_identity(file) != identity:
                raise CellfedError(f"version {file.version} was replaced while it was loading")
        except ModelNotFoundError:
            raise
        except Exception as error:  # A plugin's module may raise anything.
            raise (ModelNotReadyError if version is None else ModelNotFoundError)(describe_error(error)) from None
        return LoadedModel(name, file.version, model, identity)

    def _find_file(self, name: str, version: int | None) -> tuple[str, ModelFile]:
        if name in (names := self.source.list_names()):
            return name, self.source.find_file(name, version)
        if name != DEFAULT_NAME:
            raise ModelNotFoundError(f"there is no model {name[:64]!r}; the models are {', '.join(names[:20])}")
        return names[0], self.source.find_file(names[0], version)


def _get_file_identity(file: ModelFile) -> tuple[int, int]:
    status = file.path.stat()
    return status.st_ino, status.st_mtime_ns
