"""The objects passed to a method's server-side hooks: `Server`, `Subnode` and `Upload`."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np

from ai_mgmt_node.aggregation.aggregators import build_validating_aggregator
from ai_mgmt_node.models.variants import Variants
from cellfed_core.common.seeds import create_generator
from cellfed_core.common.vector_math import compute_distance
from cellfed_core.config import Scenario
from cellfed_core.errors import CellfedError
from cellfed_core.methods.bundles import MODEL, Bundles
from cellfed_core.methods.logged_metrics import MetricLog
from cellfed_core.methods.state import State
from cellfed_core.methods.weights import Weights
from cellfed_core.protocol import pb
from cellfed_core.protocol.layout import Vector

MOMENTUM_RESET_COSINE = -0.5


@dataclass(slots=True)
class Subnode:
    """The server's record of one subnode."""

    id: str
    variant: str
    samples: int
    """Number of training rows."""
    individualized: bool = False
    own_share: float = 1.0
    present: bool = True
    state: State = field(default_factory=dict)


class UploadRejectedError(Exception):
    """Raised inside an aggregation hook to exclude the upload of `subnode` for `reason`."""

    def __init__(self, subnode: str, reason: str) -> None:
        self.subnode, self.reason = subnode, reason


@dataclass(frozen=True, eq=False)
class Upload(Mapping[str, Any]):
    """One subnode's uploaded bundles, by name. Indexing with a missing name rejects the upload."""

    subnode: Subnode
    samples: int
    steps: int
    base_version: int
    """Number of rounds aggregated into the models that the subnode trained from."""
    bundles: Bundles
    sent: dict[str, Weights]
    """For each uploaded `Weights` bundle, the bundle of the same name that was delivered to the subnode."""

    def __getitem__(self, name: str) -> Any:
        return self.bundles[name] if name in self.bundles else self.reject(f"an upload that lacks {name!r}")

    def __contains__(self, name: object) -> bool:
        return name in self.bundles

    def __iter__(self) -> Iterator[str]:
        return iter(self.bundles)

    def __len__(self) -> int:
        return len(self.bundles)

    def get(self, name: str, default: Any = None) -> Any:
        return self.bundles.get(name, default)

    def reject(self, reason: str) -> NoReturn:
        """Reject this upload for `reason`: aggregation restarts without it, and its subnode rolls its state back."""
        raise UploadRejectedError(self.subnode.id, reason)


