"""Supervised learning on a subnode's labelled rows."""

import copy
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import cache
from itertools import chain, islice

import numpy as np
import torch
from torch import Tensor

from cellfed_core.config import SubnodeSettings
from cellfed_core.data.partition import index_rows
from cellfed_core.data.shard import Rows, Shard
from cellfed_core.data.trivial_metric import compute_trivial_metric
from cellfed_core.methods.plain_loop import PlainLoop
from cellfed_core.models import BUILT_IN_LOSSES, losses
from cellfed_core.models.defined_metrics import UndefinedMetricError
from cellfed_core.models.forward_adapter import get_main_output
from cellfed_core.models.pretrained_weights import has_pretrained_weights
from cellfed_core.models.randomness import seed_generators, use_seeded_generators
from cellfed_core.models.readout import Readout, get_label_shape
from cellfed_core.models.state_encoding import copy_if_possible
from cellfed_core.models.tasks import tasks
from cellfed_core.models.tensors import Nested, map_nested
from cellfed_core.models.unregistered_state import UnregisteredState
from cellfed_core.models.wrappers import list_wrapped_paths
from cellfed_core.protocol import pb
from cellfed_core.protocol.layout import Layout, Vector, Vectors
from cellfed_core.protocol.model_specs import apply_local_scaling
from subnode.data.batch_loaders import BatchLoader
from subnode.data.flipped_labels import flip_labels
from subnode.data.local_rows import TableRows, create_local_rows
from subnode.data.profile import compute_weighted_rows
from subnode.data.row_streams import RowStream
from subnode.execution.batches import compute_batch_size, sample_batch_indices
from subnode.execution.cohort import ForkableLearner, batched, stop_batching
from subnode.execution.dispatch import run_training_jobs
from subnode.execution.training_job import TrainingJob
from subnode.learners.flops import count_flops_per_sample
from subnode.learners.learner import BuiltModel, TrainingResult, TrainingTask, ValidationResult, replace_module_state
from subnode.learners.model_size import validate_model_size
from subnode.learners.saved_state import export_state, import_state
from subnode.learners.scoring import EvaluatedBatch, Scorer, attach_weights
from subnode.learners.shared_network import NetworkCache, SharedNetwork, is_loss_stateless


@cache
def _warn_of_new_classes() -> None:
    logging.getLogger("cellfed").warning("new rows have a class that the model lacks, so they are not trained on")


