"""The state that never leaves a subnode: the method's state, kept layers, optimizer state and error feedback."""

import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from cellfed_core.config.schema.data import Data
from cellfed_core.data.shard import Shard
from cellfed_core.data.splitting.growth import RowHashes, restore_previous_parts
from cellfed_core.methods.state import State, deserialize_state, serialize_state
from cellfed_core.protocol.layout import Layout, Vector
from cellfed_core.storage.formats import FORMAT_VERSION
from cellfed_core.storage.migrations.subnode_checkpoint import upgrade_subnode_checkpoint
from cellfed_core.storage.run_directory import encode_file_name
from cellfed_core.storage.snapshots import FLUSH_INTERVAL_S, Snapshot, SnapshotStore, select_arrays
from subnode.client.state_arrays import Arrays, StateArrays, split_optimizer_states

# The last acknowledged round, and one whose upload may still be discarded.
CACHED_ROUND_COUNT = 2
_EMPTY_SNAPSHOT = Snapshot({}, {})


class RoundState(NamedTuple):
    """A subnode's local state after one round."""

    method_state: State
    kept_weights: Vector | None
    optimizers: dict[str, Arrays]
    """Each optimizer's state, by the name that the method passed to `local.fit`."""
    feedback: dict[str, Vector]
    """The compression residuals, by bundle and part."""


class LocalStateStore:
    """Stores the state of the last rounds, so that an unacknowledged round can be rolled back.

    Snapshots are written to `directory`, if it is provided: after each round if `saves_every_round`, and otherwise by
    `save_pending`.
    """

    def __init__(self, directory: Path | None, saves_every_round: bool = True) -> None:
        self._directory, self._saves_every_round = directory, saves_every_round
        self._unsaved_row_hashes: dict[Path, RowHashes] = {}
        self._snapshots = SnapshotStore(directory) if directory else None
        self._history: dict[int, Snapshot] = {}
        self._unsaved_rounds: set[int] = set()
        self._flushed_at = time.monotonic()

    def has_round(self, round_number: int) -> bool:
        """Return True if an intact snapshot of `round_number` exists, and cache it."""
        if (
            round_number not in self._history
            and self._snapshots
            and (snapshot := self._snapshots.load_snapshot(round_number))
        ):
            self._history[round_number] = snapshot
        return round_number in self._history

    @property
    def is_persistent(self) -> bool:
        return self._directory is not None

    @property
    def is_empty(self) -> bool:
        return not self._history

    def load_state(self, acknowledged_round: int, layout: Layout) -> RoundState:
        """Return a mutable copy of the newest state up to `acknowledged_round`.

        Later states are retained: an upload that is in flight when a run ends still counts in an extension.
        """
        metadata, arrays, _ = self._load_newest(acknowledged_round, layout) or _EMPTY_SNAPSHOT
        if not metadata or metadata.get("size", _compute_model_size(layout)) != _compute_model_size(layout):
            # a new class has changed the model's sizes
            return RoundState({}, None, {}, {})
        arrays, optimizers = split_optimizer_states(arrays, metadata["optimizers"])
        return RoundState(
            deserialize_state(metadata["method"], arrays, layout),
            arrays.get("kept"),
            optimizers,
            select_arrays(arrays, "feedback/"),
        )

    def roll_back(self, acknowledged_round: int) -> None:
        """Discard the states after `acknowledged_round`, whose uploads were not accepted. Call this before training."""
        while self._history and (last_round := max(self._history)) > acknowledged_round:
            del self._history[last_round]
        if self._snapshots:
            self._snapshots.discard_after(acknowledged_round)

    def _load_newest(self, max_round: int, layout: Layout) -> Snapshot | None:
        rounds = {*self._history, *(self._snapshots.list_rounds() if self._snapshots else ())}
        for round_number in sorted(rounds, reverse=True):
            if round_number <= max_round and self.has_round(round_number):
                if self._history[round_number].format_version < FORMAT_VERSION:
                    self._history[round_number] = upgrade_subnode_checkpoint(self._history[round_number], layout)
                return self._history[round_number]
        return None

    def commit_round(self, round_number: int, snapshot: Snapshot | None) -> None:
        """Store `snapshot` as the state after `round_number`. None means that the state is empty."""
        if snapshot is None:
            if not self._history:
                return
            snapshot = Snapshot({"method": serialize_state({}, {}), "optimizers": []}, {})
        self._history = dict(sorted((self._history | {round_number: snapshot}).items())[-CACHED_ROUND_COUNT:])
        if self._snapshots and self._saves_every_round:
            if durable := time.monotonic() - self._flushed_at > FLUSH_INTERVAL_S:
                self._flushed_at = time.monotonic()
            self._snapshots.save_snapshot(round_number, snapshot, durable)
        else:
            self._unsaved_rounds = (self._unsaved_rounds | {round_number}) & self._history.keys()

    def apply_stored_split(
        self, shard: Shard, surroundings: str, settings: Data, may_change: bool, period: int = 0
    ) -> Shard:
        """Return `shard` with each known row in its previous split: training, validation or test.

        The row hashes are stored per `surroundings`. New rows arrive in `period`, and are an error unless `may_change`.
        """
        directory = (self._directory or Path()) / encode_file_name(f"rows-{surroundings}")
        stored_snapshot = SnapshotStore(directory).load_snapshot(0) if self._directory else None
        previous_hashes = self._unsaved_row_hashes.get(directory) or (
            stored_snapshot.arrays if stored_snapshot else None
        )
        shard, hashes = restore_previous_parts(shard, previous_hashes, settings or Data(), may_change, period)
        if hashes is not previous_hashes:
            self._unsaved_row_hashes[directory] = hashes
        if self._saves_every_round:
            self._save_row_hashes()
        return shard

    def save_pending(self) -> None:
        """Write the snapshots and row hashes that are not on disk yet."""
        self._save_row_hashes()
        for round_number in sorted(self._unsaved_rounds & self._history.keys()):
            if self._snapshots:
                self._snapshots.save_snapshot(round_number, self._history[round_number])
        self._unsaved_rounds.clear()

    def _save_row_hashes(self) -> None:
        while self._directory and self._unsaved_row_hashes:
            directory, hashes = self._unsaved_row_hashes.popitem()
            SnapshotStore(directory).save_snapshot(0, Snapshot({}, hashes))

    def delete_files(self) -> None:
        """Delete this subnode's state directory, and the run's state directory if that is then empty."""
        if self._directory:
            shutil.rmtree(self._directory, ignore_errors=True)
            with suppress(OSError):
                self._directory.parent.rmdir()


def build_snapshot(round_state: RoundState, layout: Layout) -> Snapshot | None:
    """Return `round_state` as a snapshot for a model with `layout`, or None if the state is empty."""
    optimizers = {name: optimizer_state for name, optimizer_state in round_state.optimizers.items() if optimizer_state}
    arrays = {f"feedback/{key}": array for key, array in round_state.feedback.items()}
    arrays |= {} if round_state.kept_weights is None else {"kept": round_state.kept_weights}
    if not (arrays or optimizers or round_state.method_state):
        return None
    serialized_state = serialize_state(round_state.method_state, arrays)
    metadata = {"method": serialized_state, "optimizers": list(optimizers), "size": _compute_model_size(layout)}
    return Snapshot(metadata, StateArrays(arrays, list(optimizers.values())))


def _compute_model_size(layout: Layout) -> int:
    return sum(part.size for part in layout.values())
