"""Infers the subnode column, and a training/test split of the rows that does not leak."""

from collections.abc import Sequence

import numpy as np

from cellfed.scaffold import column_names
from cellfed.scaffold.column_names import get_id_subject, has_word, is_identifier
from cellfed.scaffold.column_profile import TableProfile
from cellfed.scaffold.targets import Objective
from cellfed_core.config.schema.data import Data
from cellfed_core.data.columns.coordinates import HEIGHT_WORDS, find_coordinate_pairs, is_secondary_position
from cellfed_core.data.partition import TEST, UNASSIGNED
from cellfed_core.data.readers.npz_table import to_text_array
from cellfed_core.data.readers.row_keys import build_part_mapping
from cellfed_core.data.readers.table import normalize_name
from cellfed_core.data.splitting.leaks import MIN_GROUPS, has_contiguous_runs, is_ordered_by_class
from cellfed_core.data.splitting.time_series import assign_parts_by_time

MAX_SPLIT_VALUES = 6
SPLIT_FLAG_NAMES = {"istest", "istrain", "istraining", "test", "train", "testset", "trainset"}


def infer_subnode_column(survey: TableProfile, candidates: Sequence[str]) -> str | None:
    """Return the column of `candidates` that identifies each row's subnode in `survey`, or None."""
    row_count = survey.training_rows
    is_single_series = survey.times is not None and len(np.unique(survey.times)) > 0.6 * row_count
    key_columns = [
        name
        for name in candidates
        if survey.is_discrete(name) and 1 < survey.count_distinct(name) <= max(2, row_count / 2)
    ]
    id_columns = [
        name
        for name in key_columns
        if get_id_subject(name) in column_names.SUBNODE_WORDS and survey.get_presence_mask(name).mean() > 0.9
    ]
    for name in sorted(id_columns, key=lambda name: column_names.SUBNODE_WORDS.index(get_id_subject(name))):
        change_count = np.count_nonzero(np.diff(survey.compute_group_codes([name])))
        is_serving = get_id_subject(name) == "cell" or (
            get_id_subject(name) in column_names.SERVING_CELL_WORDS and survey.count_distinct(name) <= change_count
        )
        if not (is_single_series and is_serving and change_count < row_count / 4):
            return name
    if survey.times is None or is_single_series:
        return None
    # Parallel time series: each timestamp has one row for each value of an id column.
    for name in (
        name for name in key_columns if survey.is_complete(name) and survey.count_distinct(name) <= row_count / 10
    ):
        is_id = (is_identifier(name) or name in survey.texts) and get_id_subject(name) not in column_names.COUNTER_WORDS
        if is_id and len(np.unique(np.c_[survey.times, survey.compute_group_codes([name])], axis=0)) > 0.99 * row_count:
            return name
    return None


def infer_split_column(survey: TableProfile) -> str | None:
    """Return the column of `survey` that assigns each row to the training, validation or test set, or None."""
    for name in filter(survey.is_discrete, survey.names):
        if survey.count_distinct(name) <= MAX_SPLIT_VALUES and (
            name in survey.texts or get_id_subject(name) in SPLIT_FLAG_NAMES
        ):
            values = to_text_array(np.unique(survey.get_column(name)), name).tolist()
            split_names = {build_part_mapping(name).get(normalize_name(value)) for value in values}
            if None not in split_names and {UNASSIGNED, TEST} <= split_names:
                return name
    return None


def infer_group_columns(
    survey: TableProfile, objective: Objective, unassigned_columns: Sequence[str], subnode_column: str | None
) -> list[str]:
    """Return the columns for `keep_together`: a position, a distance, or the id of a repeatedly measured object.

    `unassigned_columns` have no other role, and `subnode_column` identifies each row's subnode.
    """
    complete_columns = list(filter(survey.is_complete, survey.names))
    scalar_targets = all(name in complete_columns and name in survey.numbers for name in objective.targets)
    height_columns = [
        name
        for name in unassigned_columns
        if name in complete_columns and get_id_subject(name) in HEIGHT_WORDS and survey.count_distinct(name) > 1
    ]
    if objective.task == "position":
        group_columns = [*objective.targets, *filter(survey.is_discrete, height_columns)]
        if not scalar_targets or survey.compute_group_codes(group_columns).max() >= 0.8 * survey.training_rows:
            return []
        if survey.times is None or _has_repeated_groups(survey, group_columns, objective, subnode_column):
            return group_columns
        return []
    if objective.task == "regression":
        if (
            scalar_targets
            and has_contiguous_runs([survey.compute_group_codes(objective.targets)])
            and _has_repeated_groups(survey, objective.targets, objective, subnode_column)
        ):
            return objective.targets
        if survey.times is not None:
            return []
    key_columns = [name for name in unassigned_columns if name in complete_columns]
    id_columns = [
        [name] for name in key_columns if get_id_subject(name) in column_names.GROUP_WORDS and survey.is_discrete(name)
    ]
    pairs = [pair for pair in find_coordinate_pairs(complete_columns) if not is_secondary_position(pair[0])]
    position_columns = [list(pair) for pair in pairs if set(pair).isdisjoint(objective.targets)]
    repeated_columns = [name for name in key_columns if survey.count_distinct(name) <= survey.training_rows / 2]
    distance_columns = [[name] for name in repeated_columns if has_word(name, column_names.DISTANCE_WORDS)]
    for group_columns in (*id_columns, *position_columns[:1], *distance_columns[:1]):
        # In a time series, a position or distance forms a group only if it determines the label.
        labelled_group_count = survey.count_groups([*group_columns, *objective.targets])
        determines_label = labelled_group_count == survey.count_groups(group_columns)
        if _has_repeated_groups(survey, group_columns, objective, subnode_column) and (
            survey.times is None or determines_label or group_columns in id_columns
        ):
            return group_columns
    return []


def should_split_by_time(survey: TableProfile, objective: Objective, settings: Data) -> bool:
    """Return whether `survey` should be split chronologically, with the split fractions in `settings`.

    Return False if the classes were recorded consecutively, since the last rows would then contain an unseen class.
    """
    if survey.times is None:
        return False
    if objective.task == "regression" or len(objective.targets) != 1 or survey.is_array(objective.targets[0]):
        return True
    order = np.argsort(survey.times, kind="stable")
    labels = survey.get_column(objective.targets[0])[order].astype(str)
    return not is_ordered_by_class(labels, assign_parts_by_time(survey.times[order], settings))


def _has_repeated_groups(
    survey: TableProfile, names: Sequence[str], objective: Objective, subnode_column: str | None
) -> bool:
    group_count, subnode_indices = survey.count_groups(names), survey.get_subnode_indices(subnode_column)
    group_keys = survey.compute_group_codes(names) * survey.training_rows + subnode_indices
    groups_per_subnode = len(np.unique(group_keys)) / (subnode_indices.max() + 1)
    labels = objective.targets if objective.task in ("classification", "beam") else []
    class_count = sum(survey.count_distinct(name) for name in labels if not has_word(name, {"beam"}))
    return groups_per_subnode >= 3 and max(MIN_GROUPS, 3 * class_count) <= group_count <= 0.8 * survey.training_rows
