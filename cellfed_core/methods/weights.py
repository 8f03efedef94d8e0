"""A model's tensors by name, with elementwise arithmetic."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NoReturn

import numpy as np

from cellfed_core.common.vector_math import compute_count_sketch, compute_distance, compute_weighted_sum
from cellfed_core.errors import CellfedError
from cellfed_core.protocol.layout import PERSONALIZED_PARTS, Layout, Vector, Vectors


def to_numpy(value: Any) -> Vector:
    """Convert `value`, a torch tensor or an array-like, to a NumPy array."""
    return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)


def _make_operator(function: np.ufunc, reflected: bool = False) -> Callable[["Weights", Any], "Weights"]:
    return lambda self, other: self._apply_ufunc(function, (other, self) if reflected else (self, other))


class Weights(Mapping[str, Vector]):
    """An immutable model, or a value with a model's shape, such as an update. Arithmetic returns new Weights.

    Each part is one flat vector. Arithmetic on operands with different parts covers only their common parts.
    """

    def __init__(self, layout: Layout, vectors: Vectors) -> None:
        self.layout, self.vectors = layout, vectors

    def __getitem__(self, name: str) -> Vector:
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return (slot.name for part in sorted(self.vectors) for slot in self.layout[part].slots)

    def __len__(self) -> int:
        return sum(len(self.layout[part].slots) for part in self.vectors)

    def __bool__(self) -> bool:
        return bool(self.vectors)

    def __repr__(self) -> str:
        return f"Weights({', '.join(f'{name}{list(tensor.shape)}' for name, tensor in self.items())})"

    __add__, __radd__ = _make_operator(np.add), _make_operator(np.add, True)
    __sub__, __rsub__ = _make_operator(np.subtract), _make_operator(np.subtract, True)
    __mul__, __rmul__ = _make_operator(np.multiply), _make_operator(np.multiply, True)
    __truediv__, __rtruediv__ = _make_operator(np.divide), _make_operator(np.divide, True)
    __pow__ = _make_operator(np.power)

    def __neg__(self) -> "Weights":
        return self._apply_ufunc(np.negative, (self,))

    def __array_ufunc__(self, function: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        """Lets NumPy's elementwise functions, such as `np.sqrt` and `np.maximum`, take and return Weights."""
        return self._apply_ufunc(function, operands) if method == "__call__" and not options else NotImplemented

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise CellfedError("Weights are not an array; use .flat(), a tensor's name, Weights.sum or server.mean")

    def __or__(self, other: Mapping[str, Any]) -> "Weights":
        """Return these weights with the tensors of `other` replacing those of the same name."""
        if isinstance(other, Weights):
            return Weights(self.layout, self.vectors | other.vectors) if other else self
        return self.like({**self, **other})

    def like(self, tensors: Mapping[str, Any]) -> "Weights":
        """Return Weights with this layout, built from `tensors`: arrays or torch tensors by name."""
        arrays = {}
        for name, current in self.items():
            if name not in tensors:
                raise CellfedError(f"the tensors lack the model's {name!r}")
            arrays[name] = to_numpy(tensors[name])
            if arrays[name].shape != current.shape:
                raise CellfedError(f"{name!r} has the shape {arrays[name].shape}, and the model's has {current.shape}")
        return Weights(self.layout, {part: self.layout[part].flatten_tensors(arrays) for part in self.vectors})

    def zeros(self) -> "Weights":
        """Return Weights with this layout and all values 0."""
        return Weights(self.layout, {part: np.zeros_like(vector) for part, vector in self.vectors.items()})

    def with_buffers(self, source: "Weights") -> "Weights":
        """Return these trainable tensors with the buffers of `source`, such as BatchNorm statistics."""
        vectors = dict(self.vectors)
        for part, vector in self.vectors.items():
            if (trainable_count := self.layout[part].trainable_size) < len(vector):
                vectors[part] = np.concatenate([vector[:trainable_count], source.vectors[part][trainable_count:]])
        return Weights(self.layout, vectors)

    @property
    def individualized_layers(self) -> "Weights":
        """The layers in `model.individualized_layers` or, without that setting, all federated layers."""
        personalized_vectors = {part: vector for part, vector in self.vectors.items() if part in PERSONALIZED_PARTS}
        return Weights(self.layout, personalized_vectors)

    @property
    def global_layers(self) -> "Weights":
        """All but the individualized layers."""
        global_vectors = {part: vector for part, vector in self.vectors.items() if part not in PERSONALIZED_PARTS}
        return Weights(self.layout, global_vectors)

    def flat(self) -> Vector:
        """Return the trainable tensors as one vector."""
        segments = [self.vectors[part][: self.layout[part].trainable_size] for part in sorted(self.vectors)]
        if len(segments) == 1:
            return _make_read_only_view(segments[0])
        return np.concatenate(segments or [np.empty(0, np.float32)])

    @cached_property
    def sketch(self) -> Vector:
        """A projection of `flat()` to at most 2,048 values that preserves cosines to about 0.02."""
        return compute_count_sketch(self.flat())

    def norm(self) -> float:
        """Return the Euclidean norm of the trainable tensors."""
        return math.hypot(
            *(compute_distance(vector[: self.layout[part].trainable_size]) for part, vector in self.vectors.items())
        )

    @staticmethod
    def sum(terms: Sequence["Weights"], factors: Sequence[float] | Vector) -> "Weights":
        """Return the sum of `terms` weighted by `factors`, without allocating a temporary per term."""
        vectors = {}
        for part in terms[0].vectors:
            if len(part_vectors := [term.vectors[part] for term in terms if part in term.vectors]) == len(terms):
                vectors[part] = compute_weighted_sum(part_vectors, np.asarray(factors))
        return Weights(terms[0].layout, vectors)

    @cached_property
    def _tensors(self) -> dict[str, Vector]:
        views = (
            self.layout[part].get_tensor_views(_make_read_only_view(vector)) for part, vector in self.vectors.items()
        )
        return {name: tensor for tensors in views for name, tensor in tensors.items()}

    def _apply_ufunc(self, function: np.ufunc, operands: Sequence[Any]) -> "Weights":
        if len(operands) == 2 and type(operands[0]) is Weights is type(operands[1]):
            left, right = operands[0].vectors, operands[1].vectors
            return Weights(
                self.layout,
                {
                    part: function(left[part], right[part]).astype(current.dtype, copy=False)
                    for part, current in self.vectors.items()
                    if part in left and part in right
                },
            )
        # A Python float preserves float32, whereas a NumPy float64 would double the size.
        converted = [self._convert_operand(operand) for operand in operands]
        vectors = {}
        for part, current in self.vectors.items():
            if all(part in operand.vectors for operand in converted if isinstance(operand, Weights)):
                arguments = (
                    operand.vectors[part] if isinstance(operand, Weights) else operand for operand in converted
                )
                vectors[part] = function(*arguments).astype(current.dtype, copy=False)
        return Weights(self.layout, vectors)

    def _convert_operand(self, value: Any) -> "Weights | float":
        if isinstance(value, Weights):
            return value
        return self.like(value) if isinstance(value, Mapping) else float(value)


def _make_read_only_view(vector: Vector) -> Vector:
    view = vector.view()
    view.flags.writeable = False
    return view
