"""Selects the models of a run: those of one published version, or the final ones."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cellfed_core.errors import CellfedError, suggest_choice
from cellfed_core.storage.model_history import HistoryIndex, get_history_directory
from cellfed_core.storage.run_directory import RunDirectory, format_model_file_name
from cellfed_core.storage.versions import VersionStore


@dataclass(frozen=True)
class ModelSet:
    """The global model and the subnodes' models of `run` at `version`, with their files in `directory`."""

    run: RunDirectory
    directory: RunDirectory
    version: int
    subnodes: Mapping[str, Mapping[str, Any]]
    """Each member's `type` and `metric`, by id."""
    global_untrained_reason: str
    is_private: bool
    test_only: tuple[str, ...] = ()
    """The ids that have only test rows, and so use the global model."""

    @classmethod
    def open_version(cls, run: RunDirectory, version: int, is_private: bool, test_only: tuple[str, ...]) -> "ModelSet":
        """Return the published `version` of `run`. With `is_private`, the subnodes' models are in their histories."""
        document = (store := VersionStore(run)).read_version(version)
        subnodes = {subnode: {"type": "global"} for subnode in test_only} | document["subnodes"]
        reason = document["global_untrained"] or ""
        return cls(run, store.get_directory(version), version, subnodes, reason, is_private, test_only)

    def get_path(self, subnode: str | None) -> Path:
        """Return the path of the model of `subnode`, or of the global model if it is None. It may not exist."""
        if subnode is None or not self.is_private or self.directory == self.run:
            return self.directory.get_model_path(subnode)
        final_path = self.run.subnode_models / format_model_file_name(subnode)
        if self.run.summary.exists() and self.version == max(VersionStore(self.run).list_versions()):
            return final_path
        entry = HistoryIndex.load(history_directory := get_history_directory(final_path)).find_entry(self.version)
        return history_directory / entry.file_name if entry else self.directory.get_model_path(subnode)

    def find_file(self, subnode: str | None) -> Path:
        """Return the model file of `subnode`, or of the global model. Raise CellfedError if it has no usable one."""
        if subnode is not None and subnode not in self.subnodes:
            raise CellfedError(f"the run has no subnode {subnode!r}; {suggest_choice(subnode, self.subnodes)}")
        subnode = None if subnode in self.test_only else subnode
        if not (path := self.get_path(subnode)).exists():
            is_final = self.directory == self.run
            owner = "the run" if is_final else f"version {self.version}"
            if subnode is None:
                raise CellfedError(f"{owner} has no global model; name a subnode")
            cause = "; under [privacy] it stays on the subnode's own disk" * self.is_private
            raise CellfedError(f"{owner} {'ended without' if is_final else 'has no model of'} {subnode!r}{cause}")
        if subnode is None and (reason := self.global_untrained_reason):
            raise CellfedError(
                f"this run's global model was not trained for use, as {reason}; "
                f"name a subnode, such as {next(iter(self.subnodes))!r}, or train again with a method such as fedavgm"
            )
        return path
