"""The `Learner` protocol, through which the subnode client trains and evaluates a model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import TYPE_CHECKING, NamedTuple, Protocol

from cellfed_core.methods.plain_loop import PlainLoop
from cellfed_core.protocol import pb
from cellfed_core.protocol.layout import Layout, Part, Vector, Vectors

if TYPE_CHECKING:
    from cellfed_core.data.shard import Rows, Shard
    from subnode.data.row_streams import RowStream

ModuleState = Mapping[str, Vector]
"""A subnode's changes to the unregistered state of the "module" and of the "loss". An unchanged one has no entry."""


class BuiltModel(NamedTuple):
    """A newly built model's layout and initial tensors."""

    layout: Layout
    tensors: Mapping[str, Vector]
    """The seeded initial values, in their original dtypes."""
    aliases: Mapping[str, str]
    wrapped_paths: Sequence[str] = ()
    has_given_weights: bool = False
    flops_per_sample: int = 0
    """The floating-point operations of a training step, per row; 0 if unknown."""


@dataclass(frozen=True)
class TrainingTask:
    """One subnode's training in one round. Its arrays are read-only."""

    learner: "Learner"
    parameters: pb.TrainingParameters
    seed: int
    weights: Vectors
    optimizer_state: Mapping[str, Vector]
    """The optimizer and scheduler state from the previous task; initially empty."""
    mu: float
    anchor: Mapping[Part, Vector]
    """The term mu * ||w - anchor||^2 over these parts is added to the loss."""
    correction: Mapping[Part, Vector] = field(default_factory=dict)
    """Added to every gradient of these parts, before clipping."""
    trainable_names: frozenset[str] | None = None
    """The names of the only tensors that the optimizer changes; None for all."""
    round: int = 1
    """The federation's round number, which determines the position in a `torch.optim` schedule."""
    module_state: ModuleState = field(default_factory=dict)


class TrainingResult(NamedTuple):
    """The weights and persistent state after a `TrainingTask`."""

    weights: Vectors
    optimizer_state: Mapping[str, Vector]
    module_state: ModuleState = MappingProxyType({})


class ValidationResult(NamedTuple):
    """A model's loss and task metric on the validation rows."""

    loss: float
    metric: float
    """NaN if it is undefined on the validation rows, and infinite if the model has diverged."""


class Learner(Protocol):
    """Trains and evaluates a model on one subnode's data. Its methods are never called concurrently.

    Results depend only on the arguments and `module_state`, so a replay is deterministic.
    """

    runs_inline: bool
    """True if its calls are too short to justify a worker thread."""
    module_state: dict[str, Vector]
    """The ModuleState that evaluation and custom loops use. `Local` sets it to that of the acknowledged round."""

    def build_profile(self) -> pb.DataProfile:
        """Return the profile of the subnode's data."""

    def build_model(self, model_spec: pb.Blueprint) -> BuiltModel:
        """Build the model that `model_spec` describes, with seeded initial weights."""

    def prepare_model(self, model_spec: pb.Blueprint, frozen: Mapping[str, Vector]) -> Layout:
        """Prepare to train the model in `model_spec` with the `frozen` tensors, and return its local layout."""

    @staticmethod
    def train(tasks: Sequence[TrainingTask], thread_count: int) -> list[TrainingResult]:
        """Train the `tasks` of several subnodes, possibly batched, on up to `thread_count` threads."""

    def create_plain_loop(self, weights: Vectors, parameters: pb.TrainingParameters, seed: int) -> PlainLoop:
        """Return the module, loaded with `weights`, and the batches for a custom loop. Also seed torch with `seed`."""

    def compute_training_loss(self, weights: Vectors, loss: str) -> float:
        """Return the mean `loss` of `weights` over the training rows, in evaluation mode."""

    def compute_validation_losses(self, weights: Vectors, loss: str) -> Vector:
        """Return the `loss` of `weights` per validation row or episode, in a fixed order. The result may be empty."""

    def validate_model(self, weights: Vectors, loss: str) -> ValidationResult | None:
        """Return the `loss` and metric of `weights` on the validation rows, or None if there are none."""

    def compute_test_metrics(self, weights: Vectors) -> dict[str, float]:
        """Return the task's metrics of `weights` on the test rows; empty if there are none."""

    def export_state(self, weights: Vectors) -> pb.SavedState:
        """Return the part of `module_state` that is saved with a model that has `weights`."""

    def import_state(self, state: pb.SavedState) -> None:
        """Replace the module's entry in `module_state`, so that evaluation matches a model saved with `state`."""


class RowLearner(Learner, Protocol):
    """A learner whose rows can change during a run."""

    stream: "RowStream"

    def replace_rows(self, shard: "Shard") -> None:
        """Continue with the rows of `shard`. The profile gets their counts, and retains its statistics."""

    def compute_row_losses(self, weights: Vectors, rows: "Rows", loss: str) -> Vector:
        """Return the `loss` of `weights` for each of `rows` whose class the model has."""

    def measure_rows(self, weights: Vectors, rows: "Rows") -> float:
        """Return the task's primary metric of `weights` on `rows`, or NaN if it has none."""


def replace_module_state(learner: Learner, module_state: Mapping[str, Vector | None]) -> None:
    """Update `learner.module_state` in place, since the round's snapshot refers to that dict."""
    entries = {owner: changes for owner, changes in module_state.items() if changes is not None}
    learner.module_state.clear()
    learner.module_state.update(entries)
