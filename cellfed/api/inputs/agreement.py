"""Under `privacy.epsilon`, a property inferred from arrays is used only if every subnode's rows give the same value.

One subnode can then cause an error before training, but cannot change what other subnodes are sent.
"""

import math
from collections.abc import Mapping

from cellfed_core.errors import CellfedError
from cellfed_core.protocol import pb

# Placeholder for a padded length in a ragged form. It must not be 1, which denotes a channel axis.
PLACEHOLDER_LENGTH = 2


def require_agreement(values: Mapping[str, object], expected: object, subject: str, remedy: str) -> None:
    """Raise an error that names `subject` and `remedy` unless every subnode's entry in `values` equals `expected`."""
    for subnode_id, value in values.items():
        if value != expected:
            raise CellfedError(
                f"under privacy.epsilon the rows cannot determine {subject}, "
                f"and those of subnode {subnode_id!r} give {value} instead of {expected}; {remedy}"
            )


def require_common_form(forms: Mapping[str, pb.RowForm]) -> None:
    """Remove the data-dependent padded lengths from `forms` in place, and raise on any other mismatch."""
    for form in forms.values():
        if form.ragged:
            _remove_padded_lengths(form)
    descriptions = {subnode_id: _describe_form(form) for subnode_id, form in forms.items()}
    remedy = "give every subnode the same dtypes and row shapes"
    require_agreement(descriptions, next(iter(descriptions.values())), "the form of a row", remedy)


def _remove_padded_lengths(form: pb.RowForm) -> None:
    """Replace padded lengths, except for one-hot, multi-head and scalar targets, whose shape prediction needs."""
    arrays, target = [form.features] if form.HasField("features") else [], form.targets[0]
    if not form.one_hot and not target.name and math.prod(target.shape) > 1:
        arrays.append(target)
    for array in arrays:
        array.shape[:] = [PLACEHOLDER_LENGTH] * len(array.shape)


def _describe_form(form: pb.RowForm) -> str:
    features, *targets = (
        f"{array.name} {array.dtype}{list(array.shape)}".strip() for array in (form.features, *form.targets)
    )
    return f"{features} -> {', '.join(targets)}"
