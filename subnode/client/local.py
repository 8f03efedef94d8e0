"""`Local`, the interface through which a method trains and evaluates on a subnode."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

import numpy as np

from cellfed_core.common.seeds import create_generator, derive_seed
from cellfed_core.config import SubnodeSettings
from cellfed_core.errors import CellfedError
from cellfed_core.methods.logged_metrics import MetricLog
from cellfed_core.methods.plain_loop import PlainLoop
from cellfed_core.methods.registry import methods
from cellfed_core.methods.state import State
from cellfed_core.methods.weights import Weights
from cellfed_core.protocol import pb
from cellfed_core.protocol.layout import Vector, Vectors
from subnode.learners.learner import Learner, TrainingResult, TrainingTask, replace_module_state

if TYPE_CHECKING:
    from torch import Tensor, nn
    from torch.optim import Optimizer

    from subnode.client.custom_loop import ModuleCopies

# A backward pass costs about two forward passes.
FORWARD_COST_FRACTION = 1 / 3
# The entry of `Local.optimizers` under which the learner's module state is checkpointed and rolled back.
MODULE_STATE_KEY = "<module state>"
FitFunction = Callable[[TrainingTask], TrainingResult]


@dataclass(frozen=True)
class Batches:
    """A sized iterable like a DataLoader. Each iteration draws new batches."""

    steps: int
    iterate_batches: Callable[[], Iterator[tuple[Any, Any]]]

    def __len__(self) -> int:
        return self.steps

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        return self.iterate_batches()


@dataclass(slots=True)
class Local:
    """One subnode's training context in one round. The radio model charges time and energy for its steps."""

    id: str
    round: int
    samples: int
    """The number of training rows."""
    individualized: bool
    settings: SubnodeSettings
    state: State
    kept: Weights
    """The local layers, which are never uploaded."""
    mu: float
    """`personalization.mu` for an individualized subnode, and otherwise 0."""

    _learner: Learner
    _parameters: pb.TrainingParameters
    _seed: int
    _federated_template: Weights
    """A template of the federated weights, for the tensor names and shapes."""
    _validation_rows: int
    _fit: FitFunction | None = None
    optimizers: dict[str, Mapping[str, Vector]] = field(default_factory=dict)
    earlier: Weights | None = None
    """Its personalized model from the run in `model.start_from`. May be None after its first aggregated upload."""
    metric_log: MetricLog | None = None
    """Set only while `train` runs."""
    steps_taken: int = 0
    processed_samples: float = 0.0
    _loop: PlainLoop | None = None
    _modules: "ModuleCopies | None" = None
    _prepaid_passes: int = 0
    """The forward passes of one row that `batches` and `rows` have charged, and the module has not run yet."""
    _rng: np.random.Generator | None = None
    _pass_counts: dict[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.optimizers[MODULE_STATE_KEY] = self._learner.module_state = dict(self.optimizers.get(MODULE_STATE_KEY, {}))
        self._seed_custom_code()

    @property
    def steps(self) -> int:
        """The number of gradient steps per round that the scenario assigns to this subnode."""
        return self._parameters.iterations

    @property
    def learning_rate(self) -> float:
        """The learning rate of this round."""
        return self._parameters.learning_rate

    @property
    def rng(self) -> np.random.Generator:
        """A random generator determined by the run's seed, the subnode id and the round."""
        self._rng = self._rng or create_generator(self._seed, "method")
        return self._rng

    def fit(
        self,
        weights: Mapping[str, Any],
        *,
        steps: int | None = None,
        learning_rate: float | None = None,
        anchor: Mapping[str, Any] | None = None,
        mu: float | None = None,
        correction: Mapping[str, Any] | None = None,
        layers: Iterable[str] | None = None,
        optimizer: str = "",
    ) -> Weights:
        """Train `weights` with the built-in loop for `steps` at `learning_rate`, and return the trained weights.

        The term `mu |w - anchor|^2` is added to the loss, and `correction` to every gradient. If `layers` is set, only
        those are trained. Each `optimizer` name has separate state that persists across rounds. Kept layers that
        `weights` lacks are read from `self.kept` and updated there.
        """
        if self._fit is None:
            raise CellfedError("local.fit is for `train` and `finish`, where its steps are charged")
        provided, parameters = self._convert_to_weights(weights), pb.TrainingParameters()
        parameters.CopyFrom(self._parameters)
        parameters.iterations = self._validate_steps(steps)
        parameters.learning_rate = self.learning_rate if learning_rate is None else learning_rate
        if (mu is None) != (anchor is None):
            raise CellfedError("local.fit takes `anchor` and `mu` together")
        if not parameters.iterations:
            return provided
        vectors = self.add_kept_layers(provided)
        anchors = self._convert_to_weights(anchor).vectors if mu and anchor else {}
        if decay := parameters.weight_decay / 2:
            # mu |w - a|^2 + decay |w|^2 has the gradient of one proximal term, with a shrunken anchor.
            anchor_fraction, mu = (mu or 0) / ((mu or 0) + decay), (mu or 0) + decay
            anchors = {part: anchor_fraction * anchors.get(part, vector) for part, vector in vectors.items()}
        task = TrainingTask(
            self._learner,
            parameters,
            self._derive_next_seed(optimizer),
            vectors,
            self.optimizers.get(optimizer, {}),
            float(mu or 0),
            anchors,
            self._convert_to_weights(correction).vectors if correction else {},
            None if layers is None else self._match_layers(layers),
            self.round,
            self._learner.module_state,
        )
        vectors, self.optimizers[optimizer], module_state = self._fit(task)
        replace_module_state(self._learner, module_state)
        self._record_work(parameters.iterations, parameters.iterations * min(parameters.batch_size, self.samples))
        if self._loop is None:  # Other subnodes have run meanwhile.
            self._seed_custom_code()
        return self._store_kept_layers(vectors, provided)

    def training_loss(self, weights: Mapping[str, Any]) -> float:
        """Return the mean loss of `weights` over the training rows."""
        self.processed_samples += FORWARD_COST_FRACTION * self.samples
        return self._learner.compute_training_loss(self.add_kept_layers(weights), self._parameters.loss)

    def validation_loss(self, weights: Mapping[str, Any]) -> float | None:
        """Return the mean loss of `weights` over the validation rows, or None if there are none."""
        self.processed_samples += FORWARD_COST_FRACTION * self._validation_rows
        losses = self._learner.compute_validation_losses(self.add_kept_layers(weights), self._parameters.loss)
        return float(losses.mean()) if len(losses) else None

    def log_metric(self, name: str, value: Any) -> None:
        """Record the number `value` for the column `name` of rounds.csv, which has its mean over calls and subnodes."""
        if self.metric_log is None:
            raise CellfedError("local.log_metric is for `train`, whose upload carries the values")
        self.metric_log.add_value(name, value)

    # The interface for methods with a custom training loop.

    def module(self, weights: Mapping[str, Any]) -> "nn.Module":
        """Return a new copy of the torch module, loaded with `weights` and in training mode. Its passes are charged."""
        from subnode.client.custom_loop import ModuleCopies  # Deferred, since it imports torch.

        loop, self._modules = (
            self._create_loop(self.add_kept_layers(weights)),
            self._modules or ModuleCopies(self._record_passes),
        )
        self._modules.add_loop(loop)
        return loop.module

    def create_optimizer(self, module: "nn.Module") -> "Optimizer":
        """Return a new optimizer for `module`, with the scenario's settings and this round's learning rate."""
        from subnode.client.custom_loop import create_round_optimizer

        return create_round_optimizer(module, self.settings.training, self.learning_rate)

    def batches(self, steps: int | None = None) -> Batches:
        """Return `steps` batches of the features and targets that `fit` would use. A draw costs at least one step."""
        loop, count = self._plain_loop, self._validate_steps(steps)

        def iterate_batches() -> Iterator[tuple[Any, Any]]:
            for batch in loop.batches(count, self._derive_next_seed("")):
                self._record_work(1, row_count := min(self._parameters.batch_size, self.samples))
                self._prepaid_passes += round(row_count / FORWARD_COST_FRACTION)
                yield batch

        return Batches(count, iterate_batches)

    def rows(self, batch_size: int = 1) -> Iterator[tuple[Any, Any]]:
        """Yield every training row once, in order, in batches of up to `batch_size`. It costs a forward pass."""
        if operator.index(batch_size) < 1:
            raise CellfedError(f"local.rows needs a batch_size of at least 1, not {batch_size}")
        self.processed_samples += FORWARD_COST_FRACTION * self.samples
        self._prepaid_passes += self.samples
        return self._plain_loop.rows(batch_size)

    def loss(self, outputs: Any, targets: Any) -> "Tensor":
        """Return the run's loss of `outputs` against `targets`, averaged over the batch."""
        return self._plain_loop.loss(outputs, targets)

    def weights_of(self, module: "nn.Module") -> Weights:
        """Return the federated weights of `module`, which has the model's tensors. Kept layers go in `self.kept`."""
        vectors = self._modules.read_weights(module) if self._modules else None
        if vectors is None:
            vectors = (self._federated_template | self.kept).like(module.state_dict()).vectors
        return self._store_kept_layers(vectors, self._federated_template)

    def add_kept_layers(self, weights: Mapping[str, Any]) -> Vectors:
        """Return the vectors of `weights`, completed with the layers in `self.kept` that it lacks."""
        provided = self._convert_to_weights(weights)
        if missing := self._federated_template.vectors.keys() - provided.vectors.keys():
            raise CellfedError(
                f"the weights to train or to serve lack the model's {self.kept.layout[min(missing)].slots[0].name!r}"
            )
        kept_vectors = {part: vector for part, vector in self.kept.vectors.items() if part not in provided.vectors}
        return provided.vectors | kept_vectors

    @property
    def _plain_loop(self) -> PlainLoop:
        return self._loop or self._create_loop({})

    def _create_loop(self, weights: Vectors) -> PlainLoop:
        if self._fit:  # Train inline from now on, so that other subnodes cannot draw from torch's global generator.
            self._fit = lambda task: self._learner.train([task], 1)[0]
        self._loop = self._learner.create_plain_loop(weights, self._parameters, self._seed)
        return self._loop

    def _seed_custom_code(self) -> None:
        """Seed the global generators, from which a custom method may draw, as when it builds a module."""
        if self.settings.data.task != "echo" and not methods.is_built_in(self.settings.federation.method):
            from cellfed_core.models.randomness import seed_generators

            seed_generators(derive_seed(self._seed, "custom code", self.steps_taken))

    def _convert_to_weights(self, provided: Mapping[str, Any]) -> Weights:
        if isinstance(provided, Weights):
            return provided
        if not isinstance(provided, Mapping):
            raise CellfedError(
                f"a model must be Weights or a dict of the model's tensors, not {type(provided).__name__}"
            )
        return self._federated_template.like(provided)

    def _store_kept_layers(self, trained: Vectors, template: Weights) -> Weights:
        if trained.keys() == template.vectors.keys():
            return Weights(template.layout, trained)
        kept_vectors = {part: vector for part, vector in trained.items() if part not in template.vectors}
        self.kept |= Weights(self.kept.layout, kept_vectors)
        return Weights(template.layout, {part: trained[part] for part in template.vectors})

    def _validate_steps(self, steps: int | None) -> int:
        if steps is not None and not 0 <= operator.index(steps) < 2**31:
            raise CellfedError(f"cannot take {steps} steps")
        return self.steps if steps is None else int(steps)

    def _derive_next_seed(self, optimizer: str) -> int:
        """Return the batch seed for the next pass of `optimizer`. All optimizers share the seed of their first pass."""
        count = self._pass_counts[optimizer] = self._pass_counts.get(optimizer, 0) + 1
        return self._seed if count == 1 else derive_seed(self._seed, count)

    def _record_work(self, steps: int, samples: float) -> None:
        self.steps_taken += steps
        self.processed_samples += samples

    def _record_passes(self, pass_count: int) -> None:
        prepaid_count = min(pass_count, self._prepaid_passes)
        self._prepaid_passes -= prepaid_count
        self.processed_samples += FORWARD_COST_FRACTION * (pass_count - prepaid_count)

    def _match_layers(self, layers: Iterable[str]) -> frozenset[str]:
        names, matched = [*self._federated_template, *self.kept], set[str]()
        for layer in [layers] if isinstance(layers, str) else layers:
            matches = [
                name for name in names if name == layer or fnmatchcase(name, layer) or fnmatchcase(name, f"{layer}.*")
            ]
            if not matches:
                raise CellfedError(f"no layer matches {layer!r}; the model has {', '.join(names[:12])}")
            matched.update(matches)
        if not matched:
            raise CellfedError("local.fit was given no layers to train")
        return frozenset(matched)
