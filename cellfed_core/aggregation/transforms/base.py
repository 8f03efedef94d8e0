"""The interface of an update transform, and the values that it operates on."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from cellfed_core.aggregation.requirements import Declaration
from cellfed_core.config import SubnodeSettings
from cellfed_core.coordination.progress import Progress
from cellfed_core.methods.weights import Weights
from cellfed_core.privacy.updates import UpdateSections
from cellfed_core.privacy.word_encoding import Words
from cellfed_core.protocol import pb
from cellfed_core.protocol.layout import Vector

if TYPE_CHECKING:
    from cellfed_core.privacy.budget import PrivacyBudget


@dataclass
class Update:
    """A subnode's change of the model, or the aggregate of such changes. Transforms modify it in place."""

    sections: UpdateSections
    vector: Vector = field(default_factory=lambda: np.empty(0))
    """The float64 changes of all federated tensors, buffers included."""
    words: Words = field(default_factory=lambda: np.empty(0, np.uint32))
    """Under `[privacy]`, the encoding of `vector` that is summed modulo 2^32. An analog sum has none."""
    term: pb.TermInstruction = field(default_factory=pb.TermInstruction)
    weight: float = 1.0
    base: Weights | None = None
    """On a subnode, the model that it received."""
    seed: int = 0
    """On a subnode, a seed for this update."""
    term_count: int = 1
    """In an aggregate, the number of summed updates."""
    discard_reason: str | None = None
    """Set by an inverse if the aggregate is unusable, so that the round is repeated."""

    @property
    def values(self) -> Vector:
        """The changes of the trainable tensors."""
        return self.vector[self.sections.trainable]

    @values.setter
    def values(self, values: Vector) -> None:
        self.vector[self.sections.trainable] = values


@dataclass
class SumPlan:
    """The coordinator's parameters of one sum under `[privacy]`. The transforms fill in `term` and `word_count`."""

    sections: UpdateSections
    progress: Progress
    budget: "PrivacyBudget | None"
    max_term_count: int
    """The number of selected subnodes. Under `epsilon` it is the number of members, since the sample size is secret."""
    term: pb.TermInstruction = field(default_factory=pb.TermInstruction)
    word_count: int = 0
    max_term_weight: float = 1.0
    """The largest staleness weight in the sum. It is public, so the noise shrinks by it."""
    max_channel_gain: float = 1.0
    """The largest factor by which the uplink can multiply a value of a term."""

    @cached_property
    def value_count(self) -> int:
        """The number of values to encode. A transform that changes the number assigns it."""
        return self.sections.trainable_size


class UpdateTransform:
    """One step between a subnode's training and the method's aggregation. Each node has a separate instance."""

    declaration: ClassVar[Declaration | None] = None
    """The capabilities that it requires of the run's other parts, and withholds from them."""

    def __init__(self, settings: SubnodeSettings) -> None:
        self.settings = settings

    def get_enabling_setting(self) -> str:
        """Return the name of the setting that enables this transform in `self.settings`, or "" if it is disabled."""
        raise NotImplementedError

    def prepare_sum(self, plan: SumPlan) -> None:
        """On the coordinator, before training: add the parameters that all subnodes share to `plan.term`."""
        self.plan = plan

    def apply(self, update: Update) -> None:
        """On a subnode: transform its `update`."""
        raise NotImplementedError

    def invert(self, aggregate: Update) -> None:
        """Before the method aggregates: undo `apply` on the sum of the updates, or on each one if none is summed."""
