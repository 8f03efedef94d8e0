"""A subnode's side of a round: measure and test the received models, train (S21) and upload (S22)."""

import asyncio
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar, cast

from cellfed_core.common.seeds import derive_seed
from cellfed_core.common.vector_math import compute_distance
from cellfed_core.config import SubnodeSettings
from cellfed_core.errors import CellfedError, describe_error, escape_unprintable
from cellfed_core.methods.bundles import MODEL, Bundles, validate_bundles
from cellfed_core.methods.logged_metrics import MetricLog
from cellfed_core.methods.method import TestedMethod, overrides_any_hook
from cellfed_core.methods.registry import build_method
from cellfed_core.methods.state import iter_weights
from cellfed_core.methods.weights import Weights
from cellfed_core.models.defined_metrics import UndefinedMetricError
from cellfed_core.models.tasks import tasks
from cellfed_core.protocol import pb
from cellfed_core.protocol.codec import EncodedPart, encode
from cellfed_core.protocol.framing import NO_PAYLOAD, ProtocolError, join_payloads
from cellfed_core.protocol.layout import Vector, Vectors
from cellfed_core.storage.snapshots import Snapshot
from subnode.client.best_model import BEST_MODEL_KEY, is_clearly_worse, read_best_model, update_best_model
from subnode.client.connection import Connection
from subnode.client.evaluation import build_test_result
from subnode.client.host import Host
from subnode.client.local import FORWARD_COST_FRACTION, FitFunction, Local
from subnode.client.local_state import LocalStateStore, RoundState, build_snapshot
from subnode.client.model_cache import ModelCache
from subnode.client.uplink import UnsupportedMethodError, Uploader
from subnode.learners.learner import Learner, RowLearner, ValidationResult
from subnode.privacy.disclosure import disclose_state
from subnode.privacy.final_model import select_model_path, write_model_file
from subnode.serving.activation import Activation
from subnode.serving.history import ModelHistory

if TYPE_CHECKING:
    from subnode.client.monitoring import RowMonitor

log = logging.getLogger("cellfed")

Result = TypeVar("Result")
# A subnode with a personalized model measures the global one once per this many measurements, to bound the cost.
GLOBAL_MEASUREMENT_INTERVAL = 5


