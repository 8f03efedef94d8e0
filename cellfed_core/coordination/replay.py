"""Reloads a run from a checkpoint after a failure, a bounded number of times."""

import logging

from cellfed_core.errors import CellfedError, escape_unprintable

log = logging.getLogger("cellfed")
MAX_REPLAYS = 20
# Limit across all causes. It exceeds MAX_REPLAYS, whose error names the subnode.
MAX_RELOADS = 30


class ReplayRequiredError(Exception):
    """Requests a reload from the newest checkpoint, or from the newest one before `before_round`."""

    def __init__(self, reason: str, before_round: int | None = None) -> None:
        super().__init__(reason)
        self.before_round = before_round

    def log_warning(self) -> None:
        """Log the reason and the recovery action."""
        action = "the round will be replayed" if self.before_round is None else "rolling back one round"
        log.warning("%s; %s", escape_unprintable(str(self)), action)


class ReloadLimit:
    """Ends a run that repeatedly reloads a checkpoint without exceeding its highest finished round."""

    def __init__(self) -> None:
        self._max_finished_rounds, self._reload_count = 0, 0

    def record_reload(self, finished_rounds: int, reason: str) -> None:
        """Count a reload at `finished_rounds`. Raise with `reason` after MAX_RELOADS reloads without progress."""
        if finished_rounds > self._max_finished_rounds:
            self._max_finished_rounds, self._reload_count = finished_rounds, 0
        self._reload_count += 1
        if self._reload_count > MAX_RELOADS:
            round = self._max_finished_rounds + 1
            raise CellfedError(f"the run was reloaded {MAX_RELOADS} times without finishing round {round}: {reason}")
