"""The index of the models that a subnode keeps on its own disk."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

from cellfed_core.storage.run_directory import read_document, write_document


class HistoryEntry(NamedTuple):
    """One model. Its file is named after its content, and never changes."""

    version: int
    digest: str
    spec_digest: str
    """Identifies the model's structure and scaling, which a new class changes."""

    @property
    def file_name(self) -> str:
        return f"{self.digest}.safetensors"


def get_history_directory(model_path: Path) -> Path:
    """Return the directory of the history that belongs to the subnode's model file `model_path`."""
    return model_path.parent / "versions" / model_path.stem


@dataclass
class HistoryIndex:
    """The contents of `index.json`. Replacing that file is the one step that switches the active model."""

    active: HistoryEntry | None = None
    best_global: HistoryEntry | None = None
    published: dict[int, HistoryEntry] = field(default_factory=dict)
    """The subnode's model in each published version that it was asked about."""
    is_pinned: bool = False
    order: str = ""
    """The id of the last applied rollback order."""
    run: str = ""

    @classmethod
    def load(cls, directory: Path) -> "HistoryIndex":
        """Return the index in `directory`, or an empty one if there is none."""
        if not (path := directory / "index.json").exists():
            return cls()
        document = read_document(path)
        active, best_global = (document[key] and HistoryEntry(*document[key]) for key in ("active", "best_global"))
        published = {int(version): HistoryEntry(*entry) for version, entry in document["published"].items()}
        return cls(active, best_global, published, document["is_pinned"], document["order"], document["run"])

    def save(self, directory: Path, durable: bool) -> None:
        """Atomically write the index to `directory`. With `durable`, also flush it to disk."""
        entries = {key: entry and list(entry) for key in ("active", "best_global") for entry in [getattr(self, key)]}
        published = {str(version): list(entry) for version, entry in self.published.items()}
        write_document(directory / "index.json", asdict(self) | entries | {"published": published}, durable)

    def find_entry(self, version: int) -> HistoryEntry | None:
        """Return the subnode's model in the published `version`: the last one recorded up to then."""
        return self.published.get(max((number for number in self.published if number <= version), default=-1))

    def get_entries_by_version(self) -> dict[int, HistoryEntry]:
        """Return the models that can be requested by version: the published ones and the active one."""
        return ({self.active.version: self.active} if self.active else {}) | self.published

    def list_entries(self) -> list[HistoryEntry]:
        """Return every model that the index refers to."""
        return list(dict.fromkeys(filter(None, (self.active, self.best_global, *self.published.values()))))
