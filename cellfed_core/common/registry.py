"""Registries of named extensions. A scenario or message contains only the name; the code is installed on the node."""

import importlib
import runpy
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from cellfed_core.errors import PROJECT_PACKAGES, TORCH_MISSING_MESSAGE, CellfedError, suggest_choice

Entry = TypeVar("Entry")


class Registry(Generic[Entry]):
    """Maps names to extensions of one kind. As a decorator, it registers a function or class under its `__name__`."""

    _entries_by_kind: ClassVar[dict[str, dict[str, Any]]] = {}

    def __init__(
        self, kind: str, built_in: Collection[str] = (), normalize_name: Callable[[str], str] = str, package: str = ""
    ) -> None:
        """Create a registry that shares its entries with all others of the same `kind`.

        Built-in entries that are registered lazily are either listed in `built_in`, or defined in a `package` that
        imports quickly. `normalize_name` converts an entry's `__name__` to its registered name.
        """
        self.kind, self._built_in_names, self._normalize_name, self._package = kind, built_in, normalize_name, package
        self._entries: dict[str, Entry] = self._entries_by_kind.setdefault(kind, {})

    @property
    def entries(self) -> dict[str, Entry]:
        if self._package:
            importlib.import_module(self._package)
        return self._entries

    @classmethod
    def list_all_entries(cls) -> list[tuple[str, str, Any]]:
        """Return (kind, name, entry) for the entries of all registries."""
        return [(kind, *entry) for kind, entries in cls._entries_by_kind.items() for entry in entries.items()]

    def __call__(self, entry: Entry) -> Entry:
        return self.named(self._normalize_name(entry.__name__))(entry)  # type: ignore[attr-defined]

    def named(self, name: str) -> Callable[[Entry], Entry]:
        """Return a decorator that registers an entry as `name`."""

        def register(entry: Entry) -> Entry:
            if self.is_built_in(name) and get_entry_package(entry) not in PROJECT_PACKAGES:
                raise CellfedError(f"{name!r} is a built-in {self.kind}; choose another name")
            self.entries[name] = entry
            return entry

        return register

    def is_built_in(self, name: str) -> bool:
        """Return whether cellfed itself provides the entry `name`."""
        return name in self._built_in_names or (
            name in self.entries and get_entry_package(self.entries[name]) in PROJECT_PACKAGES
        )

    def __getitem__(self, name: str) -> Entry:
        if name not in self.entries:
            raise CellfedError(f"unknown {self.kind} {name!r}; {suggest_choice(name, self.entries)}")
        return self.entries[name]


def get_entry_package(entry: object) -> str:
    """Return the top-level package that defines `entry`."""
    return str(getattr(getattr(entry, "measure", entry), "__module__", "")).partition(".")[0]


def load_plugins(paths: Iterable[str | Path]) -> None:
    """Execute the plugin files in `paths`. Their registrations persist for the lifetime of the process."""
    for path in paths:
        if not Path(path).is_file():
            raise CellfedError(f"plugin {path} does not exist")
        try:
            runpy.run_path(str(path), run_name=Path(path).stem)
        except ModuleNotFoundError as error:
            if error.name != "torch":
                raise
            raise CellfedError(f"plugin {path} {TORCH_MISSING_MESSAGE}") from None


@contextmanager
def plugin_scope(paths: Iterable[str | Path]) -> Iterator[None]:
    """On exit, unregister the entries that the plugin files in `paths` registered within the block.

    Entries from modules that they import are retained, since Python does not execute a cached module again.
    """
    registries, files = Registry._entries_by_kind, list(paths)
    previous_entries = {kind: dict(entries) for kind, entries in registries.items()}
    try:
        yield
    finally:
        stems = {Path(path).stem.partition(".")[0] for path in files}
        for kind, entries in registries.items():
            plugin_packages = stems - set(PROJECT_PACKAGES)
            for name in [name for name, entry in entries.items() if get_entry_package(entry) in plugin_packages]:
                del entries[name]
                if name in previous_entries.get(kind, {}):
                    entries[name] = previous_entries[kind][name]
