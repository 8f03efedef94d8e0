"""A subnode's side of monitoring: load the new rows, score the active model on them, and report drift."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from cellfed_core.data.partition import concatenate_rows, index_rows
from cellfed_core.data.periods import get_last_period, select_newest_rows, select_periods
from cellfed_core.data.shard import Rows, Shard
from cellfed_core.errors import describe_error, escape_unprintable
from cellfed_core.models.defined_metrics import UndefinedMetricError
from cellfed_core.protocol import pb
from cellfed_core.protocol.layout import Vector
from subnode.data.drift import LOSS_Z_THRESHOLD, MIN_ROWS, compute_loss_ratio, compute_rank_z_score, find_feature_shift
from subnode.learners.learner import RowLearner

if TYPE_CHECKING:
    from subnode.client.local_round import RoundHandler

log = logging.getLogger("cellfed")

# Bounds the cost of one check.
MAX_COMPARED_ROWS = 1000
# Smaller batches of new rows are tested together with the preceding ones.
MIN_BATCH_ROWS = 12


@dataclass
class RowMonitor:
    """Answers MonitoringRequests. A response depends only on the request, the rows of `learner` and the model."""

    learner: RowLearner
    _has_failed: bool = False

    async def handle_request(self, handler: "RoundHandler", request: pb.MonitoringRequest) -> None:
        """Load the rows of `request` into the learner of `handler`, and send the responses."""
        report, measurement, connection = pb.MonitoringReport(), pb.Measurement(of_own_model=True), handler.connection
        drift = await handler.host.executor.run(lambda: self._check_rows(handler, request, report, measurement))
        if measurement.metrics or measurement.HasField("new_rows_metric"):
            await connection.send(measurement)
        if drift is not None:
            await connection.send(drift)
            if not drift.from_inputs:
                await handler.activation.fall_back(connection.round - 1, request.loss)
        await connection.send(report)

    def _check_rows(
        self,
        handler: "RoundHandler",
        request: pb.MonitoringRequest,
        report: pb.MonitoringReport,
        measurement: pb.Measurement,
    ) -> pb.DriftReport | None:
        stream, settings, weights, drift = self.learner.stream, handler.settings, handler.get_active_weights(), None
        has_read_files = stream.receive_rows(request)
        period = request.period if settings.data.replay_by else max(request.period, stream.last_period)
        shard = stream.select_rows(request.first_period, period)
        new_rows = [select_periods(rows, request.previous_period + 1, period) for rows in shard.splits]
        unlabelled = shard.unlabelled and select_periods(shard.unlabelled, request.previous_period + 1, period)
        report.new_rows = sum(map(len, new_rows)) + len(unlabelled or ())
        report.has_later_periods = stream.last_period > period
        is_monitored = settings.lifecycle.enabled and not settings.privacy.epsilon
        reference = stream.select_rows(request.first_period, request.trained_period) if is_monitored else None
        try:
            if weights and len(new_rows[-1]):
                with suppress(UndefinedMetricError):
                    measurement.new_rows_metric = self.learner.measure_rows(weights, new_rows[-1])
            if reference and weights and len(new_rows[0]) + len(new_rows[1]):
                drift = _check_losses(
                    lambda rows: self.learner.compute_row_losses(weights, rows, request.loss),
                    *(shard, reference, request, report, settings.lifecycle.drift_factor),
                    settings.lifecycle.obsolete_factor,
                )
            if reference and shard.unlabelled and unlabelled and drift is None:
                drift = _check_inputs(shard.unlabelled, reference, request, report)
        except Exception as error:  # The user's module or metric failed; the rows are still loaded.
            if not self._has_failed:
                log.warning("%s", escape_unprintable(f"{handler.id} cannot score new rows: {describe_error(error)}"))
            self._has_failed = True
        first_period = request.first_period
        if drift is not None and drift.obsoletes_rows:
            shard = stream.select_rows(first_period := drift.first_period, period)
        if drift is not None and settings.privacy.active_setting:
            for name in ("loss", "reference_loss", "feature_shift"):
                drift.ClearField(name)
        if reference:
            report.has_grown = _has_grown(shard, reference, request, settings.lifecycle.growth_factor)
        if (selection := (first_period, get_last_period(shard))) != stream.selection or has_read_files:
            stream.selection = selection
            self.learner.replace_rows(shard)
            if weights and request.measure and report.new_rows:
                with suppress(Exception):  # The next instruction reports the failure.
                    measurement.metrics.update(self.learner.compute_test_metrics(weights))
        if drift_period := request.drift_period if drift is None or drift.from_inputs else drift.first_period:
            handler.activation.recent_row_count = int((shard.validation.get_periods() >= drift_period).sum())
        profile = handler.profile
        report.training_rows, report.validation_rows = profile.training_rows, profile.validation_rows
        report.test_rows = profile.test_rows
        return drift


def _select_batch(rows: Rows, previous_period: int) -> Rows:
    """Return the `rows` after `previous_period`, extended to MIN_BATCH_ROWS with the newest earlier ones."""
    return select_newest_rows(rows, max(int((rows.get_periods() > previous_period).sum()), MIN_BATCH_ROWS))


def _sample_evenly(rows: Rows) -> Rows:
    return index_rows(rows, np.linspace(0, len(rows) - 1, min(len(rows), MAX_COMPARED_ROWS)).astype(int))


def _check_losses(
    compute_losses: Callable[[Rows], Vector],
    shard: Shard,
    reference: Shard,
    request: pb.MonitoringRequest,
    report: pb.MonitoringReport,
    drift_factor: float,
    obsolete_factor: float,
) -> pb.DriftReport | None:
    """Compare one model's losses on two sets of rows that it was not trained on. Test rows are never used.

    The latest batch reveals an abrupt drift, and all rows since the last training a gradual one.
    """
    reference_rows = select_periods(reference.validation, request.drift_period, request.trained_period)
    first_period = max(request.trained_period + 1, request.drift_period)
    untrained_rows = concatenate_rows([select_periods(rows, first_period, 2**32) for rows in shard.splits[:2]])
    if min(len(reference_rows), len(untrained_rows)) < MIN_ROWS:
        return None
    batch = _select_batch(untrained_rows, request.previous_period)
    reference_losses = compute_losses(_sample_evenly(reference_rows))
    for rows in (batch, untrained_rows)[: 1 + (len(untrained_rows) > len(batch))]:
        if min(len(losses := compute_losses(_sample_evenly(rows))), len(reference_losses)) < MIN_ROWS:
            continue
        z_score, ratio = compute_rank_z_score(losses, reference_losses), compute_loss_ratio(losses, reference_losses)
        report.is_checked = True
        if z_score > LOSS_Z_THRESHOLD and ratio > drift_factor:
            return pb.DriftReport(
                z_score=z_score,
                threshold=LOSS_Z_THRESHOLD,
                row_count=len(losses),
                loss=losses.mean(),
                reference_loss=reference_losses.mean(),
                first_period=int(batch.get_periods().min()),
                obsoletes_rows=ratio > obsolete_factor,
            )
    return None


def _check_inputs(
    unlabelled: Rows, reference: Shard, request: pb.MonitoringRequest, report: pb.MonitoringReport
) -> pb.DriftReport | None:
    """Compare the features of the newest `unlabelled` rows with those of the `reference` training rows."""
    batch = _select_batch(select_periods(unlabelled, 1, 2**32), request.previous_period)
    if min(len(batch), len(reference.training)) < MIN_ROWS:
        return None
    report.is_checked = True
    if not (shift := find_feature_shift(_sample_evenly(batch).features, _sample_evenly(reference.training).features)):
        return None
    z_score, threshold, size = shift
    drift = pb.DriftReport(from_inputs=True, z_score=z_score, threshold=threshold, feature_shift=size)
    drift.row_count, drift.first_period = len(batch), int(batch.get_periods().min())
    return drift


def _has_grown(shard: Shard, reference: Shard, request: pb.MonitoringRequest, growth_factor: float) -> bool:
    """Return True if the training rows have grown, or if those from before a drift have expired, since `reference`."""
    periods, reference_periods = shard.training.get_periods(), reference.training.get_periods()
    if not (periods > request.trained_period).any():
        return False
    has_outlived_drift = reference_periods.min() <= request.drift_period < periods.min() and request.drift_period > 0
    return bool(len(periods) >= growth_factor * len(reference_periods) or has_outlived_drift)
