"""Stores a subnode's active model and its earlier versions."""

import logging
from collections.abc import Callable
from pathlib import Path

from cellfed_core.common.portability import rename_durably, rename_with_retry
from cellfed_core.errors import CellfedError, escape_unprintable
from cellfed_core.protocol.layout import Vectors
from cellfed_core.storage.model_history import HistoryEntry, HistoryIndex, get_history_directory
from cellfed_core.storage.versions import MAX_VERSIONS, link_file

log = logging.getLogger("cellfed")

SaveFunction = Callable[[Path], None]


class ModelHistory:
    """The models of one subnode in one run. After a crash at any step, the index refers only to whole files."""

    def __init__(self, run_id: str, model_path: Path | None, is_standalone: bool, saves_at_once: bool) -> None:
        """Open the history of `run_id` beside `model_path`; without a path, it is in memory only.

        With `is_standalone`, writes are durable and `model_path` itself holds the active model. Unless `saves_at_once`,
        changes are written by `save_pending`.
        """
        self.directory = model_path and get_history_directory(model_path)
        self._active_path = model_path if is_standalone else None
        self._saves_at_once = saves_at_once
        self._unsaved: dict[str, tuple[Vectors, SaveFunction]] = {}
        self.index, self._is_dirty = HistoryIndex(run=run_id), False
        try:
            if self.directory and (stored_index := HistoryIndex.load(self.directory)).run == run_id:
                self.index = stored_index
                self._link_active_model()
        except (CellfedError, OSError) as error:
            log.warning("the subnode's model history is not used: %s", escape_unprintable(str(error)))

    def add_model(self, entry: HistoryEntry, weights: Vectors, save: SaveFunction) -> None:
        """Provide the `weights` of `entry`, and the function that writes its file, before the index refers to it."""
        self._unsaved[entry.digest] = weights, save

    def load_weights(self, entry: HistoryEntry, read_file: Callable[[Path], Vectors]) -> Vectors | None:
        """Return the weights of `entry`, using `read_file` if they are on disk; None if they are missing or damaged."""
        if entry.digest in self._unsaved:
            return self._unsaved[entry.digest][0]
        try:
            return read_file(self.directory / entry.file_name) if self.directory else None
        except (CellfedError, OSError) as error:
            log.warning("version %d is not usable: %s", entry.version, escape_unprintable(str(error)))
            return None

    def record_publication(self, version: int, entry: HistoryEntry) -> None:
        """Record `entry` as the model of `version`. Evict the oldest versions, and those of replayed rounds."""
        earlier = sorted(item for item in self.index.published.items() if item[0] < version)
        self.index.published = dict([*earlier, (version, entry)][-MAX_VERSIONS:])

    def commit(self) -> None:
        """Apply the changes to `index`."""
        digests = {entry.digest for entry in self.index.list_entries()}
        self._unsaved = {digest: model for digest, model in self._unsaved.items() if digest in digests}
        self._is_dirty = True
        if self._saves_at_once:
            self.save_pending()

    def save_pending(self) -> None:
        """Write the new model files, then the index, and only then delete the files that it no longer refers to."""
        if not (self.directory and self._is_dirty):
            return
        for directory in (self.directory.parent.parent, self.directory.parent, self.directory):
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        durable, entries = self._active_path is not None, self.index.list_entries()
        for entry in entries:
            if entry.digest in self._unsaved:
                self._unsaved[entry.digest][1](temporary_path := self.directory / ".new")
                (rename_durably if durable else rename_with_retry)(temporary_path, self.directory / entry.file_name)
                del self._unsaved[entry.digest]
        self.index.save(self.directory, durable)
        self._link_active_model()
        retained_names = {"index.json", *(entry.file_name for entry in entries)}
        for path in self.directory.iterdir():
            if path.name not in retained_names:
                path.unlink()
        self._is_dirty = False

    def _link_active_model(self) -> None:
        if self._active_path and self.directory and self.index.active:
            (temporary_path := self.directory / ".active").unlink(missing_ok=True)
            link_file(self.directory / self.index.active.file_name, temporary_path)
            rename_with_retry(temporary_path, self._active_path)
