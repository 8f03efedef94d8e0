"""The rows of one subnode over time: fixed, replayed by period, appended to files, or generated in every round."""

import logging
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

import numpy as np

from cellfed_core.config.schema.data import Data
from cellfed_core.data.columns.features import align_shard_columns, select_columns
from cellfed_core.data.datasets.generators import GeneratedSource
from cellfed_core.data.partition import concatenate_rows
from cellfed_core.data.periods import get_last_period, select_current_rows
from cellfed_core.data.shard import Shard
from cellfed_core.errors import CellfedError, escape_unprintable
from cellfed_core.protocol import pb

log = logging.getLogger("cellfed")


class RowStream:
    """The rows of `shard`, each of which is available from its period. Without `data.replay_by`, that is period 0."""

    def __init__(self, shard: Shard, settings: Data) -> None:
        self.shard, self._settings, self._retention_rows = shard, settings, settings.retention_rows
        self.selection = 0, 0 if settings.replay_by else self.last_period
        """The first and last period of the rows that the learner holds."""

    @property
    def last_period(self) -> int:
        """The last period in which a known row arrives."""
        unlabelled = self.shard.unlabelled
        return max(get_last_period(self.shard), int(unlabelled.get_periods().max()) if unlabelled else 0)

    def has_changed(self) -> bool:
        """Return True if `receive_rows` would read a file."""
        return False

    def receive_rows(self, request: pb.MonitoringRequest) -> bool:
        """Load the rows that have arrived by the period of `request`. Return True if any file was read."""
        return False

    def select_rows(self, first_period: int, last_period: int) -> Shard:
        """Return the retained rows that arrived from `first_period` to `last_period`."""
        return select_current_rows(self.shard, first_period, last_period, self._retention_rows)

    def select_initial_rows(self) -> Shard:
        """Return the rows with which the subnode joins. A replay also declares the classes of its later periods."""
        if not self._settings.replay_by:
            return self.select_rows(0, self.last_period)
        targets = np.concatenate([self.shard.training.targets, self.shard.validation.targets])
        classes = tuple(np.unique(targets).tolist()) if targets.dtype.kind == "U" else ()
        return replace(self.select_rows(0, 0), later_classes=classes)


class FileRowStream(RowStream):
    """Reads the files again whenever `get_version` changes. `restore_parts` keeps the known rows in their splits."""

    def __init__(
        self,
        read_shard: Callable[[Data], Shard],
        get_version: Callable[[], Hashable],
        restore_parts: Callable[[Shard, Data, int], Shard],
        settings: Data,
        period: int,
    ) -> None:
        self._read_shard, self._get_version, self._restore_parts = read_shard, get_version, restore_parts
        self._version, self._warning = get_version(), ""
        super().__init__(restore_parts(read_shard(settings), settings, period), settings)

    def has_changed(self) -> bool:
        return self._get_version() != self._version

    def receive_rows(self, request: pb.MonitoringRequest) -> bool:
        if (version := self._get_version()) == self._version:
            return False
        self._version, settings = version, self._settings.model_copy(update={"growing": True})
        try:
            self.shard = self._restore_parts(self._align_columns(self._read_shard(settings)), settings, request.period)
        except (CellfedError, OSError) as error:  # The writer may be in the middle of a file.
            if self._warning != (warning := escape_unprintable(str(error))):
                log.warning("the new rows cannot be read, so the previous rows remain in use: %s", warning)
            self._warning = warning
            return False
        self._warning = ""
        return True

    def _align_columns(self, shard: Shard) -> Shard:
        names, aligned = self.shard.feature_names, align_shard_columns(shard, self.shard.feature_names, self._settings)
        if (
            aligned.feature_names != names
            or aligned.training.features.shape[1:] != self.shard.training.features.shape[1:]
        ):
            raise CellfedError("the feature columns have changed")
        if unlabelled := shard.unlabelled:
            features = select_columns(unlabelled.features, shard.feature_names, names, self._settings)
            unlabelled = replace(unlabelled, features=features)
        splits = {"training": aligned.training, "validation": aligned.validation, "test": aligned.test}
        return replace(shard, **splits, unlabelled=unlabelled, feature_names=names, feature_units=aligned.feature_units)  # type: ignore[arg-type]


class GeneratedRowStream(RowStream):
    """Generates `data.generated.rows_per_round` rows in each period. By default it retains its initial row count."""

    def __init__(self, source: GeneratedSource, subnode_id: str, settings: Data) -> None:
        super().__init__(source.load(subnode_id), settings)
        self._source, self._subnode_id = source, subnode_id
        self._retention_rows = settings.retention_rows or source.row_count
        self._batch_count = -(-self._retention_rows // settings.generated.rows_per_round)
        self._batches: dict[int, Shard] = {}
        self._moves: Sequence[pb.ScriptedMove] = ()

    def receive_rows(self, request: pb.MonitoringRequest) -> bool:
        self._moves = request.moves
        first_periods = request.period - self._batch_count, request.trained_period - self._batch_count
        self._batches = {
            period: batch
            for period, batch in self._batches.items()
            if any(first < period <= first + self._batch_count for first in first_periods)
        }
        return False

    def select_rows(self, first_period: int, last_period: int) -> Shard:
        periods = range(max(first_period, last_period - self._batch_count + 1), last_period + 1)
        batches = [self._get_batch(period) for period in periods or [last_period]]
        training, validation, test = map(concatenate_rows, zip(*(batch.splits for batch in batches), strict=True))
        shard = replace(self.shard, training=training, validation=validation, test=test)
        return select_current_rows(shard, 0, last_period, self._retention_rows)

    def _get_batch(self, period: int) -> Shard:
        if period and period not in self._batches:
            environments, fraction = ["", ""], 1.0
            for move in (move for move in self._moves if move.period <= period):
                environments = [environments[1], move.surroundings]
                fraction = min((period - move.period + 1) / move.duration_rounds, 1.0)
            self._batches[period] = self._source.generate_period(self._subnode_id, period, environments, fraction)
        return self._batches[period] if period else self.shard
