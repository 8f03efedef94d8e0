"""The cache of the indexed runs that a viewer server has open."""

import time
from pathlib import Path

from cellfed.viewer.run_view import RunView
from cellfed_core.storage.run_directory import RunDirectory

MIN_CACHED_RUNS, MAX_CACHED_RUNS = 4, 32
IDLE_TIMEOUT_S = 90.0
"""Longer than the polling interval of a background tab, which browsers throttle to one minute."""


class RunViewCache:
    """An LRU cache that grows from MIN_CACHED_RUNS to MAX_CACHED_RUNS while open tabs poll its entries."""

    def __init__(self) -> None:
        self._entries: dict[Path, tuple[RunView, float]] = {}

    def get_view(self, path: Path) -> RunView:
        """Return the view of the run at `path`, and evict the idle entries."""
        view = self._entries.pop(path)[0] if path in self._entries else RunView(RunDirectory(path))
        self._entries[path] = (view, now_s := time.monotonic())
        for cached_path, (_, accessed_s) in list(self._entries.items())[:-MIN_CACHED_RUNS]:
            if now_s - accessed_s > IDLE_TIMEOUT_S or len(self._entries) > MAX_CACHED_RUNS:
                del self._entries[cached_path]
        return view
