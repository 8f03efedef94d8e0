"""Validates subnodes' data profiles and compares their columns."""

import math
from typing import NamedTuple

import numpy as np

from cellfed_core.config import Scenario
from cellfed_core.config.schema.learning import Training
from cellfed_core.coordination.variants.scaling import get_feature_width
from cellfed_core.data.columns.features import is_category, is_optional_column
from cellfed_core.data.readers.table import normalize_name
from cellfed_core.errors import JoinRejectedError
from cellfed_core.protocol import pb
from cellfed_core.protocol.layout import MAX_DIMENSIONS

MAX_VALUES_PER_ROW = 1 << 24
MAX_OUTPUTS = 1 << 20
# A subnode draws the row indices of all of a round's batches at once, at 8 bytes each.
MAX_SAMPLES_PER_ROUND = 1 << 28


class ColumnSchema(NamedTuple):
    """Subnodes with equal schemas train the same variant. Order, letter case and extra whitespace are ignored."""

    input_shape: tuple[int, ...]
    outputs: int
    discrete_actions: bool
    features: frozenset[str]
    targets: frozenset[str]


def extract_column_schema(description: pb.DataProfile | pb.Blueprint, scenario: Scenario) -> ColumnSchema:
    """Return the schema of `description` without optional features. Under `model.alignment`, only categories are
    optional.
    """
    names, shape = description.features.names, tuple(description.input_shape)
    by_name = scenario.model.alignment == "none"
    required_names = [
        name for name in names if not (is_optional_column(name, scenario.data) if by_name else is_category(name))
    ]
    features, targets = (frozenset(map(normalize_name, side)) for side in (required_names, description.targets.names))
    shape = (*shape[:-1], len(required_names)) if names and shape else shape
    outputs = 0 if description.classes else description.outputs
    return ColumnSchema(shape, outputs, description.discrete_actions, features, targets)


def describe_column_mismatch(subnode_schema: ColumnSchema, federation_schema: ColumnSchema) -> str:
    """Return an error message that describes how `subnode_schema` differs from `federation_schema`."""
    for side in ("features", "targets"):
        subnode_names, federation_names = getattr(subnode_schema, side), getattr(federation_schema, side)
        if subnode_names != federation_names and (
            (subnode_names and federation_names) or 0 in (*subnode_schema.input_shape, *federation_schema.input_shape)
        ):
            mismatches = (
                ("lacks", federation_names - subnode_names),
                ("has the extra", subnode_names - federation_names),
            )
            parts = [f"it {verb} {side} {', '.join(sorted(names)[:5]):.200}" for verb, names in mismatches if names]
            return f"its columns differ from the federation's: {'; '.join(parts)}"
    return (
        f"it has inputs of shape {subnode_schema.input_shape} and {subnode_schema.outputs} outputs, and the federation "
        f"{federation_schema.input_shape} and {federation_schema.outputs}; "
        "model.alignment lets different sizes federate"
    )


def validate_samples_per_round(training: Training, row_count: int) -> None:
    """Raise if `training` on `row_count` rows exceeds MAX_SAMPLES_PER_ROUND."""
    key, count = ("epochs", training.epochs) if training.epochs else ("iterations", training.iterations)
    sample_count = count * (row_count if training.epochs else min(training.batch_size, row_count))
    if sample_count > MAX_SAMPLES_PER_ROUND:
        raise JoinRejectedError(
            f"training.{key} = {count:,} takes {sample_count:,} samples per round, "
            f"over the limit of {MAX_SAMPLES_PER_ROUND:,}"
        )


def validate_profile(profile: pb.DataProfile, max_rows: int, has_labels: bool, is_private: bool = False) -> None:
    """Raise if `profile` is malformed or exceeds `max_rows`. It lists classes if `has_labels` and not `is_private`."""
    if not 0 < profile.training_rows <= max_rows:
        raise JoinRejectedError(
            f"it has {profile.training_rows} training rows; a subnode needs 1 to {max_rows} (limits.rows)"
        )
    shape, outputs = profile.input_shape, len(profile.classes) or profile.outputs or (has_labels and is_private)
    for side, size, names, expected_space in (
        ("observation", len(shape), profile.features.names, "a Box with one axis"),
        ("action", outputs, profile.targets.names, "Discrete, or a Box of floats with finite bounds"),
    ):
        if names and not size:  # A reinforcement learning subnode reports an unsupported space by name, with size 0.
            raise JoinRejectedError(
                f"its {side} space is {' '.join(names[0][:200].split())}, but it must be {expected_space}"
            )
    if not (0 < len(shape) <= MAX_DIMENSIONS and 0 < math.prod(shape) <= MAX_VALUES_PER_ROW):
        raise JoinRejectedError(f"a row must hold 1 to {MAX_VALUES_PER_ROW} values")
    if not 0 < outputs <= MAX_OUTPUTS or bool(profile.classes) != (has_labels and not is_private):
        raise JoinRejectedError(f"it needs 1 to {MAX_OUTPUTS} {'classes' if has_labels else 'outputs'}")
    for summary, width in ((profile.features, get_feature_width(profile)), (profile.targets, profile.outputs)):
        lengths = {len(summary.names), len(summary.units), len(summary.mean) / 8, len(summary.variance) / 8}
        if not lengths <= {0, width} or len(summary.mean) != len(summary.variance):
            raise JoinRejectedError("its column statistics do not match its number of columns")
        if np.isinf(np.frombuffer(summary.mean + summary.variance)).any():  # NaN marks a column without values.
            raise JoinRejectedError("its column statistics are not finite")
        if len(summary.degrees) not in (0, 2) or max(summary.degrees, default=-1) >= width:
            raise JoinRejectedError("its latitude and longitude are not among its columns")
