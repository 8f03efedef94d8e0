"""The allow-list of operations that compute each row of their result from the same row of their operands.

A tensor's row axis is the one whose size is proportional to the row count. A tensor without one is a constant: no
allowed operation computes it from a tensor that has one. An operation that is not listed is rejected.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn

from subnode.execution.stacking.trace import Call, NotStackableError, Operand, Shape


class TensorType(NamedTuple):
    """The shape of a traced tensor and the axis, if any, that scales with the row count."""

    shape: Shape
    """The shape for a batch of one row."""
    row_axis: int | None

    def get_shape(self, row_count: int) -> Shape:
        """Return the shape for a batch of `row_count` rows."""
        return tuple(size * row_count if axis == self.row_axis else size for axis, size in enumerate(self.shape))


@dataclass
class TypedCall:
    """A traced call with the tensor types of its operands and results."""

    call: Call
    types: Sequence[TensorType]

    def __post_init__(self) -> None:
        self.operands = self.get_types([self.call.args, list(self.call.kwargs.values())])
        self.row_operands = [operand for operand in self.operands if operand.row_axis is not None]
        self.results = [self.types[index] for index in self.call.results]

    def get_types(self, argument: Any) -> list[TensorType]:
        """Return the types of all tensor operands nested in `argument`."""
        return [self.types[operand.tensor_index] for operand in _find_operands(argument)]

    def get_argument(self, index: int, name: str = "", default: Any = None) -> Any:
        """Return the positional argument at `index`, or else the keyword argument `name`, or else `default`."""
        return self.call.args[index] if index < len(self.call.args) else self.call.kwargs.get(name, default)

    def get_input(self) -> tuple[int, int]:
        """Return the rank and the row axis of the first operand, which must be the only one with rows."""
        first = self.operands[0]
        if first.row_axis is None or len(self.row_operands) > 1:
            raise NotStackableError(f"{self.call.name} has rows in an operand other than its first")
        return len(first.shape), first.row_axis


Rule = Callable[[TypedCall], bool]


def _find_operands(argument: Any) -> Iterator[Operand]:
    if isinstance(argument, Operand):
        yield argument
    elif isinstance(argument, slice):
        yield from _find_operands([argument.start, argument.stop, argument.step])
    elif isinstance(argument, tuple | list):
        for item in argument:
            yield from _find_operands(item)


def _get_row_extent(tensor: TensorType) -> tuple[int, int] | None:
    """Return the row axis counted from the end, as broadcasting aligns it, and its size for one row."""
    return None if tensor.row_axis is None else (tensor.row_axis - len(tensor.shape), tensor.shape[tensor.row_axis])


def _check_elementwise(call: TypedCall) -> bool:
    return len({_get_row_extent(tensor) for tensor in call.row_operands + call.results}) == 1


def _check_reshape(call: TypedCall) -> bool:
    """In row-major order, an element stays in its row if the sizes before the row axis have the same product."""
    source, result = call.operands[0], call.results[0]
    prefixes = {math.prod(tensor.shape[: tensor.row_axis]) for tensor in (source, result)}
    return source.row_axis is not None and len(prefixes) == 1


def _allow_call(call: TypedCall) -> bool:
    """Accept any `call`: for factories of uniform values, and operations that only permute axes or copy an operand."""
    return True


def _check_leading_rows(call: TypedCall) -> bool:
    return all(tensor.row_axis == 0 for tensor in call.row_operands + call.results)


def _make_batched_rule(min_rank: int) -> Rule:
    """Return a rule for functions with a leading batch axis from rank `min_rank`, whose other operands are weights."""

    def check_call(call: TypedCall) -> bool:
        rank, _ = call.get_input()
        return rank >= min_rank and _check_leading_rows(call)

    return check_call


def _make_dim_rule(index: int, default: int | None = None, name: str = "dim") -> Rule:
    """Return a rule for functions that act along the axes in argument `index`, which must exclude every row axis."""

    def check_call(call: TypedCall) -> bool:
        dims = call.get_argument(index, name, call.call.kwargs.get("axis", default))
        dims = dims if type(dims) in (tuple, list) else [dims]
        return (
            bool(dims)
            and all(type(dim) is int for dim in dims)
            and len({(len(operand.shape), operand.row_axis) for operand in call.row_operands}) == 1
            and all(dim % len(operand.shape) != operand.row_axis for dim in dims for operand in call.row_operands)
        )

    return check_call


def _check_indexed(call: TypedCall) -> bool:
    """`gather` and `scatter` accept operands that are longer than the index, so the row sizes must agree too."""
    return _make_dim_rule(1)(call) and _check_elementwise(call) and call.operands == call.row_operands


def _check_stack(call: TypedCall) -> bool:
    return call.operands == call.row_operands and len(set(call.operands)) == 1


def _check_extremum(call: TypedCall) -> bool:
    return _check_elementwise(call) if len(call.operands) == 2 else _make_dim_rule(1)(call)


def _check_subscript(call: TypedCall) -> bool:
    """The subscript of the row axis must be `:`. One other axis may have a constant list or tensor of indices."""
    source, subscript = call.operands[0], call.call.args[1]
    items = list(subscript) if type(subscript) is tuple else [subscript]
    index_types = call.get_types(items)
    if source.row_axis is None or any(index.row_axis is not None or len(index.shape) != 1 for index in index_types):
        return False
    items = [item for item in items if item is not None]
    if any(isinstance(item, bool) or (isinstance(item, list) and set(map(type, item)) != {int}) for item in items):
        return False
    start = items.index(...) if ... in items else len(items)
    explicit = [item for item in items if item is not ...]
    explicit[start:start] = [slice(None)] * (len(source.shape) - len(explicit))
    return bool(explicit[source.row_axis] == slice(None))


def _check_assignment(call: TypedCall) -> bool:
    """Only slices may be assigned, and integers after a leading row axis, so that the value's axes are known."""
    target, subscript, values = call.operands[0], call.call.args[1], call.get_types(call.call.args[2])
    items = list(subscript) if type(subscript) is tuple else [subscript]
    if target.row_axis != 0 or not all(item is ... or type(item) in (int, slice) for item in items):
        return False
    extent = (sum(type(item) is int for item in items) - len(target.shape), target.shape[0])
    return _check_subscript(call) and all(_get_row_extent(value) in (None, extent) for value in values)