@dataclass
class RoundHandler:
    """Handles the training instructions, tests and measurement requests of one subnode's session."""

    id: str
    host: Host
    settings: SubnodeSettings
    connection: Connection
    learner: Learner
    profile: pb.DataProfile
    models: ModelCache
    state: LocalStateStore
    uploads: Uploader
    run_id: str
    history: ModelHistory
    surroundings_changed: bool = False

    def __post_init__(self) -> None:
        self._method = build_method(self.settings)
        self._seed = derive_seed(self.settings.seed, "training", self.id)
        self._model_type = pb.MODEL_TYPE_GLOBAL
        self._periodic_test: pb.TestSignalling | None = None
        self._deferred_test: pb.TestSignalling | None = None
        self._final_model: Vectors | None = None
        self._test_failure = ""
        """The error of a test between rounds, which is reported with the next upload."""
        self._has_failed = False
        self._last_instruction: pb.TrainingInstruction | None = None
        self.activation = Activation(self, self.history)
        self._replayed_model: Vectors | None = None
        self._validated: tuple[Vectors, ValidationResult] | None = None
        """The model that the current instruction had validated, with its result."""

    async def handle_instruction(self, instruction: pb.TrainingInstruction) -> None:
        """Measure, validate, test and train as `instruction` requests, then send an upload or `Ready`."""
        self._model_type, upload = instruction.type, pb.LocalModelUpload()
        serving_model, measurement, self._validated = None, pb.Measurement(), None
        if instruction.final_iterations:
            with self._capture_failure(measurement):
                serving_model = await self._run_final_training(instruction, upload)
        is_compared = self.settings.lifecycle.enabled and not instruction.catch_up
        is_needed = instruction.final_iterations or instruction.measure or instruction.validate or is_compared
        if serving_model is None and is_needed:
            with self._capture_failure(upload):
                serving_model = await self._run_in_executor(lambda: self._build_serving_model(instruction))
        candidate, self._last_instruction = serving_model, None if instruction.catch_up else instruction
        if is_compared and candidate is not None:
            with self._capture_failure(upload):
                serving_model = await self.activation.consider_candidate(instruction, candidate)
        if self.settings.is_continuous and serving_model and not self.settings.lifecycle.enabled:
            self._replayed_model = serving_model
        saved_state = pb.SavedState()
        if instruction.final_iterations:
            saved_state = await self._export_state(serving_model)
            self._final_model = serving_model and self._release_final_model(
                instruction.version, serving_model, saved_state
            )
        if instruction.measure:
            with self._capture_failure(measurement):
                if serving_model is not None and not measurement.failure:
                    measurement.metrics.update(
                        await self._run_in_executor(lambda: self.learner.compute_test_metrics(serving_model))
                    )
            measurement.failure = measurement.failure or upload.failure
            await self._add_global_metric(measurement, instruction, serving_model)
            await self.connection.send(measurement)
        if instruction.validate and candidate is not None:
            await self._validate_model(instruction, candidate, upload)
        if signalling := self._pop_piggybacked_test(instruction):
            with self._capture_failure(upload):
                if result := await self._run_in_executor(lambda: self._run_test(signalling)):
                    upload.test_result.CopyFrom(result)
        if instruction.parameters.iterations:
            self.state.roll_back(instruction.acknowledged_round)
            upload.sample_count = self.uploads.sample_count
            upload.has_new_rows = bool(
                not self.host.source and self._monitor and self._monitor.learner.stream.has_changed()
            )
            upload.failure, self._test_failure = upload.failure or self._test_failure, ""
            parts = [] if upload.failure else await self._run_training(instruction, upload)
            if upload.failure:
                parts = self.uploads.encode_failed_upload(upload, self.models.layout, instruction.term)
            await self._send_upload(upload, parts)
        else:
            metric = upload.validation_metric if upload.HasField("validation_metric") else None
            ready = pb.Ready(validation_metric=metric, processed_samples=upload.processed_samples)
            if (disclosed := disclose_state(self.settings, saved_state)).ByteSize():
                ready.saved_state.CopyFrom(disclosed)
            await self.connection.send(ready)

    @cached_property
    def _monitor(self) -> "RowMonitor | None":
        if not hasattr(self.learner, "stream"):
            return None
        from subnode.client.monitoring import RowMonitor  # Deferred, since it imports the data readers.

        return RowMonitor(cast(RowLearner, self.learner))

    async def handle_monitoring_request(self, request: pb.MonitoringRequest) -> None:
        """Load and check the rows of `request`. A task without rows sends an empty report."""
        await (
            self._monitor.handle_request(self, request)
            if self._monitor
            else self.connection.send(pb.MonitoringReport())
        )

    def get_active_weights(self) -> Vectors | None:
        """Return the model that scores new rows, or None if there is none yet."""
        active = self.activation.active if self.settings.lifecycle.enabled else None
        return active.weights if active else self._replayed_model

    def build_last_candidate(self) -> Vectors | None:
        """Return the trained model of the last instruction, or None if later deliveries have replaced its bundles."""
        instruction = self._last_instruction
        if instruction and instruction.version >= max(self.models.newest_version, 1):
            with self._capture_failure(pb.Measurement()):
                return self._build_serving_model(instruction)
        return None

    def _release_final_model(self, version: int, model: Vectors, state: pb.SavedState) -> Vectors | None:
        """Save `model` locally under `[privacy]` or `--models`. Return it if the central node may collect it."""
        is_private = self.settings.privacy.active_setting
        if self.host.is_standalone:
            self.activation.record_version(version, model, state)
        is_pinned = self.host.is_standalone and self.history.index.is_pinned  # The file holds the pinned model.
        is_saved = (is_private or self.host.always_saves_models) and not is_pinned
        if is_saved and (path := self.host.get_model_path(self.run_id, self.id)):
            path = path if is_private else select_model_path(path, self.run_id)
            write_model_file(path, model, self.models, self.profile, self.settings.data, self.run_id, state)
            log.info("the final model is saved locally as %s", escape_unprintable(str(path)))
        return None if is_private else model

    async def _export_state(self, model: Vectors | None) -> pb.SavedState:
        if model is None or "module" not in self.learner.module_state:
            return pb.SavedState()
        with self._capture_failure(pb.Measurement()):
            return await self._run_in_executor(lambda: self.learner.export_state(model))
        return pb.SavedState(is_incomplete=True, affects_outputs=True)

    async def handle_test_signalling(self, signalling: pb.TestSignalling) -> None:
        """Run the test in `signalling` and send its result, or store it if it is periodic or deferred."""
        if signalling.period:
            self._periodic_test = signalling
        elif signalling.deferred:
            self._deferred_test = signalling
        else:
            result = pb.TestResult(tested_type=self._model_type)  # the default, also used without validation rows
            with self._capture_failure(report := pb.Measurement()):
                result = await self._run_in_executor(lambda: self._run_test(signalling) or pb.TestResult())
            self._test_failure = self._test_failure or report.failure
            await self.connection.send(result)

    @contextmanager
    def _capture_failure(self, report: pb.LocalModelUpload | pb.Measurement) -> Iterator[None]:
        """Record an exception from the user's module, dataset or method in `report.failure`; continue the session."""
        try:
            yield
        except (ProtocolError, UnsupportedMethodError):
            raise
        except Exception as error:
            report.failure = report.failure or describe_error(error)
            if not self._has_failed:
                outcome = "has no metric" if isinstance(error, UndefinedMetricError) else "failed"
                failure = escape_unprintable(report.failure)
                log.warning(
                    "%s %s in round %d: %s", escape_unprintable(self.id), outcome, self.connection.round, failure
                )
            self._has_failed = True

    async def measure_global_model(self, model: Vectors, state: pb.SavedState | None) -> None:
        """Measure the global `model` with the module `state` on the test rows, and send the metric."""
        metric = None
        with self._capture_failure(pb.Measurement()):
            if state is not None:
                await self._run_in_executor(lambda: self.learner.import_state(state))
            metric = await self._measure_metric(model)
        await self.connection.send(pb.Measurement(of_own_model=True, global_metric=metric))

    async def _add_global_metric(
        self, measurement: pb.Measurement, instruction: pb.TrainingInstruction, serving_model: Vectors | None
    ) -> None:
        global_model = self.models.get_global_model(instruction.version)
        if (
            global_model
            and serving_model
            and all(serving_model[part] is vector for part, vector in global_model.items())
        ):
            return
        measurement.of_own_model = True
        # A subnode that was not selected in the round when the measurement was due takes it now.
        period = GLOBAL_MEASUREMENT_INTERVAL * self.settings.federation.measure_every
        last_trained = instruction.acknowledged_round - 1
        is_due = instruction.final_iterations or (period and instruction.version // period > last_trained // period)
        if global_model and is_due and (metric := await self._measure_metric(global_model)) is not None:
            measurement.global_metric = metric

    async def _measure_metric(self, model: Vectors) -> float | None:
        with self._capture_failure(pb.Measurement()):
            test_metrics = await self._run_in_executor(lambda: self.learner.compute_test_metrics(model))
            return test_metrics.get(tasks[self.settings.data.task].metric)
        return None

    async def send_final_model(self) -> None:
        """Upload the final model, in response to a `PersonalModelRequest`."""
        if self._final_model is None:
            raise ProtocolError("a request for the final model before the last instruction")
        layout, vectors = self.models.layout, sorted(self._final_model.items())
        encoded_parts = [encode(layout[part], pb.UploadForm(part=part), vector) for part, vector in vectors]
        await self._send_upload(pb.LocalModelUpload(), encoded_parts)

    def _build_local(
        self, instruction: pb.TrainingInstruction, fit: FitFunction | None = None
    ) -> tuple[Local, RoundState]:
        local_state = self.state.load_state(instruction.acknowledged_round, self.models.layout)
        parameters = instruction.parameters
        kept_vector = self.models.initial_kept if local_state.kept_weights is None else local_state.kept_weights
        local = Local(
            self.id,
            instruction.version + 1,
            self.profile.training_rows,
            instruction.type == pb.MODEL_TYPE_INDIVIDUALIZED,
            self.settings,
            local_state.method_state,
            Weights(self.models.layout, {} if kept_vector is None else {pb.PART_KEPT: kept_vector}),
            parameters.mu if parameters.HasField("mu") else self.host.mu,
            self.learner,
            parameters,
            derive_seed(self._seed, instruction.version),
            self.models.template,
            self.profile.validation_rows,
            fit,
            local_state.optimizers,
        )
        local.earlier = self.models.previous_weights
        return local, local_state

    def _build_serving_model(self, instruction: pb.TrainingInstruction) -> Vectors:
        local, _ = self._build_local(instruction)
        return local.add_kept_layers(self._method.model(local, self.models.get_received_bundles(instruction.version)))

    async def _run_final_training(self, instruction: pb.TrainingInstruction, report: pb.LocalModelUpload) -> Vectors:
        final_instruction = pb.TrainingInstruction()
        final_instruction.CopyFrom(instruction)
        final_instruction.parameters.iterations = instruction.final_iterations

        def finish_training(fit: FitFunction) -> Vectors:
            local, _ = self._build_local(final_instruction, fit)
            weights = self._method.finish(local, self.models.get_received_bundles(final_instruction.version))
            report.processed_samples = local.processed_samples if local.steps_taken else 0
            return local.add_kept_layers(weights)

        model = await self.host.executor.train(finish_training, 0, self.learner.runs_inline)
        if not self.settings.training.auto_tune:
            return model
        return await self._run_in_executor(lambda: self._choose_final_model(model, instruction))

    def _choose_final_model(self, model: Vectors, instruction: pb.TrainingInstruction) -> Vectors:
        """Return `model`, or the retained best model if `model` is clearly worse on the validation rows."""
        optimizers = self.state.load_state(instruction.acknowledged_round, self.models.layout).optimizers
        if not (best_model := read_best_model(optimizers.get(BEST_MODEL_KEY, {}))):
            return model
        last, best = (
            self.learner.validate_model(vectors, instruction.parameters.loss) for vectors in (model, best_model)
        )
        task = tasks[self.settings.data.task]
        return (
            best_model if last and best and is_clearly_worse(last, best, self.profile.validation_rows, task) else model
        )

    async def _validate_model(
        self, instruction: pb.TrainingInstruction, model: Vectors, upload: pb.LocalModelUpload
    ) -> None:
        validation = None
        with self._capture_failure(upload):
            validation = await self._run_in_executor(
                lambda: self.learner.validate_model(model, instruction.parameters.loss)
            )
        if validation is None:
            return
        upload.validation_loss, self._validated = validation.loss, (model, validation)
        if instruction.final_iterations or instruction.version % self.settings.federation.cell_rounds == 0:
            # A cell's interim model must not count towards `stopping.target`.
            upload.validation_metric = validation.metric
        if instruction.HasField("anomaly_threshold") and (
            self.surroundings_changed or validation.loss > instruction.anomaly_threshold
        ):
            await self.connection.send(
                pb.AnomalyReport(loss=validation.loss, surroundings_changed=self.surroundings_changed)
            )
            self.surroundings_changed = False

    def _pop_piggybacked_test(self, instruction: pb.TrainingInstruction) -> pb.TestSignalling | None:
        signalling, self._deferred_test = self._deferred_test, None
        if self._periodic_test and instruction.HasField("test_threshold"):
            signalling = self._periodic_test
            signalling.threshold, signalling.version = instruction.test_threshold, instruction.version
            signalling.acknowledged_round = instruction.acknowledged_round
            signalling.test_global = instruction.test_global
            signalling.test_individualized = instruction.test_individualized
        return signalling

    def _run_test(self, signalling: pb.TestSignalling) -> pb.TestResult | None:
        method, received = self._method, self.models.get_received_bundles(signalling.version, include_test_bundles=True)
        test_instruction = pb.TrainingInstruction(
            version=signalling.version, acknowledged_round=signalling.acknowledged_round
        )
        test_instruction.parameters.loss = signalling.loss
        local, _ = self._build_local(test_instruction)

        def compute_losses(weights: Weights) -> Vector:
            return self.learner.compute_validation_losses(local.add_kept_layers(weights), signalling.loss)

        global_losses = compute_losses(method.model(local, received)) if signalling.test_global else None
        local.individualized, candidate_losses = True, []
        if signalling.own_shares and isinstance(method, TestedMethod):
            candidate_losses = [
                compute_losses(method.candidate(local, received, own_share)) for own_share in signalling.own_shares
            ]
        elif signalling.test_individualized:
            candidate_losses = [compute_losses(method.model(local, received))]
        bounds_losses = self.settings.training.auto_tune and signalling.loss == "cross_entropy"
        return build_test_result(signalling, self._model_type, global_losses, candidate_losses, bounds_losses)

    async def _run_training(
        self, instruction: pb.TrainingInstruction, upload: pb.LocalModelUpload
    ) -> list[EncodedPart]:
        clock = asyncio.get_running_loop().time
        start_time, version = clock(), instruction.version

        def train(fit: FitFunction) -> tuple[list[EncodedPart], Snapshot | None]:
            local, local_state = self._build_local(instruction, fit)
            local.metric_log = metric_log = MetricLog()
            received = self.models.get_received_bundles(0 if instruction.from_initial else version)
            try:
                if instruction.catch_up:
                    bundles: Bundles = {MODEL: local.fit(received[MODEL])}
                else:
                    bundles = validate_bundles(
                        self._method.train(local, dict(received)), self.models.template, "`train`"
                    )
            finally:
                upload.steps, upload.processed_samples = local.steps_taken, local.processed_samples
            if self.settings.training.auto_tune and self._validated:
                upload.processed_samples += FORWARD_COST_FRACTION * self.profile.validation_rows
                if local.kept or (local.state and overrides_any_hook(self._method, "model", "finish")):
                    best, task = local.optimizers.get(BEST_MODEL_KEY, {}), tasks[self.settings.data.task]
                    local.optimizers[BEST_MODEL_KEY] = update_best_model(best, *self._validated, task)
            if metric_log.values and not self.settings.privacy.active_setting:  # The values depend on the rows.
                upload.logged_metrics.update(metric_log.compute_means())
            if local.kept or local.state:
                _require_finite(local.kept, *(weights for _, weights in iter_weights(local.state)))
            parts = self.uploads.encode_upload(bundles, received, instruction, local_state.feedback)
            kept_vector = local.kept.vectors.get(pb.PART_KEPT)
            return parts, build_snapshot(
                RoundState(local.state, kept_vector, local.optimizers, local_state.feedback), self.models.layout
            )

        parts: list[EncodedPart] = []
        with self._capture_failure(upload):
            parts, snapshot = await self.host.executor.train(
                train, instruction.modelled_training_s, self.learner.runs_inline
            )
        if not upload.failure:
            self.state.commit_round(self.connection.round, snapshot)
            upload.keeps_state = not self.state.is_empty
        upload.training_s = clock() - start_time
        return parts

    async def _send_upload(self, upload: pb.LocalModelUpload, parts: list[EncodedPart]) -> None:
        for part in parts:
            upload.parts.add().CopyFrom(part.header)
        await self.connection.send(upload, join_payloads([part.data for part in parts]) if parts else NO_PAYLOAD)

    async def _run_in_executor(self, function: Callable[[], Result]) -> Result:
        return await self.host.executor.evaluate(function, self.learner.runs_inline)


def _require_finite(*local_weights: Weights) -> None:
    """Raise if `local_weights` have non-finite values. The management node validates only uploaded weights."""
    if not all(
        math.isfinite(compute_distance(vector)) for weights in local_weights for vector in weights.vectors.values()
    ):
        raise CellfedError("non-finite values")
