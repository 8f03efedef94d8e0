"""Infers the target columns and the task of a table, or raises an error if they are ambiguous."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from cellfed.scaffold import column_names
from cellfed.scaffold.column_names import get_id_subject, has_word, is_identifier, tokenize_name
from cellfed.scaffold.column_profile import TableProfile
from cellfed_core.data.columns.coordinates import find_coordinate_pairs, is_secondary_position
from cellfed_core.data.validation.overview import format_column_names
from cellfed_core.errors import CellfedError

ColumnFamilies = Mapping[str, Sequence[str]]
MAX_INFERRED_CLASSES = 20
MIN_BEAMS = 4
POSITION_WORDS = {"pos", "position", "positions", "loc", "location", "locations", "xy", "xyz", "coords", "coordinates"}


@dataclass(frozen=True)
class Objective:
    """The prediction task and its target columns."""

    task: str
    targets: list[str]
    beam_powers: str | None = None
    """The column pattern or array name of the beam powers."""


def infer_targets(
    survey: TableProfile,
    unassigned_columns: Sequence[str],
    measurement_columns: Sequence[str],
    families: ColumnFamilies,
) -> list[str]:
    """Return the target columns of `survey`, or raise CellfedError if they are ambiguous.

    `unassigned_columns` have no other role. `measurement_columns` are those that also vary and are not ids or counters.
    `families` maps each column pattern to its columns.
    """
    if any(re.fullmatch(r"[-+]?[0-9]+[.,][0-9]+([eE][-+]?[0-9]+)?|-[0-9]+", name) for name in survey.names):
        numeric_header = next(name for name in reversed(survey.names) if re.match(r"[-+]?[0-9]", name))
        raise CellfedError(
            f"{survey.path} seems to have no header, as {numeric_header!r} is a number; add one, or use --target"
        )
    family_columns = {name for members in families.values() if len(members) > 1 for name in members}
    standalone_columns = [
        name for name in unassigned_columns if name not in family_columns and len(survey.get_present_values(name))
    ]
    scalars = [name for name in standalone_columns if survey.is_scalar(name) or name in survey.parse_errors]
    primary_pairs = (list(pair) for pair in find_coordinate_pairs(scalars) if not is_secondary_position(pair[0]))
    position_columns = next(primary_pairs, [])
    arrays = list(filter(survey.is_array, standalone_columns))
    position_columns = position_columns or [name for name in arrays if _is_position_array(survey, name)][:1]
    signal_columns = [name for name in measurement_columns if name not in position_columns]
    is_fingerprint = bool(position_columns) and _has_positioning_features(survey, signal_columns, family_columns)
    discrete = [name for name in standalone_columns if survey.is_discrete(name) and survey.count_distinct(name) > 1]
    named_targets = [
        name for name in standalone_columns if has_word(name, {"target", "targets"}) and not is_secondary_position(name)
    ]
    # The first non-empty tier takes precedence.
    beam_columns = [name for name in discrete if has_word(name, {"beam"})]
    tiers = [[] if position_columns and position_columns[0] in named_targets else named_targets[:9], beam_columns]
    if not is_fingerprint:
        tiers += [
            [name for name in discrete if has_word(name, column_names.LABEL_WORDS)],
            [
                name
                for name in standalone_columns
                if tokenize_name(name) == ["y"] and (name not in position_columns or not signal_columns)
            ],
            [name for name in discrete if get_id_subject(name).removeprefix("is") in column_names.LIKELY_LABEL_WORDS],
            [name for name in scalars if column_names.is_rate(name) and not has_word(name, column_names.UPLINK_WORDS)],
            [name for name in scalars if re.search(r"pathloss|^pl(db)?$|^lossdb$", "".join(tokenize_name(name)))],
        ]
    if tier := next(filter(None, tiers), None):
        tier = [
            name
            for index, name in enumerate(tier)
            if not any(are_equivalent_labels(survey, name, previous_name) for previous_name in tier[:index])
        ]
        if len(tier := [name for name in tier if has_word(name, {"best", "optimal"})] or tier) == 1:
            return tier
    elif is_fingerprint:
        return [] if _find_beam_power_pattern(survey, families, None) else position_columns
    else:
        tier = [name for name in measurement_columns if name not in family_columns and name not in arrays]
        labels = [name for name in tier if survey.is_discrete(name) and infer_task(survey, [name]) == "classification"]
        is_last_column_eligible = len(measurement_columns) <= 2 or (
            labels == tier[-1:] and not position_columns and survey.times is None
        )
        if (len(tier) == 1 and (family_columns or arrays)) or (
            is_last_column_eligible and tier[-1:] == survey.names[-1:]
        ):
            return tier[-1:]
    raise CellfedError(
        f"cannot infer which column of {survey.path} is to be predicted; "
        "name it with --target (twice for a position), "
        f"from {format_column_names(tier or unassigned_columns or survey.names, max_listed=16)}"
    )


def infer_objective(survey: TableProfile, targets: list[str], families: ColumnFamilies, task: str | None) -> Objective:
    """Return the objective for `targets`. The task is inferred from `survey` and `families` if `task` is None."""
    is_beam = task == "beam" or (task is None and (not targets or has_word(targets[0], {"beam"})))
    if (
        is_beam
        and len(targets) < 2
        and (powers := _find_beam_power_pattern(survey, families, targets[0] if targets else None))
    ):
        return Objective("beam", targets, powers)
    if not targets:
        raise CellfedError(f"cannot infer the target of {survey.path}; name it with --target")
    return Objective(task or infer_task(survey, targets), targets)


def infer_task(survey: TableProfile, targets: Sequence[str]) -> str:
    """Return the task name that matches the `targets` columns of `survey`."""
    if len(targets) > 1:
        return "position" if find_coordinate_pairs(targets) and len(targets) <= 3 else "regression"
    (name,) = targets
    if name in survey.texts:
        return "classification"
    if not survey.is_scalar(name):
        return "position" if _is_position_array(survey, name) else "regression"
    has_few_values = survey.count_distinct(name) <= min(MAX_INFERRED_CLASSES, survey.training_rows / 2)
    # Radios report integer decibels, which may have few distinct values. Class indices are never below -1.
    quantity_words = column_names.DECIBEL_WORDS | column_names.RATE_WORDS
    is_quantity = survey.get_present_values(name).min(initial=0) < -1 or has_word(name, quantity_words)
    is_label = (
        has_word(name, column_names.LABEL_WORDS | {"beam"}) or get_id_subject(name) in column_names.LIKELY_LABEL_WORDS
    )
    is_label = (is_label or is_identifier(name)) and not has_word(name, column_names.DECIBEL_WORDS)
    if survey.is_discrete(name) and ((has_few_values and not is_quantity) or is_label):
        return "classification"
    return "regression"


def are_equivalent_labels(survey: TableProfile, first: str, second: str) -> bool:
    """Return whether columns `first` and `second` encode the same classes, such as by name and by index."""
    if not (survey.is_discrete(first) and survey.is_discrete(second)):
        return False
    return (
        survey.count_distinct(first)
        == survey.count_distinct(second)
        == survey.count_groups([first, second])
        <= survey.training_rows / 2
    )


def _is_position_array(survey: TableProfile, name: str) -> bool:
    is_primary_position = has_word(name, POSITION_WORDS) and not is_secondary_position(name)
    return is_primary_position and survey.numbers[name].shape[1:] in ((2,), (3,))


def _has_positioning_features(survey: TableProfile, signal_columns: Sequence[str], family_columns: set[str]) -> bool:
    """Return whether `signal_columns` cover several transmitters or an array such as an impulse response.

    Measurements of a single link do not qualify.
    """
    numeric = [name for name in signal_columns if name in survey.numbers]
    ranges = [name for name in numeric if has_word(name, column_names.DISTANCE_WORDS | {"rtt", "toa", "tdoa", "aoa"})]
    is_wide = bool(family_columns) or any(map(survey.is_array, numeric)) or sum(map(survey.is_transmitter, numeric)) > 1
    return (is_wide or len(ranges) > 2) and not any(map(column_names.is_rate, numeric))


def _find_beam_power_pattern(survey: TableProfile, families: ColumnFamilies, label: str | None) -> str | None:
    """Return the column pattern whose argmax equals column `label` or, if `label` is None, whose name denotes beams."""
    for pattern, members in families.items():
        columns = [
            survey.get_column(name).reshape(survey.training_rows, -1) for name in members if name in survey.numbers
        ]
        if len(columns) < len(members) or (powers := np.hstack(columns)).shape[1] < MIN_BEAMS:
            continue
        if label is None and has_word(members[0], {"beam", "beams"}):
            return pattern
        if label and survey.is_scalar(label):
            offsets = survey.get_column(label) - np.nan_to_num(powers, nan=-np.inf).argmax(axis=1)
            if max(np.mean(offsets == 0), np.mean(offsets == 1)) > 0.9:
                return pattern
    return None