def _check_matmul(call: TypedCall) -> bool:
    """The rows are a batch axis of the product, or the first matrix's rows with a constant second operand."""
    left, right = call.operands
    if right.row_axis is None:
        return left.row_axis is not None and left.row_axis < len(left.shape) - 1
    return _check_elementwise(call) and right.row_axis < len(right.shape) - 2 and len(left.shape) > 1


def _check_einsum(call: TypedCall) -> bool:
    """One letter names every row axis, once in each operand that has rows and in the output."""
    equation = call.call.args[0].replace(" ", "")
    if "." in equation or "->" not in equation:
        return False
    terms = zip(equation.replace("->", ",").split(","), call.operands + call.results, strict=True)
    letters = [(term, None if tensor.row_axis is None else term[tensor.row_axis]) for term, tensor in terms]
    row_letter = letters[-1][1] or ""
    return all(letter in (None, row_letter) and term.count(row_letter) == bool(letter) for term, letter in letters)


def _check_padding(call: TypedCall) -> bool:
    rank, row_axis = call.get_input()
    return row_axis < rank - len(call.get_argument(1, "pad")) // 2


def _check_attention(call: TypedCall) -> bool:
    is_batched = all(operand.row_axis == 0 and len(operand.shape) > 2 for operand in call.row_operands)
    return is_batched and _check_elementwise(call) and not call.get_argument(4, "dropout_p")


def _check_value_loss(call: TypedCall) -> bool:
    return call.call.kwargs.get("reduction") == "none" and _check_elementwise(call)


def _check_class_loss(call: TypedCall) -> bool:
    is_batched = len(call.operands[0].shape) > 1 and call.operands[:2] == call.row_operands
    return call.call.kwargs.get("reduction") == "none" and is_batched and _check_leading_rows(call)


def _check_dropout(call: TypedCall) -> bool:
    return not (call.call.kwargs.get("training", True) and call.get_argument(1, "p")) or _check_leading_rows(call)


def _check_stacked_layer(call: TypedCall) -> bool:
    """Require the rows on the layer's batch axis, along which a stacked layer assigns the subnodes' weights."""
    layer_type, is_batch_first, _ = call.call.function
    batch_axis = 0 if is_batch_first else 1
    layouts = [(len(operand.shape), operand.row_axis) for operand in call.operands]
    if layer_type in (nn.GRU, nn.LSTM):
        return layouts[0] == (3, batch_axis) and set(layouts[1:]) <= {(3, 1)}
    if layer_type is nn.MultiheadAttention:
        return set(layouts) == {(3, batch_axis)}
    return len(layouts) == 1 and call.operands == call.row_operands and _check_leading_rows(call)


