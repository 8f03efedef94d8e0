"""Distinguishes measurements from ids and counters, and groups related columns under a glob pattern."""

import glob
import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from cellfed.scaffold import column_names as vocabulary
from cellfed.scaffold.column_names import get_id_subject, has_word, is_identifier
from cellfed.scaffold.column_profile import TableProfile
from cellfed.scaffold.targets import Objective
from cellfed_core.config.schema.data import Missing
from cellfed_core.data.columns.coordinates import HEIGHT_WORDS, find_coordinate_pairs, is_transmitter_position
from cellfed_core.data.columns.features import is_access_point
from cellfed_core.data.readers.table import ColumnFinder
from cellfed_core.data.readers.times import is_time_column_name
from cellfed_core.data.readers.values import fill_missing_values
from cellfed_core.data.validation.units import find_scale_mismatch

MAX_CATEGORIES = 32
MIN_FAMILY_SIZE = 3
MIN_COUNTER_ROWS = 10
MAC_ADDRESS_PATTERN = re.compile(r"([0-9a-f]{2}[:_-]){5}[0-9a-f]{2}", re.IGNORECASE)


def infer_column_families(profile: TableProfile, candidates: Sequence[str]) -> dict[str, list[str]]:
    """Group the numbered `candidates` under glob patterns that match no other column; an array is its own group."""
    finder, names_by_prefix = ColumnFinder(profile), defaultdict(list)
    for name in candidates:
        if mac_match := MAC_ADDRESS_PATTERN.search(name):
            names_by_prefix[glob.escape(name[: mac_match.start()]) + re.sub(r"[^:_-]", "?", mac_match[0])].append(name)
        elif (digit_match := re.search(r"\d", name)) and (profile.is_scalar(name) or name in profile.parse_errors):
            names_by_prefix[glob.escape(name[: digit_match.start()])].append(name)
    families = {name: [name] for name in candidates if profile.is_array(name)}
    for prefix, members in names_by_prefix.items():
        kinds = {re.sub(r"\d+", "", MAC_ADDRESS_PATTERN.sub("", name)) for name in members}
        is_one_kind = len(members) >= MIN_FAMILY_SIZE * len(kinds)  # unit1_lat and unit1_power_7 differ in `kinds`
        names_by_pattern = defaultdict(list)
        for name in members:
            group_pattern = f"{prefix}*" if is_one_kind else re.sub(r"\d+(?=\D*$)", "*", glob.escape(name))
            names_by_pattern[group_pattern].append(name)
        for broad_pattern, matching_names in names_by_pattern.items():
            patterns = (
                (broad_pattern, broad_pattern.replace("*", "[0-9]*")) if len(matching_names) >= MIN_FAMILY_SIZE else ()
            )
            if pattern := next(
                (pattern for pattern in patterns if finder.find_matches(pattern) == matching_names), None
            ):
                families[pattern] = matching_names
    return families


def get_exclusion_reason(profile: TableProfile, name: str, subnode_column: str | None) -> str | None:
    """Return why column `name`, which is in no family, is not a feature, or None if it is one."""
    values = profile.get_present_values(name)
    if profile.time_names and is_time_column_name(name) and len(values):
        return "time"
    if not len(values):
        return "empty"
    if name in profile.partial_columns and not is_access_point(name):
        return "not in every file"
    is_intermittent = is_access_point(name) and not profile.is_complete(name)
    if profile.count_distinct(name) == 1 and profile.training_rows > 1 and not is_intermittent:
        return "constant"
    names_entity = get_id_subject(name) in vocabulary.SUBNODE_WORDS or get_id_subject(name) in vocabulary.GROUP_WORDS
    is_power = name in profile.numbers and np.median(values) < -1
    if profile.is_discrete(name) and (is_identifier(name) or names_entity) and not is_power:
        return "ids or counters"
    if name in profile.texts:
        max_category_count = min(MAX_CATEGORIES, len(values) / 2)
        is_free_text = has_word(name, vocabulary.COMMENT_WORDS) or profile.count_distinct(name) > max_category_count
        return "text" if is_free_text and name not in profile.parse_errors else None
    if len(values) < profile.training_rows / 2 and not profile.is_transmitter(name):
        return "mostly empty"
    if has_word(name, vocabulary.QUANTITY_WORDS) or not _is_counter(profile, name, subnode_column):
        return None
    return None if any(name in pair for pair in find_coordinate_pairs(profile.names)) else "ids or counters"


def find_location_leaks(target_spec: Objective, candidates: Sequence[str], has_fingerprint: bool) -> list[str]:
    """Return the `candidates` that reveal the location when it is the target; they are unavailable at inference."""
    location_words = vocabulary.LOCATION_WORDS | HEIGHT_WORDS
    if target_spec.task != "position" and not (
        has_fingerprint and any(has_word(name, location_words) for name in target_spec.targets)
    ):
        return []
    coordinates = [name for pair in find_coordinate_pairs(candidates) for name in pair]
    location_columns = [name for name in candidates if has_word(name, location_words | vocabulary.LABEL_WORDS)]
    return [name for name in (*coordinates, *location_columns) if not is_transmitter_position(name)]


def list_features(
    profile: TableProfile, pattern: str, members: Sequence[str], missing: Missing | None
) -> Sequence[str]:
    """Return [`pattern`], whose columns share a scale, or its `members` if they appear to have different units."""
    columns = {name: profile.numbers[name] for name in members} if len(members) > 1 else {}
    filled = (
        {name: fill_missing_values(name, values, missing) for name, values in columns.items()} if missing else columns
    )
    return members if find_scale_mismatch(filled) else [pattern]


def _is_counter(profile: TableProfile, name: str, subnode_column: str | None) -> bool:
    """Return whether column `name` is a permuted index or mostly increases, overall or within each subnode."""
    if not profile.is_discrete(name) or profile.training_rows < MIN_COUNTER_ROWS:
        return False
    values = profile.get_column(name).astype(float)
    orders = [
        np.arange(len(values)),
        *([np.argsort(profile.compute_group_codes([subnode_column]), kind="stable")] if subnode_column else []),
    ]
    steps = [np.diff(values[order]) for order in orders]
    is_shuffled_index = profile.count_distinct(name) == len(values) == np.ptp(values) + 1
    return is_shuffled_index or any(np.mean(step == 1) > 0.7 or np.mean(step > 0) > 0.98 for step in steps)