class Server:
    """The state and the operations available to a method's server-side hooks."""

    # `__slots__` prevents a method from storing state in attributes that checkpoints would omit.
    __slots__ = (
        "_aggregator",
        "_momentum",
        "_variants",
        "buffers_under_way",
        "cache",
        "census",
        "metric_log",
        "mixtures",
        "movement",
        "neighbours",
        "personalized_recipients",
        "round",
        "settings",
        "state",
        "subnodes",
    )

    def __init__(self, settings: Scenario, momentum: float, variants: Variants) -> None:
        self.settings = settings
        self.round = 1
        self.state: State = {}
        self.subnodes: dict[str, Subnode] = {}
        """Subnodes with an accepted upload, in the order of their first accepted upload."""
        self.census = pb.Census()
        self.cache: dict[str, Any] = {}
        """Cache for values that `send` derives from `state`. It is cleared whenever `state` may have changed."""
        self.mixtures: dict[str, Mapping[str, float]] = {}
        self.neighbours: dict[str, Mapping[str, float]] = {}
        self.personalized_recipients: Sequence[str] = ()
        """In `send`, the ids that get an individualized or a trial model in this delivery, in call order."""
        self.metric_log: MetricLog | None = None
        """Set only while `aggregate` runs."""
        self.movement = 0.0
        self.buffers_under_way = 1.0
        """Under buffered timing, the number of in-flight uploads in units of rounds, including this round."""
        self._variants = variants
        self._aggregator = build_validating_aggregator(
            settings.federation.aggregator, settings.federation.trim_fraction
        )
        configured_momentum = settings.federation.server_momentum
        self._momentum = momentum if configured_momentum is None else configured_momentum

    @property
    def model(self) -> Weights:
        """The global model."""
        model: Weights = self.state[MODEL]
        return model

    @model.setter
    def model(self, _: Weights) -> None:
        raise CellfedError("use server.step(weights) to change the global model, so that server momentum applies")

    @property
    def momentum(self) -> float:
        """This round's momentum coefficient. It ramps up, because repeating the large first steps would overshoot."""
        return min(self._momentum, max(self.round - 2, 0) / (self.round + 1))

    def rng(self, *purpose: str | int) -> np.random.Generator:
        """Return a random generator determined by the run's seed, the round number and `purpose`."""
        return create_generator(self.settings.seed, "server", self.round, *purpose)

    def mean(
        self,
        uploads: Sequence[Upload] | Sequence[Subnode],
        of: str | Sequence[Any] = MODEL,
        weights: Sequence[float] | None = None,
    ) -> Any:
        """Aggregate one value per upload or subnode in `uploads` with `federation.aggregator`.

        `of` is a bundle name or a sequence of values. `weights` defaults to the sample counts.
        """
        subnodes = [upload.subnode if isinstance(upload, Upload) else upload for upload in uploads]
        if isinstance(of, str):
            of = [upload[of] if isinstance(upload, Upload) else upload.state[of] for upload in uploads]
        mixing_weights = [subnode.samples for subnode in subnodes] if weights is None else weights
        weighted_entries = [entry for entry in zip(subnodes, of, mixing_weights, strict=True) if entry[2]]
        if not weighted_entries:
            raise CellfedError("server.mean needs at least one upload with a weight")
        signatures = [_get_shape_signature(value) for _, value, _ in weighted_entries]
        majority_signature = max(dict.fromkeys(signatures), key=signatures.count)
        for (subnode, _, _), signature in zip(weighted_entries, signatures, strict=True):
            if signature != majority_signature:
                raise UploadRejectedError(subnode.id, "an upload whose tensors differ from the other uploads'")
        contributors, values, mixing_weights = zip(*weighted_entries, strict=True)
        contributor_variants = [subnode.variant for subnode in contributors]
        return self._aggregate_values(contributor_variants, values, np.array(mixing_weights, float))

    def step(self, target: Mapping[str, Any], name: str = MODEL) -> None:
        """Move the shared model `state[name]` to `target`, with the run's decay and server momentum.

        target <- decay G + (1 - decay) target,   v <- m v + target - G,   G <- G + v

        Under buffered timing, a step affects the uploads only d = `buffers_under_way` rounds later. So that it does
        not overshoot meanwhile, v moves only 1 / (2 d - 1) of the way, and steps shrink by 2 / sqrt(d) past d = 4.
        """
        old_weights: Weights = self.state[name]
        new_weights = target if isinstance(target, Weights) else old_weights.like(target)
        decay, delay = self.settings.federation.decay, self.buffers_under_way
        if delay > 4:
            decay = 1 - (1 - decay) * 2 / delay**0.5
        if decay:
            new_weights = Weights.sum([old_weights, new_weights], [decay, 1 - decay])
        if self._momentum:
            step, velocity = new_weights - old_weights, self.state.get(f"{name}/velocity")
            if velocity and not _reverses_direction(step, velocity):
                step |= step + self.momentum * velocity
            velocity = velocity or step.zeros()
            new_velocity = step if delay == 1 else step | velocity + (step - velocity) / (2 * delay - 1)
            self.state[f"{name}/velocity"] = velocity | new_velocity
            new_weights = (old_weights + step).with_buffers(new_weights)
        _validate_weights(new_weights, name)
        self.state[name] = old_weights | new_weights
        self.note_movement(new_weights, old_weights)

    def log_metric(self, name: str, value: Any) -> None:
        """In `aggregate`, record the number `value` for the column `name` of rounds.csv. Several calls are averaged."""
        if self.metric_log is None:
            raise CellfedError("server.log_metric is for `aggregate`, which runs once per round")
        self.metric_log.add_value(name, value)

    def note_movement(self, new: Weights, old: Weights) -> None:
        """Record the relative change from `old` to `new` for `stopping.movement`, which uses the round's maximum.

        `step` calls this itself.
        """
        if self.settings.stopping.movement:
            self.movement = max(self.movement, (new - old).norm() / (new.norm() or 1.0))

    def note_mixture(self, subnode: Subnode, shares: Mapping[str, float]) -> None:
        """In `send`, record each model's weight (`shares`) in the model of `subnode`, for the trace and `explain`."""
        self.mixtures[subnode.id] = shares

    def note_neighbours(self, subnode: Subnode, shares: Mapping[str, float]) -> None:
        """In `send_trials`, record the neighbours whose tests `subnode` may use, with `shares` that sum to 1."""
        self.neighbours[subnode.id] = shares

    def restricted(self, weights: Weights, subnode: Subnode) -> Weights:
        """Return `weights` with zeros in the coordinates that the variant of `subnode` lacks."""
        return self._variants.mask_to_variant(subnode.variant, weights)

    def outputs(self, weights: Weights, subnode: Subnode) -> Vector:
        """Return the outputs of the network of `subnode` with `weights`, on common random rows. Requires torch."""
        return self._variants.compute_probe_outputs(subnode.variant, weights)

    def _aggregate_values(self, variants: Sequence[str], values: Sequence[Any], mixing_weights: Vector) -> Any:
        first_value = values[0]
        if isinstance(first_value, Weights):
            vectors = {}
            for part, vector in first_value.vectors.items():
                # A coordinate that none of these variants covers keeps its delivered value.
                part_vectors, alignment = [value.vectors[part] for value in values], self._variants.alignments[part]
                average = alignment.aggregate(self._aggregator, variants, part_vectors, mixing_weights, vector)
                vectors[part] = np.asarray(average, vector.dtype)
            return Weights(first_value.layout, vectors)
        if isinstance(first_value, Mapping):
            return {
                key: self._aggregate_values(variants, [value[key] for value in values], mixing_weights)
                for key in first_value
            }
        dtype = np.result_type(np.asarray(first_value).dtype, np.float32)
        flat_values = [np.asarray(value, dtype).reshape(-1) for value in values]
        average = self._aggregator(flat_values, mixing_weights / mixing_weights.sum())
        return average.reshape(np.shape(first_value))[()]


def _reverses_direction(step: Weights, velocity: Weights) -> bool:
    """Return whether `step` opposes `velocity`. Momentum then resets to avoid oscillation, notably under local Adam."""
    flat_step, flat_velocity = step.flat(), velocity.flat()
    min_inner_product = MOMENTUM_RESET_COSINE * step.norm() * velocity.norm()
    return len(flat_step) == len(flat_velocity) and bool(flat_step @ flat_velocity < min_inner_product)


def _validate_weights(weights: Weights, name: str) -> None:
    """Raise if `weights` is non-finite or has a negative variance. Uploads are validated, so this is a method error."""
    for part, vector in weights.vectors.items():
        if not math.isfinite(compute_distance(vector)):
            raise CellfedError(f"server.step made {name!r} not finite")
        for slot in weights.layout[part].buffers:
            if slot.name.endswith("running_var") and (vector[slot.span] < 0).any():
                raise CellfedError(f"server.step made {slot.name!r} negative; add .with_buffers(server.mean(uploads))")


def _get_shape_signature(value: Any) -> object:
    if isinstance(value, Weights):
        return frozenset(value.vectors)
    if isinstance(value, Mapping):
        return "dict", frozenset((key, np.shape(array)) for key, array in value.items())
    return np.shape(value)