class SupervisedLearner(ForkableLearner):
    """Trains and evaluates a torch module on one subnode's rows."""

    runs_inline = False
    _trivial_metrics: dict[str, float]

    def __init__(
        self, stream: RowStream, settings: SubnodeSettings, networks: NetworkCache, flips_labels: bool = False
    ) -> None:
        self._flips_labels = flips_labels
        self._task, self._settings = tasks[settings.data.task], settings.training
        self._loss = settings.training.loss or self._task.loss
        self.stream, self._subnode_settings = stream, settings
        self._rows = create_local_rows(stream.select_initial_rows(), settings)
        self._networks, self._has_peers = networks, settings.federation.subnodes != 1
        self._subnode_count = settings.federation.subnodes or 1
        self._profile, self._limits = pb.DataProfile(), settings.limits
        self._has_epsilon = bool(settings.privacy.epsilon)
        self.module_state: dict[str, Vector] = {}

    def build_profile(self) -> pb.DataProfile:
        self._profile = self._rows.build_profile()
        if self._task.multilabel:  # binary targets are not scaled
            self._profile.targets.mean = self._profile.targets.variance = b""
        return self._profile

    def build_model(self, model_spec: pb.Blueprint) -> BuiltModel:
        validate_model_size(model_spec, self._limits)
        network = self._get_network(model_spec)
        is_pretrained = has_pretrained_weights(model_spec, network.initial_arrays)
        wrapped_paths = list_wrapped_paths(network.module)
        flop_count = count_flops_per_sample(network, model_spec.input_shape if self._has_epsilon else None)
        return BuiltModel(
            network.layout, network.initial_arrays, network.aliases, wrapped_paths, is_pretrained, flop_count
        )

    def prepare_model(self, model_spec: pb.Blueprint, frozen: Mapping[str, Vector]) -> Layout:
        network = self._network = self._get_network(model_spec)
        network.load_frozen_once(frozen)
        local_model_spec = apply_local_scaling(model_spec, self._profile)
        readout = network.readout = network.readout or self._build_validated_readout(network, local_model_spec)
        self._scorer = Scorer(self._task, local_model_spec, readout)
        self._load_rows()
        return network.layout

    def _load_rows(self) -> None:
        vars(self).pop("_trivial_metrics", None)
        self._training_loader, self._validation_loader, self._test_loader = self._build_loaders(self._rows)
        if self._flips_labels:
            class_count = len(self._scorer.readout.classes)
            self._training_loader = flip_labels(self._training_loader, self._task, class_count)
            self._validation_loader = flip_labels(self._validation_loader, self._task, class_count)

    def can_run_in_worker(self) -> bool:
        return self._rows.is_in_memory and self._network.device.type == "cpu"

    @staticmethod
    def train(tasks: Sequence[TrainingTask], thread_count: int) -> list[TrainingResult]:
        learners = [task.learner for task in tasks if isinstance(task.learner, SupervisedLearner)]
        jobs = [learner._build_job(task) for task, learner in zip(tasks, learners, strict=True)]
        return run_training_jobs(jobs, thread_count)

    def create_plain_loop(self, weights: Vectors, parameters: pb.TrainingParameters, seed: int) -> PlainLoop:
        stop_batching()
        network, loader = self._network.create_replica(), self._training_loader
        readout, loss_copy = copy.copy(self._scorer.readout), None
        if not is_loss_stateless(parameters.loss):
            readout.loss_copies = {parameters.loss: (loss_copy := copy_if_possible(losses[parameters.loss]))}
        states = {"module": network.unregistered_state, "loss": UnregisteredState(loss_copy)}
        for owner, state in states.items():
            state.apply_changes(self.module_state.get(owner))
        network.load_weights(weights)
        seed_generators(seed)

        def iterate_batches(steps: int, seed: int) -> Iterator[tuple[Nested, Nested]]:
            batch_size = compute_batch_size(len(loader), parameters.batch_size, bool(self._settings.epochs))
            return map(load_batch, sample_batch_indices(len(loader), batch_size, steps, seed, loader.weights))

        def iterate_rows(batch_size: int) -> Iterator[tuple[Nested, Nested]]:
            return map(load_batch, np.array_split(np.arange(len(loader)), -(-len(loader) // batch_size)))

        def load_batch(indices: Vector) -> tuple[Nested, Nested]:
            features, targets = network.move_to_device(loader.load_batch(indices))
            return network.forward_adapter.convert_rows(features), targets

        def compute_loss(outputs: Nested, targets: Nested) -> Tensor:
            return readout.compute_losses(parameters.loss, outputs, targets).mean()

        def read_weights() -> Vectors:
            replace_module_state(self, {owner: state.read_changes() for owner, state in states.items()})
            return network.read_weights(weights)

        return PlainLoop(network.module, iterate_batches, iterate_rows, compute_loss, read_weights)

    @batched
    def compute_training_loss(self, weights: Vectors, loss: str) -> float:
        return float(self._compute_losses(self._evaluate_batches(weights, self._training_loader), loss).mean())

    @batched
    def compute_validation_losses(self, weights: Vectors, loss: str) -> Vector:
        if not len(self._validation_loader):
            return np.empty(0)
        return self._compute_losses(self._evaluate_batches(weights, self._validation_loader), loss)

    @batched
    def validate_model(self, weights: Vectors, loss: str) -> ValidationResult | None:
        if not len(self._validation_loader):
            return None
        batches = self._evaluate_batches(weights, self._validation_loader)
        rows, metric = self._scorer.build_ground_truth(batches, self._validation_loader.table), math.nan
        with self._use_loss_state(loss), suppress(UndefinedMetricError):
            if (value := self._scorer.compute_task_metrics(batches, rows, loss).get(self._task.metric)) is not None:
                metric = math.inf if math.isnan(value) else value
        return ValidationResult(float(self._compute_losses(batches, loss).mean()), metric)

    @batched
    def compute_test_metrics(self, weights: Vectors) -> dict[str, float]:
        if not len(self._test_loader):
            return {}
        batches = self._evaluate_batches(weights, self._test_loader)
        rows = self._scorer.build_ground_truth(batches, self._test_loader.table)
        if "_trivial_metrics" not in vars(self):  # a cache, whose assignment must not change `revision`
            vars(self)["_trivial_metrics"] = self._compute_trivial_metrics(rows)
        with self._use_loss_state(self._loss):
            return self._scorer.compute_task_metrics(batches, rows, self._loss) | self._trivial_metrics

    def replace_rows(self, shard: Shard) -> None:
        training, validation = map(self._filter_known_classes, (shard.training, shard.validation))
        if len(training) + len(validation) < len(shard.training) + len(shard.validation):
            _warn_of_new_classes()
        if not len(training):
            return
        self._rows = create_local_rows(replace(shard, training=training, validation=validation), self._subnode_settings)
        self._load_rows()
        profile = self._profile
        profile.training_rows, profile.validation_rows, profile.test_rows = map(len, (training, validation, shard.test))
        profile.weighted_training_rows = compute_weighted_rows(len(training), shard.relative_weight) * (
            shard.relative_weight < 1
        )

    def compute_row_losses(self, weights: Vectors, rows: Rows, loss: str) -> Vector:
        loader = self._build_test_loader(self._filter_known_classes(rows))
        return self._compute_losses(self._evaluate_batches(weights, loader), loss) if len(loader) else np.empty(0)

    def measure_rows(self, weights: Vectors, rows: Rows) -> float:
        batches = self._evaluate_batches(weights, loader := self._build_test_loader(rows))
        ground_truth = self._scorer.build_ground_truth(batches, loader.table)
        with self._use_loss_state(self._loss):
            return self._scorer.compute_task_metrics(batches, ground_truth, self._loss).get(self._task.metric, math.nan)

    def _filter_known_classes(self, rows: Rows) -> Rows:
        has_labels = self._task.labels and rows.targets.dtype.kind == "U"
        return index_rows(rows, np.isin(rows.targets, self._scorer.readout.classes)) if has_labels else rows

    def _build_test_loader(self, rows: Rows) -> BatchLoader:
        no_rows = index_rows(rows, np.empty(0, int))
        shard = replace(self.stream.shard, training=no_rows, validation=no_rows, test=rows)
        return self._build_loaders(create_local_rows(shard, self._subnode_settings))[-1]

    def _build_loaders(self, rows: TableRows) -> tuple[BatchLoader, BatchLoader, BatchLoader]:
        return rows.build_loaders(self._scorer.model_spec, self._network.forward_adapter, self._scorer.readout.classes)

    def export_state(self, weights: Vectors) -> pb.SavedState:
        def compute_outputs(module: Callable[[Nested], Nested]) -> Nested:
            test_batches = self._test_loader.iterate_in_order() if len(self._test_loader) else ()
            batches = chain(test_batches, islice(self._training_loader.iterate_in_order(), 1))
            outputs = (module(features) for _, features, _ in batches)
            return [(get_main_output(output), output) for output in outputs]

        state = export_state(self._network, self.module_state.get("module"), weights, compute_outputs)
        if state.is_incomplete:
            self._network.warn_of_unsaved_state()
        return state

    def import_state(self, state: pb.SavedState) -> None:
        # Copy, since the round's snapshot references the previous `module_state`.
        self.module_state = dict(self.module_state)
        replace_module_state(self, self.module_state | {"module": import_state(self._network, state)})

    def _use_loss_state(self, loss: str) -> AbstractContextManager[None]:
        return self._network.get_loss_state(loss).use_changes(self.module_state.get("loss"))

    def _compute_losses(self, batches: Sequence[EvaluatedBatch], loss: str) -> Vector:
        with self._use_loss_state(loss):
            return self._scorer.compute_losses(batches, loss)

    def _compute_trivial_metrics(self, rows: Rows) -> dict[str, float]:
        baseline_targets, task = self._rows.baseline_targets, self._task
        if baseline_targets is None or task.as_given or task.metric == "loss":
            return {}
        return compute_trivial_metric(
            task, baseline_targets, rows, self._scorer.readout.classes, self._rows.baseline_weights
        )

    def _get_network(self, model_spec: pb.Blueprint) -> SharedNetwork:
        def build_example() -> Nested:
            return self._rows.build_example_features(apply_local_scaling(model_spec, self._profile))

        def run_trial_step(network: SharedNetwork) -> None:
            self._run_trial_step(network, apply_local_scaling(model_spec, self._profile))

        return self._networks.get_network(
            model_spec, self._settings, build_example, run_trial_step, self._subnode_count
        )

    def _run_trial_step(self, network: SharedNetwork, model_spec: pb.Blueprint) -> None:
        """Compute the gradients of the loss for the example rows, on a replica of `network`."""
        with use_seeded_generators(0), network.get_loss_state(self._loss).use_changes(None), torch.enable_grad():
            readout, replica = self._build_validated_readout(network, model_spec), network.create_replica()
            targets = network.move_to_device(self._rows.build_example_targets(model_spec))
            outputs = replica.forward_adapter(replica.module, map_nested(Tensor.clone, network.example))
            readout.compute_losses(self._loss, outputs, targets).mean().backward()

    def _build_validated_readout(self, network: SharedNetwork, model_spec: pb.Blueprint) -> Readout:
        """Build the readout for `model_spec`; before the first round, reject outputs that do not match the targets."""
        readout = Readout(model_spec.classes, network.module, network.forward_adapter.outputs_probabilities)
        targets = self._rows.build_example_targets(model_spec)
        with network.use_state(None):
            outputs = network.evaluate({}, lambda module: module(map_nested(Tensor.clone, network.example)))
        example = EvaluatedBatch(2, outputs, network.move_to_device(targets))
        if self._task.labels and (self._loss in BUILT_IN_LOSSES or not self._task.as_given):
            readout.fit_classes(outputs, get_label_shape(targets))
        scorer = Scorer(self._task, model_spec, readout)
        scorer.compute_predictions([example])
        if self._loss in BUILT_IN_LOSSES:
            scorer.compute_losses([example], self._loss)
        return readout

    def _build_job(self, task: TrainingTask) -> TrainingJob:
        plan = self._network.schedule.build_plan(task)
        return TrainingJob(
            task, self._network, self._scorer.readout, self._training_loader, self._settings, plan, self._has_peers
        )

    def _evaluate_batches(self, weights: Vectors, loader: BatchLoader) -> list[EvaluatedBatch]:
        def run_batches(module: Callable[[Nested], Nested]) -> list[EvaluatedBatch]:
            on_device = self._network.move_to_device
            return [
                EvaluatedBatch(row_count, module(features), on_device(targets))
                for row_count, features, targets in loader.iterate_in_order()
            ]

        with self._network.use_state(self.module_state.get("module")):
            return attach_weights(self._network.evaluate(weights, run_batches), loader.weights)
