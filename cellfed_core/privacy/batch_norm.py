"""Scale-free coordinates for updates of running statistics, so that one clip norm suits features of any unit.

For a global mean m and variance v that training changed to m' and v':

    v'' = v' + (m' - m)^2,    mean coordinate = (m' - m) / sqrt(v''),    variance coordinate = log(v'' / v) / 2

The term (m' - m)^2 inflates the variance while the mean is far off. Clipped steps then grow geometrically, and reach a
distant mean in a logarithmic number of rounds. Noise on the logarithm cannot make a variance negative.
"""

from collections.abc import Iterator

import numpy as np

from cellfed_core.protocol.layout import PartLayout, TensorSlot, Vector

MIN_VARIANCE = 1e-20


def find_running_statistics(layout: PartLayout) -> Iterator[tuple[TensorSlot, TensorSlot]]:
    """Yield each `running_mean` buffer with the `running_var` buffer of the same layer."""
    buffers = {slot.name: slot for slot in layout.buffers if slot.dtype.kind not in "iubc"}
    for name, mean in buffers.items():
        variance = buffers.get(name.removesuffix("running_mean") + "running_var")
        if name.endswith("running_mean") and variance and variance.shape == mean.shape:
            yield mean, variance


def normalize_statistics(layout: PartLayout, previous: Vector, update: Vector) -> None:
    """Replace the changes of the running statistics in `update` by their scale-free coordinates."""
    for mean, variance in find_running_statistics(layout):
        previous_variance = np.maximum(previous[variance.span].astype(float), MIN_VARIANCE)
        inflated = np.maximum(previous_variance + update[variance.span] + update[mean.span] ** 2, MIN_VARIANCE)
        update[mean.span] /= np.sqrt(inflated)
        update[variance.span] = np.log(inflated / previous_variance) / 2


def denormalize_statistics(layout: PartLayout, previous: Vector, update: Vector) -> None:
    """Replace the scale-free coordinates in `update` by changes of the running statistics."""
    for mean, variance in find_running_statistics(layout):
        previous_variance = np.maximum(previous[variance.span].astype(float), MIN_VARIANCE)
        new_variance = previous_variance * np.exp(2 * update[variance.span])
        update[mean.span] *= np.sqrt(new_variance)
        update[variance.span] = new_variance - previous[variance.span]
