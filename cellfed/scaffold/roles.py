"""Infers the task and each column's role from names and values."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cellfed.scaffold.column_names import is_identifier, is_sample_weight, tokenize_name
from cellfed.scaffold.column_profile import TableProfile, merge_profiles, profile_files
from cellfed.scaffold.features import find_location_leaks, get_exclusion_reason, infer_column_families, list_features
from cellfed.scaffold.long_format import reject_long_format
from cellfed.scaffold.missing_values import infer_missing_values
from cellfed.scaffold.sources import find_training_and_test_paths
from cellfed.scaffold.splitting import (
    infer_group_columns,
    infer_split_column,
    infer_subnode_column,
    should_split_by_time,
)
from cellfed.scaffold.target_leakage import find_leaks
from cellfed.scaffold.targets import Objective, infer_objective, infer_targets
from cellfed_core.config.schema.data import Data
from cellfed_core.data.readers.table import ColumnFinder
from cellfed_core.errors import CellfedError
from cellfed_core.models.tasks import tasks

DEFAULT_SUBNODE_COUNT = 8
# If family columns outnumber the other columns by this ratio, the other columns are treated as metadata.
FAMILY_DOMINANCE_RATIO = 10


@dataclass(frozen=True)
class InferredSettings:
    """The inferred `[data]` settings, with explanations for the user."""

    settings: dict[str, Any]
    """The [data] section."""
    unused: dict[str, list[str]]
    """The names of the unused columns, by reason."""
    missing_values_note: str
    remarks: list[str]


def infer_settings(path: Path, provided: Data) -> InferredSettings:
    """Infer the `[data]` settings for the file or directory `path`. Values set in `provided` take precedence."""
    _ = tasks[provided.task]
    test_path = Path(provided.test_path) if provided.test_path else None
    path, candidates = (path, [test_path]) if test_path else find_training_and_test_paths(path)
    training = profile_files(path, provided, test_path)
    inferred = _infer_roles(merge_profiles(training), path, None, provided)
    for candidate in candidates:
        tests = profile_files(candidate, provided.model_copy(update={"order_by": []}))
        test_data = merge_profiles(tests)
        columns = [ColumnFinder(test_data).find_matches(name) for name in inferred.settings["targets"]]
        if test_path or all(names and test_data.count_distinct(names[0]) for names in columns):
            return _infer_roles(merge_profiles(training, tests), path, candidate, provided)
        inferred.remarks.append(f"{candidate} has no values of the targets, so it is not used for testing.")
    return inferred


def _infer_roles(profile: TableProfile, path: Path, test_path: Path | None, provided: Data) -> InferredSettings:
    finder = ColumnFinder(profile)
    targets = [name for pattern in provided.targets for name in finder.require_matches(pattern)]
    split_by = finder.find_column(provided.split_by) if provided.split_by else infer_split_column(profile)
    weight_names = [name for name in profile.names if is_sample_weight(name) and name not in targets]
    valid_names = (name for name in weight_names if _has_valid_weights(profile, name))
    weight_column = finder.find_column(provided.weight_column) if provided.weight_column else next(valid_names, None)
    assigned_names = (*targets, split_by, *profile.time_names, *weight_names, weight_column)
    unassigned = [name for name in profile.names if name not in assigned_names]
    if provided.subnode_by:
        subnode_column: str | None = finder.find_column(provided.subnode_by)
    else:
        subnode_column = None if path.is_dir() else infer_subnode_column(profile, unassigned)
    unassigned = [name for name in unassigned if name != subnode_column]

    families = infer_column_families(profile, unassigned)
    family_members = {name for members in families.values() for name in members}
    reasons = {
        name: get_exclusion_reason(profile, name, subnode_column) for name in unassigned if name not in family_members
    }
    reasons |= {
        name: "sample weights that are invalid or not the first" for name in weight_names if name != weight_column
    }
    measurement_names = [name for name in unassigned if not reasons.get(name)]
    # A transmitter id column may have been selected as the subnode column.
    long_format_candidates = (
        [] if families else [*unassigned, *([subnode_column] if subnode_column and not provided.subnode_by else [])]
    )
    try:
        targets = targets or infer_targets(profile, unassigned, measurement_names, families)
    except CellfedError:
        reject_long_format(profile, [], long_format_candidates)
        raise
    reject_long_format(profile, targets, long_format_candidates)
    for name in filter(profile.parse_errors.__contains__, targets if provided.task != "classification" else ()):
        raise profile.parse_errors[name]
    provided_task = provided.task if "task" in provided.model_fields_set else None
    target_spec = infer_objective(profile, targets, families, provided_task)

    group_columns = [finder.find_column(name) for name in provided.keep_together]
    if not group_columns and not provided.is_ordered:
        non_target_names = [name for name in unassigned if name not in targets]
        group_columns = infer_group_columns(profile, target_spec, non_target_names, subnode_column)
    is_ordered = provided.is_ordered or (not group_columns and should_split_by_time(profile, target_spec, provided))
    reasons |= dict.fromkeys([] if is_ordered else profile.time_names, "time")
    candidates = [name for name in measurement_names if name not in targets]
    # A forecast's inputs are previous rows only, so the target in any unit is a valid feature.
    leaks, remarks = find_leaks(profile, target_spec, [] if provided.is_forecasting else candidates, subnode_column)
    reasons |= {name: f"{target} in another form" for name, target in leaks.items()}
    safe_candidates = [name for name in candidates if name not in leaks]
    selected_features = _choose_features(profile, target_spec, safe_candidates, families, reasons)
    if not selected_features and not provided.is_forecasting:
        subnode_role = f" and {subnode_column} for the subnode" if subnode_column else ""
        roles = f"{', '.join(targets) or 'nothing'} to predict{subnode_role}"
        forecast = ", and --window forecasts from its past" if profile.time_names else ""
        raise CellfedError(
            f"{profile.path} has no column of numbers left to be a feature, with {roles}; "
            f"--target and --subnode-by choose other columns{forecast}"
        )
    remarks += [
        f"{name} is a feature. If it holds sample weights, name it with --weight-column."
        for name in selected_features
        if not weight_column and {"weight", "weights", "wgt", "wt"}.intersection(tokenize_name(name))
    ]
    numeric = {pattern: members for pattern, members in selected_features.items() if members[0] in profile.numbers}
    missing, missing_values_note = infer_missing_values(profile, numeric, targets, is_ordered)
    features = [
        name
        for pattern, members in selected_features.items()
        for name in list_features(profile, pattern, members, missing)
    ]
    is_forecast = is_ordered and target_spec.task == "regression"
    logarithms = [f"log({name})" for name in targets if is_forecast and _has_heavy_tail(profile, name)]
    # Limit `subnodes` so that each has training rows, even if the split holds out half of the rows.
    partition = {"kind": "iid", "subnodes": max(1, min(DEFAULT_SUBNODE_COUNT, profile.training_rows // 2))}

    time_order = profile.time_names[0] if len(profile.time_names) == 1 else profile.time_names or None
    settings = {
        "path": path,
        "test_path": test_path,
        "task": target_spec.task,
        "targets": targets,
        "beam_powers": [target_spec.beam_powers] if target_spec.beam_powers else None,
        "features": [*(features or targets), *logarithms],
        "categories": [name for name in selected_features if name in profile.texts] or None,
        "weight_column": weight_column,
        "subnode_by": subnode_column,
        "partition": None if subnode_column or path.is_dir() else partition,
        "split_by": split_by,
        "order_by": time_order if is_ordered else None,
        "keep_together": group_columns,
        "missing": missing and missing.model_dump(exclude_defaults=True),
    }
    explicit_settings = provided.model_dump(exclude_unset=True, exclude=set(settings))
    excluded = {name: reason for name in profile.names if (reason := reasons.get(name)) and name not in targets}
    unused = {
        reason: [name for name in excluded if excluded[name] == reason] for reason in dict.fromkeys(excluded.values())
    }
    section = {key: value for key, value in (settings | explicit_settings).items() if value is not None}
    return InferredSettings(section, unused, missing_values_note, remarks)


def _choose_features(
    profile: TableProfile,
    target_spec: Objective,
    measurement_names: list[str],
    families: dict[str, list[str]],
    reasons: dict[str, str | None],
) -> dict[str, list[str]]:
    """Return the feature columns by pattern or name, in file order. Add the excluded columns to `reasons`."""
    remaining = set(measurement_names).difference(families.get(target_spec.beam_powers or "", ()))
    complete_families = {key: members for key, members in families.items() if remaining.issuperset(members)}
    single_columns = sorted(remaining.difference(*complete_families.values()), key=profile.names.index)
    if arrays := [key for key in complete_families if key in profile.numbers and profile.is_array(key)]:
        largest = max(arrays, key=lambda name: profile.numbers[name].size)
        reasons |= {
            name: "beside an array" for name in measurement_names if name != largest and name != target_spec.beam_powers
        }
        return {largest: [largest]}
    location_leaks = find_location_leaks(target_spec, single_columns, bool(complete_families))
    reasons |= dict.fromkeys(location_leaks, "would leak the target")
    single_columns = [name for name in single_columns if not reasons.get(name)]
    family_column_count = sum(map(len, complete_families.values()))
    if family_column_count > FAMILY_DOMINANCE_RATIO * len(single_columns) and target_spec.task != "beam":
        reasons |= dict.fromkeys(single_columns, "beside the numbered columns")
        single_columns = []
    if not complete_families and not single_columns:  # a sweep with step 1 is misclassified as a counter
        counters = [name for name, reason in reasons.items() if reason == "ids or counters" and profile.is_scalar(name)]
        single_columns = [name for name in counters if name not in target_spec.targets and not is_identifier(name)]
        reasons |= dict.fromkeys(single_columns)
    selected_features = complete_families | {name: [name] for name in single_columns}
    for name in (name for members in selected_features.values() for name in members if name in profile.parse_errors):
        raise profile.parse_errors[name]
    return dict(sorted(selected_features.items(), key=lambda pair: profile.names.index(pair[1][0])))


def _has_valid_weights(profile: TableProfile, name: str) -> bool:
    values = profile.get_present_values(name) if profile.is_scalar(name) else np.zeros(0)
    return len(values) >= profile.training_rows and bool(values.any() and ((values >= 0) & np.isfinite(values)).all())


def _has_heavy_tail(profile: TableProfile, name: str) -> bool:
    """Return whether column `name` is non-negative and spans two orders of magnitude, as a rate or a volume does."""
    values = (
        profile.get_present_values(name) if profile.is_scalar(name) and profile.count_distinct(name) else np.zeros(1)
    )
    return bool(values.min() >= 0 and np.quantile(values, 0.95) > 100 * (1 + np.quantile(values, 0.05)))