_ELEMENTWISE = """
    add sub rsub subtract mul multiply div divide truediv true_divide floordiv floor_divide mod remainder fmod pow neg
    negative pos abs absolute sign sgn square sqrt rsqrt reciprocal exp exp2 expm1 log log2 log10 log1p logaddexp sin
    cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh sinc erf erfc lgamma hypot floor ceil round trunc frac
    clamp clamp_min clamp_max clip maximum minimum lerp addcmul addcdiv masked_fill fill zero copy nan_to_num xlogy
    eq ne lt le gt ge and or xor invert lshift rshift logical_and logical_or logical_xor logical_not bitwise_and
    bitwise_or bitwise_xor bitwise_not isnan isinf isfinite real imag conj angle complex polar deg2rad rad2deg
    sigmoid logit relu relu6 leaky_relu elu selu celu gelu silu mish softplus softsign log_sigmoid hardtanh hardsigmoid
    hardswish hardshrink softshrink tanhshrink threshold _threshold expand expand_as broadcast_to repeat
    clone contiguous detach data float double half bfloat16 long int short byte bool cfloat cpu
"""
_RULES: dict[str, Rule] = {
    name: rule
    for names, rule in [
        (_ELEMENTWISE, _check_elementwise),
        ("view view_as reshape reshape_as flatten unflatten squeeze unsqueeze", _check_reshape),
        ("transpose swapaxes swapdims permute movedim moveaxis t T mT mH view_as_real view_as_complex", _allow_call),
        ("zeros ones full zeros_like ones_like full_like new_zeros new_ones new_full to type_as", _allow_call),
        ("rand randn rand_like randn_like", _check_leading_rows),
        ("dropout dropout1d dropout2d dropout3d", _check_dropout),
        ("sum mean prod amax amin argmax argmin std var logsumexp all any cumsum cumprod median", _make_dim_rule(1)),
        ("softmax log_softmax softmin narrow select index_select unfold", _make_dim_rule(1)),
        ("cat concat concatenate unbind", _make_dim_rule(1, 0)),
        ("sort argsort glu", _make_dim_rule(1, -1)),
        ("split chunk tensor_split", _make_dim_rule(2, 0)),
        ("norm linalg_norm linalg_vector_norm", _make_dim_rule(2)),
        ("topk fft_fft fft_ifft fft_rfft fft_irfft", _make_dim_rule(2, -1)),
        ("normalize", _make_dim_rule(2, 1)),
        ("roll", _make_dim_rule(2, name="dims")),
        ("gather scatter", _check_indexed),
        ("stack", _check_stack),
        ("where", lambda call: len(call.call.args) + len(call.call.kwargs) == 3 and _check_elementwise(call)),
        ("max min", _check_extremum),
        ("getitem", _check_subscript),
        ("setitem", _check_assignment),
        ("matmul mm bmm", _check_matmul),
        ("einsum", _check_einsum),
        ("pad", _check_padding),
        ("scaled_dot_product_attention", _check_attention),
        ("embedding", _make_batched_rule(1)),
        ("linear layer_norm rms_norm group_norm prelu embedding_bag", _make_batched_rule(2)),
        ("max_pool1d avg_pool1d adaptive_avg_pool1d adaptive_max_pool1d", _make_batched_rule(2)),
        ("max_pool2d avg_pool2d adaptive_avg_pool2d adaptive_max_pool2d", _make_batched_rule(3)),
        ("conv1d conv_transpose1d interpolate", _make_batched_rule(3)),
        ("conv2d conv_transpose2d pixel_shuffle max_pool3d avg_pool3d adaptive_avg_pool3d", _make_batched_rule(4)),
        ("batch_norm", lambda call: call.call.kwargs.get("training") is False and _make_batched_rule(2)(call)),
        ("mse_loss l1_loss smooth_l1_loss huber_loss", _check_value_loss),
        ("binary_cross_entropy binary_cross_entropy_with_logits", _check_value_loss),
        ("cross_entropy nll_loss", _check_class_loss),
        ("layer", _check_stacked_layer),
        ("output", lambda call: call.results == [TensorType((1,), 0)]),
    ]
    for name in names.split()
}


def _get_base_name(name: str) -> str:
    """Map `add_`, `__add__`, `__radd__` and `__iadd__` to `add`."""
    if not name.startswith("__"):
        return name.removesuffix("_")
    name = name.strip("_")
    is_variant = name not in _RULES and name.startswith(("r", "i")) and name != "rmatmul"
    return name[1:] if is_variant else name


def check_call(call: Call, types: Sequence[TensorType]) -> None:
    """Raise NotStackableError unless each row of the results depends only on that row of the operands."""
    typed, name = TypedCall(call, types), _get_base_name(call.name)
    if name in ("to", "type_as") or name.startswith("new_"):  # One operand supplies only the dtype and the device.
        del typed.operands[0 if name.startswith("new_") else 1 :]
        typed.row_operands = [operand for operand in typed.operands if operand.row_axis is not None]
    if not typed.row_operands and all(result.row_axis is None for result in typed.results):
        is_allowed = name not in ("layer", "output", "") and not name.startswith(("rand", "dropout"))
    else:
        keeps_rows = bool(typed.results) and all(result.row_axis is not None for result in typed.results)
        has_side_effects = call.kwargs.get("out") is not None or call.kwargs.get("max_norm") is not None
        is_allowed = keeps_rows and not has_side_effects and name in _RULES and _RULES[name](typed)
    if not is_allowed:
        raise NotStackableError(f"{call.name or call.function} is not proven to act row by row")
