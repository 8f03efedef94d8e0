"""What happens to an update: a subnode applies TRANSFORMS in order, and their inverses run in reverse order."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from cellfed_core.aggregation.transforms.base import Update, UpdateTransform
from cellfed_core.aggregation.transforms.clipping import Clipping
from cellfed_core.aggregation.transforms.fixed_point import BoundedFixedPoint, FixedPoint
from cellfed_core.aggregation.transforms.masking import Masking
from cellfed_core.aggregation.transforms.quantization import Quantization
from cellfed_core.aggregation.transforms.weighting import Weighting
from cellfed_core.config import SubnodeSettings
from cellfed_core.methods.weights import Weights
from cellfed_core.privacy.updates import get_sections

TRANSFORMS: list[type[UpdateTransform]] = [
    # A transform of `Update.values` goes here, before the clipping and the encodings of `[privacy]`.
    Clipping,
    Weighting,
    Quantization,
    FixedPoint,
    BoundedFixedPoint,
    Masking,
]


def create_transforms(settings: SubnodeSettings) -> list[UpdateTransform]:
    """Return new instances of the TRANSFORMS that `settings` enable."""
    return [transform for create in TRANSFORMS if (transform := create(settings)).get_enabling_setting()]


def transform_update(steps: Iterable[Callable[[Update], None]], model: Weights, base: Weights, **fields: Any) -> Update:
    """Run `steps` on the change from `base` to `model`, as an `Update` with `fields`."""
    parts = sorted(model.vectors)
    with np.errstate(all="ignore"):  # the encodings and the upload validation report non-finite values
        vector = np.concatenate([np.subtract(model.vectors[part], base.vectors[part], dtype=float) for part in parts])
        update = Update(get_sections({part: model.layout[part] for part in parts}), vector, base=base, **fields)
        for step in steps:
            step(update)
    return update


def transform_model(steps: Sequence[Callable[[Update], None]], model: object, base: object, **fields: Any) -> Any:
    """Return `base` plus the result of `transform_update`, or `model` itself if it is not a change of `base`."""
    if not (steps and isinstance(model, Weights) and isinstance(base, Weights)):
        return model
    if not (model and model.vectors.keys() <= base.vectors.keys()):
        return model
    vector, vectors = transform_update(steps, model, base, **fields).vector, {}
    for part, trained in sorted(model.vectors.items()):
        change, vector = np.split(vector, [len(trained)])
        vectors[part] = (base.vectors[part] + change).astype(trained.dtype)
    return Weights(model.layout, vectors)
