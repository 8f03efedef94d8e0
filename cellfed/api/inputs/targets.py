"""Infers the task and the row form from the targets."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import nn

from cellfed.inference.arrays import to_numpy_array
from cellfed_core.errors import CellfedError
from cellfed_core.models import NO_LABEL
from cellfed_core.models.readout import BINARY_LOSSES, VALUE_LOSSES
from cellfed_core.models.tasks import tasks
from cellfed_core.models.tensors import Nested
from cellfed_core.protocol import pb


class InferredTask(NamedTuple):
    """A task name, and whether its labels are one-hot encoded."""

    task: str
    one_hot: bool = False


def is_array(value: Nested) -> bool:
    """Return whether `value` is a single array or tensor rather than a container."""
    return hasattr(value, "shape")


def infer_task(
    samples: Sequence[Nested],
    configured_task: str | None,
    loss: Any,
    count_outputs_per_target: Callable[[], float | None],
) -> InferredTask:
    """Infer the task from the subnodes' target `samples`, the `configured_task` and the custom `loss`, if any.

    `count_outputs_per_target` returns the module's output count per target value, or None if that is unknown.
    """
    if not all(map(is_array, samples)):
        return InferredTask(configured_task or "multitask")
    arrays = [to_numpy_array(sample, "the targets") for sample in samples]
    if configured_task is None and isinstance(loss, VALUE_LOSSES):
        return InferredTask("regression")
    known_labels = [array[array != NO_LABEL] if array.size == len(array) else array for array in arrays]
    is_binary = isinstance(loss, BINARY_LOSSES) and _are_binary(known_labels)
    if is_binary or isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss):
        configured_task = configured_task or "classification"
    if configured_task and not tasks[configured_task].labels:
        return InferredTask(configured_task)
    inferred = _infer_from_targets(arrays, configured_task, count_outputs_per_target)
    are_labels = isinstance(loss, BINARY_LOSSES) or all(array.dtype.kind in "biu" for array in arrays)
    if inferred.task == "regression" and are_labels and _is_incomplete_multilabel(arrays):
        return InferredTask("multilabel")  # this task rejects NO_LABEL, whereas regression would fit it as a value
    # A custom loss may use extra outputs in addition to the estimate, such as its variance.
    is_estimate = (
        inferred.task != "regression"
        or loss is None
        or arrays[0].dtype.kind == "c"
        or count_outputs_per_target() in (None, 1)
    )
    return inferred if is_estimate else InferredTask("own_loss")


def _infer_from_targets(
    arrays: list[NDArray[Any]], configured_task: str | None, count_outputs_per_target: Callable[[], float | None]
) -> InferredTask:
    dtype_kinds = {array.dtype.kind for array in arrays}
    label_task = InferredTask(configured_task or "classification")
    regression_task = InferredTask("regression")
    are_integers = dtype_kinds <= set("biu")
    if dtype_kinds & set("USO"):
        return label_task
    if all(array.size == len(array) and array.ndim <= 2 for array in arrays):
        if configured_task or dtype_kinds == {"b"}:
            return label_task
        if are_integers and all(array.ndim == 1 for array in arrays):
            if len(np.setdiff1d(np.concatenate(arrays), NO_LABEL)) > 2 and count_outputs_per_target() == 1:
                return regression_task
            return label_task
        return label_task if are_integers and (count_outputs_per_target() or 1) > 1 else regression_task
    if (are_integers or configured_task) and (count_outputs_per_target() or 1) > 1:
        return label_task
    are_binary = _are_binary(arrays)
    if (are_binary or configured_task) and all(array.ndim == 2 and are_distributions(array) for array in arrays):
        return label_task._replace(one_hot=True)
    if are_binary and (configured_task == "classification" or (are_integers and not configured_task)):
        return InferredTask("multilabel")
    return label_task if configured_task else regression_task


def _are_binary(arrays: list[NDArray[Any]]) -> bool:
    return all(array.dtype.kind in "biuf" and ((array == 0) | (array == 1)).all() for array in arrays)


def _is_incomplete_multilabel(arrays: list[NDArray[Any]]) -> bool:
    """Return whether each row has several targets, all 0, 1 or NO_LABEL, and NO_LABEL occurs."""
    has_no_label = any(array.size > len(array) and (array == NO_LABEL).any() for array in arrays)
    return has_no_label and _are_binary([array[array != NO_LABEL] for array in arrays])


def are_distributions(rows: NDArray[Any]) -> bool:
    """Return whether each row of the 2-D array `rows` is non-negative and sums to 1."""
    return bool((rows >= 0).all() and np.allclose(rows.sum(axis=1), 1, atol=1e-2))


def build_row_form(features: Nested, targets: Nested, ragged: bool, one_hot: bool) -> pb.RowForm:
    """Return the dtypes and row shapes of a batch of `features` and `targets`, and the `ragged` and `one_hot` flags."""
    targets_by_name = (
        {"": targets} if is_array(targets) else targets if isinstance(targets, Mapping) else dict(enumerate(targets))
    )
    if not targets_by_name or not all(map(is_array, targets_by_name.values())):
        raise CellfedError("the targets must be an array, or a tuple or a dict of arrays")
    if not is_array(targets) and any(
        _build_array_form("", target).dtype == "str" for target in targets_by_name.values()
    ):
        raise CellfedError("among several targets, labels must be numbers, not strings")
    feature_form = _build_array_form("", features) if is_array(features) else None
    target_forms = [_build_array_form(str(name), values) for name, values in targets_by_name.items()]
    return pb.RowForm(features=feature_form, targets=target_forms, ragged=ragged, one_hot=one_hot)


def _build_array_form(name: str, values: Any) -> pb.ArrayForm:
    array = to_numpy_array(values, "a batch")
    dtype = np.asarray(array[:1].tolist()).dtype if array.dtype == object else array.dtype
    return pb.ArrayForm(name=name, dtype=dtype.name if dtype.kind in "biufc" else "str", shape=array.shape[1:])
