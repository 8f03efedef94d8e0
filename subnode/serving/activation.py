"""Decides which model a subnode serves: activation of candidates, fallback, rollback and publication."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import xxhash

from cellfed_core.coordination.backhaul import decode_model, encode_model
from cellfed_core.protocol import pb
from cellfed_core.protocol.framing import NO_PAYLOAD
from cellfed_core.protocol.layout import Vectors
from cellfed_core.storage.model_history import HistoryEntry
from subnode.client.model_cache import build_initial_model
from subnode.privacy.final_model import read_model_vectors, write_model_file
from subnode.serving.history import ModelHistory

if TYPE_CHECKING:
    from subnode.client.local_round import RoundHandler


class ActiveModel(NamedTuple):
    """The model that the subnode serves."""

    version: int
    weights: Vectors


@dataclass
class Activation:
    """The active model of the subnode of `handler`.

    Under `lifecycle.enabled`, a candidate must beat it on the current validation rows, which exclude expired ones and
    those that a drift made obsolete. Otherwise each published version becomes active.
    """

    handler: "RoundHandler"
    history: ModelHistory
    recent_row_count: int = 0
    """Models are compared on this many of the newest validation rows, those since the last drift; 0 for all."""

    def __post_init__(self) -> None:
        self._version, self._loss = 0, ""
        self._rejected_digest = ""
        self._loaded: dict[str, Vectors | None] = {}

    @property
    def active(self) -> ActiveModel | None:
        """The active model under `lifecycle.enabled`, or None until a candidate has beaten the initial weights."""
        entry = self.history.index.active
        return ActiveModel(entry.version, weights) if entry and (weights := self._load_weights(entry)) else None

    async def consider_candidate(self, instruction: pb.TrainingInstruction, candidate: Vectors) -> Vectors:
        """Activate `candidate`, the model of `instruction`, if it beats the active one. Return the active weights."""
        self._version, self._loss = instruction.version, instruction.parameters.loss
        if not self.history.index.is_pinned:
            await self._run_and_report(partial(self._compare_candidate, candidate))
        return active.weights if (active := self.active) else self._initial_weights

    async def fall_back(self, version: int, loss: str) -> None:
        """At `version`, replace a failing active model with the global or earlier one that has the lowest `loss`."""
        self._version, self._loss = version, loss
        if self.active:
            await self._run_and_report(self._select_fallback)

    async def handle_rollback(self, command: pb.RollbackCommand) -> None:
        """Apply the operator's `command`, and send the report."""
        await self.handler.connection.send(await self.handler.host.executor.run(partial(self._roll_back, command)))

    async def handle_publication(
        self, request: pb.PublicationRequest, build_candidate: Callable[[], Vectors | None]
    ) -> None:
        """Record the subnode's model in the version of `request`, and send it unless it is private or known."""
        handler, response, payload = self.handler, pb.PublishedModel(), NO_PAYLOAD
        is_private = handler.settings.privacy.active_setting

        def record_model() -> tuple[HistoryEntry, Vectors, pb.SavedState] | None:
            if handler.settings.lifecycle.enabled:
                weights = active.weights if (active := self.active) else None
            else:
                weights = build_candidate()
            if weights is None or not all(np.isfinite(vector).all() for vector in weights.values()):
                return None
            state = self._export_state(weights)
            return self.record_version(request.version, weights, state), weights, state

        if (model := await handler.host.executor.run(record_model)) and not is_private:
            entry, weights, state = model
            response.digest = entry.digest
            if entry.digest != request.known_digest:
                parts, payload = encode_model(handler.models.layout, weights)
                response.MergeFrom(pb.PublishedModel(parts=parts, saved_state=state))
        await handler.connection.send(response, payload)

    def record_version(self, version: int, weights: Vectors, state: pb.SavedState) -> HistoryEntry:
        """Record `weights` and `state` as the model of `version`, and activate it unless it is pinned or compared."""
        index = self.history.index
        entry = self._create_entry(version, weights)
        if index.active and index.active.digest == entry.digest:
            entry = index.active
        elif self.history.directory:
            self._store_model(entry, weights, state)
        if not (index.is_pinned or self.handler.settings.lifecycle.enabled):
            index.active = entry
        self.history.record_publication(version, entry)
        self.history.commit()
        return entry

    async def _run_and_report(self, decide: Callable[[], pb.ActivationReport | None]) -> None:
        handler, privacy = self.handler, self.handler.settings.privacy
        report = await handler.host.executor.run(decide, handler.learner.runs_inline)
        if report is None or privacy.epsilon:  # A decision depends on the rows, and has no noise.
            return
        if privacy.active_setting:
            for name in ("loss", "previous_loss", "row_count"):
                report.ClearField(name)
        await handler.connection.send(report)

    def _compare_candidate(self, candidate: Vectors) -> pb.ActivationReport | None:
        index, active, entry = self.history.index, self.active, self._create_entry(self._version, candidate)
        losses: dict[str, tuple[float, int]] = {}

        def compute_loss(model_entry: HistoryEntry | None, weights: Vectors | None) -> tuple[float, int]:
            digest = model_entry.digest if model_entry and weights else self._initial_digest
            if digest not in losses:
                losses[digest] = self._compute_loss(weights or self._initial_weights)
            return losses[digest]

        if active and index.active and index.active.digest == entry.digest:
            return None
        loss, row_count = compute_loss(entry, candidate)
        previous_loss, _ = compute_loss(index.active, active and active.weights)
        is_pretrained = not active and entry.digest == self._initial_digest and self._initial_model[0].has_given_weights
        is_accepted = loss < previous_loss or is_pretrained
        if not is_accepted and entry.digest in (self._rejected_digest, "" if active else self._initial_digest):
            return None
        report = pb.ActivationReport(loss=loss, previous_loss=previous_loss, row_count=row_count)
        if global_model := self.handler.models.get_global_model(self._version):
            global_entry, best_global = self._create_entry(self._version, global_model), index.best_global
            best_loss, _ = compute_loss(best_global, best_global and self._load_weights(best_global))
            report.global_is_better = compute_loss(global_entry, global_model)[0] < best_loss
            if report.global_is_better:
                index.best_global = self._store_model(global_entry, global_model, self._export_state(global_model))
        if is_accepted:
            index.active = self._store_model(entry, candidate, self._export_state(candidate))
        else:
            self._rejected_digest = entry.digest
        if is_accepted or report.global_is_better:
            self.history.commit()
        return self._complete_report(
            report, pb.ACTIVATION_OUTCOME_ACTIVATED if is_accepted else pb.ACTIVATION_OUTCOME_REJECTED
        )

    def _select_fallback(self) -> pb.ActivationReport:
        index = self.history.index
        results = {
            entry: self._compute_loss(weights)
            for entry in {entry.digest: entry for entry in reversed(index.list_entries())}.values()
            if (weights := self._load_weights(entry))
        }
        assert index.active
        previous_loss, row_count = results[index.active]
        best_entry = min(results, key=lambda entry: (results[entry][0], entry != index.active))
        outcome = pb.ACTIVATION_OUTCOME_FALLBACK_TO_EARLIER
        if best_entry == index.active:
            outcome = pb.ACTIVATION_OUTCOME_NO_FALLBACK
        elif best_entry == index.best_global:
            outcome = pb.ACTIVATION_OUTCOME_FALLBACK_TO_GLOBAL
        index.active, index.is_pinned = best_entry, False
        self.history.commit()
        report = pb.ActivationReport(loss=results[best_entry][0], previous_loss=previous_loss, row_count=row_count)
        return self._complete_report(report, outcome)

    def _roll_back(self, command: pb.RollbackCommand) -> pb.ActivationReport:
        index, outcome = self.history.index, pb.ACTIVATION_OUTCOME_RELEASED
        if command.order != index.order:
            index.order, index.is_pinned = command.order, False
            if not command.HasField("version"):
                index.active = index.published[max(index.published)] if index.published else index.active
            elif entry := index.find_entry(command.version):
                index.active, index.is_pinned = entry, True
            else:
                outcome = pb.ACTIVATION_OUTCOME_VERSION_MISSING
            self.history.commit()
        return self._complete_report(
            pb.ActivationReport(), pb.ACTIVATION_OUTCOME_ROLLED_BACK if index.is_pinned else outcome
        )

    def _complete_report(
        self, report: pb.ActivationReport, outcome: "pb.ActivationOutcome.ValueType"
    ) -> pb.ActivationReport:
        report.outcome, report.version = outcome, self._version
        if active := self.history.index.active:
            report.active_version = active.version
        return report

    def _compute_loss(self, weights: Vectors) -> tuple[float, int]:
        """Return the mean loss of `weights` and the count of validation rows. Without any, use the training rows."""
        losses = self.handler.learner.compute_validation_losses(weights, self._loss)[-self.recent_row_count :]
        loss = float(losses.mean()) if len(losses) else self.handler.learner.compute_training_loss(weights, self._loss)
        is_finite = math.isfinite(loss) and all(np.isfinite(vector).all() for vector in weights.values())
        return loss if is_finite else math.inf, len(losses)

    def _create_entry(self, version: int, weights: Vectors) -> HistoryEntry:
        digest = xxhash.xxh3_64(self._spec_digest.encode())
        for _, vector in sorted(weights.items()):
            digest.update(np.ascontiguousarray(vector).view(np.uint8).data)
        return HistoryEntry(version, digest.hexdigest(), self._spec_digest)

    def _store_model(self, entry: HistoryEntry, weights: Vectors, state: pb.SavedState) -> HistoryEntry:
        handler = self.handler
        arguments = weights, handler.models, handler.profile, handler.settings.data, handler.run_id, state
        self.history.add_model(entry, weights, lambda path: write_model_file(path, *arguments))
        if handler.settings.lifecycle.enabled:
            self._cache_weights(entry, weights)
        return entry

    def _load_weights(self, entry: HistoryEntry) -> Vectors | None:
        if entry.spec_digest != self._spec_digest:
            return None
        if entry.digest not in self._loaded:
            read_file = partial(read_model_vectors, models=self.handler.models)
            self._cache_weights(entry, self.history.load_weights(entry, read_file))
        return self._loaded[entry.digest]

    def _cache_weights(self, entry: HistoryEntry, weights: Vectors | None) -> None:
        """Cache the `weights` of `entry`, and evict all others but those of the active and the best global model."""
        index = self.history.index
        digests = {retained.digest for retained in (index.active, index.best_global) if retained}
        self._loaded = {digest: cached for digest, cached in self._loaded.items() if digest in digests}
        self._loaded[entry.digest] = weights

    def _export_state(self, weights: Vectors) -> pb.SavedState:
        learner = self.handler.learner
        return learner.export_state(weights) if "module" in learner.module_state else pb.SavedState()

    @cached_property
    def _spec_digest(self) -> str:
        return xxhash.xxh3_64_hexdigest(self.handler.models.model_spec.SerializeToString(deterministic=True))

    @property
    def _initial_model(self) -> tuple[pb.InitialModel, memoryview]:
        return build_initial_model(self.handler.learner, self.handler.models.model_spec)

    @property
    def _initial_weights(self) -> Vectors:
        """The seeded initial weights, which the first candidate must beat."""
        model, payload = self._initial_model
        weights = decode_model(self.handler.models.layout, model.parts, payload)
        return {part: vector for part, vector in weights.items() if part != pb.PART_FROZEN}

    @cached_property
    def _initial_digest(self) -> str:
        return self._create_entry(0, self._initial_weights).digest
