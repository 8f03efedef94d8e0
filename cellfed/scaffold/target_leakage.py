"""Finds columns that determine a target, and classifies each as target leakage or as the only informative feature."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.stats import kruskal, rankdata

from cellfed.scaffold.column_profile import TableProfile
from cellfed.scaffold.targets import Objective, are_equivalent_labels
from cellfed_core.data.validation.target_leakage import is_affine_in_target

BIN_COUNT = 8
SIGNIFICANCE_LEVEL = 0.001
MIN_ROWS_PER_VALUE = 5


def find_leaks(
    survey: TableProfile, objective: Objective, features: Sequence[str], subnode_column: str | None
) -> tuple[dict[str, str], list[str]]:
    """Return the target that each leaking column of `features` determines, and a note on each one that is retained."""
    subnode_indices, leaks, notes = survey.get_subnode_indices(subnode_column), {}, []
    # In fingerprinting, a transmitter that is received in only one room is a valid feature.
    transmitters = set(filter(survey.is_transmitter, features if objective.task == "classification" else ()))
    candidates = [name for name in features if name not in transmitters or len(transmitters) == 1]
    determined_targets = {
        name: target
        for target in objective.targets
        for name in candidates
        if _determines_target(survey, objective, name, target, subnode_indices)
    }
    remaining_features = [name for name in features if name not in determined_targets]
    for name, target in determined_targets.items():
        is_renamed_label = objective.task != "regression" and are_equivalent_labels(survey, name, target)
        if is_renamed_label or any(_is_informative(survey, feature, target) for feature in remaining_features):
            leaks[name] = target
        else:
            notes.append(f"{name} gives {target} exactly. It stays a feature, as no other column predicts {target}.")
    return leaks, notes


def _determines_target(
    survey: TableProfile, objective: Objective, name: str, target: str, subnode_indices: NDArray[np.intp]
) -> bool:
    if objective.task in ("classification", "beam"):
        return are_equivalent_labels(survey, name, target) or (
            objective.task != "beam" and _determines_label(survey, name, target)
        )
    return (
        survey.is_scalar(name)
        and survey.is_scalar(target)
        and is_affine_in_target(survey.get_column(name), survey.get_column(target), subnode_indices)
    )


def _determines_label(survey: TableProfile, name: str, label: str) -> bool:
    """Return whether a few thresholds on column `name`, or a lookup of its repeated values, give every label."""
    if (
        survey.is_array(name)
        or survey.is_array(label)
        or not (rows := survey.get_presence_mask(name) & survey.get_presence_mask(label)).any()
    ):
        return False
    values, labels = survey.compute_group_codes([name])[rows], survey.compute_group_codes([label])[rows]
    sorted_labels = np.unique(np.c_[values, labels], axis=0)[:, 1]
    if len(sorted_labels) > len(np.unique(values)):  # an entry of `values` maps to several `labels`
        return False
    change_count = np.count_nonzero(np.diff(sorted_labels))
    chance_count = len(labels) - (np.bincount(labels) ** 2).sum() / len(labels)
    is_simple_rule = change_count < 2 * survey.count_distinct(label) or MIN_ROWS_PER_VALUE * len(sorted_labels) <= len(
        labels
    )
    return bool(is_simple_rule and change_count < chance_count / MIN_ROWS_PER_VALUE)


def _is_informative(survey: TableProfile, name: str, target: str) -> bool:
    """Return whether `target` varies over the quantiles of column `name`, by the Kruskal-Wallis test."""
    if survey.is_array(name):
        return True
    rows = survey.get_presence_mask(target)
    levels, targets = survey.compute_group_codes([name])[rows], survey.compute_group_codes([target])[rows]
    bins = levels if levels.max() < BIN_COUNT else (rankdata(levels, "min") - 1) * BIN_COUNT // len(levels)
    groups = [targets[bins == index] for index in np.unique(bins)]
    return len(groups) > 1 and bool(kruskal(*groups).pvalue < SIGNIFICANCE_LEVEL)
