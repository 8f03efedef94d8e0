"""Loads the model that a subnode saved on its own disk."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from cellfed_core.common.registry import load_plugins, plugin_scope
from cellfed_core.config.schema.data import Data
from cellfed_core.errors import CellfedError
from cellfed_core.storage.model_files import read_data_settings
from cellfed_core.storage.model_history import HistoryIndex, get_history_directory

if TYPE_CHECKING:
    from cellfed.inference.trained_model import ModelFactory, TrainedModel


def load_model(
    path: Path | str,
    factory: "ModelFactory | None" = None,
    plugins: Iterable[Path | str] | None = None,
    version: int | None = None,
) -> "TrainedModel":
    """Load the model file `path` without a run directory. A custom module needs its `factory` or `plugins`.

    `version` selects an earlier model from the history that the subnode keeps beside `path`.
    """
    if not Path(path).is_file():
        raise CellfedError(f"{path} is not a file")
    index = HistoryIndex.load(history_directory := get_history_directory(Path(path)))
    if version is not None:
        entries = index.get_entries_by_version()
        if version not in entries:
            retained = ", ".join(map(str, sorted(entries))) or "none"
            raise CellfedError(f"{path} has no version {version}; the retained versions are: {retained}")
        path = history_directory / entries[version].file_name
    elif (
        index.active
        and (active_path := history_directory / index.active.file_name).exists()
        and active_path.samefile(path)
    ):
        path = active_path  # A running subnode may replace `path` between two reads, but never this file.
    if (settings := read_data_settings(Path(path))) is None:
        raise CellfedError(f"{path} was not saved by a subnode; name its run's directory")
    from cellfed.inference.trained_model import TrainedModel

    with plugin_scope(files := list(plugins or [])):
        load_plugins(files)
        return TrainedModel(Path(path), Data.model_validate_json(settings), factory)
