"""The objects that a learner provides to a method with a custom training loop."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from cellfed_core.protocol.layout import Vectors

if TYPE_CHECKING:
    from torch import Tensor, nn


class PlainLoop(NamedTuple):
    """The module, batch iterators and loss for a custom training loop."""

    module: "nn.Module"
    """The method's private copy of the module, in training mode."""
    batches: Callable[[int, int], Iterator[tuple[Any, Any]]]
    """Takes a step count and a seed, and yields the features and targets of the built-in loop's batches."""
    rows: Callable[[int], Iterator[tuple[Any, Any]]]
    """Takes a maximum batch size, and yields every training row once, in order."""
    loss: Callable[[Any, Any], "Tensor"]
    """Computes the run's loss from a batch's outputs and targets."""
    read_weights: Callable[[], Vectors]
    """Returns the module's current weights."""
