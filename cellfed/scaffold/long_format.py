"""Rejects long-format scans with one row per transmitter, since a single such row does not determine a location."""

from collections.abc import Sequence

import numpy as np

from cellfed.scaffold import column_names as vocabulary
from cellfed.scaffold.column_names import get_id_subject, has_word
from cellfed.scaffold.column_profile import TableProfile
from cellfed.scaffold.features import MAC_ADDRESS_PATTERN
from cellfed_core.data.columns.coordinates import find_coordinate_pairs, is_secondary_position
from cellfed_core.errors import CellfedError

MIN_ROWS_PER_SCAN = 1.5


def reject_long_format(profile: TableProfile, targets: Sequence[str], candidates: Sequence[str]) -> None:
    """Raise CellfedError if `profile` is in long format. If `targets` is empty, the coordinate columns are assumed."""
    pairs = [pair for pair in find_coordinate_pairs(targets or profile.names) if not is_secondary_position(pair[0])]
    location_columns = pairs[0] if pairs else [name for name in targets if has_word(name, vocabulary.LOCATION_WORDS)]
    scalar_candidates = [name for name in candidates if name not in targets and not profile.is_array(name)]
    readings = [name for name in scalar_candidates if profile.is_scalar(name) and _is_signal_reading(profile, name)]
    if (
        not location_columns
        or not readings
        or sum(map(profile.is_transmitter, readings)) > 1
        or any(map(profile.is_array, candidates))
    ):
        return
    id_columns = [
        name for name in (*scalar_candidates, *profile.time_names) if name in profile.names and name not in readings
    ]
    for name in (name for name in id_columns if _is_transmitter_id(profile, name)):
        scan_keys = ([], *([id_column] for id_column in id_columns))
        if any(_is_scan_key(profile, [*location_columns, *key], name) for key in scan_keys):
            raise CellfedError(
                f"{profile.path} has a row for each {name} heard at a place; "
                "pivot it to a row per scan, with a column of "
                f"{readings[0]} for each {name}, or give --target if {readings[0]} is to be predicted"
            )


def _is_scan_key(profile: TableProfile, key: Sequence[str], transmitter: str) -> bool:
    """Return whether `key` groups rows into scans, in which `transmitter` repeats less often than by chance."""
    scans, transmitters = profile.compute_group_codes(key), profile.compute_group_codes([transmitter])
    if len(scans) < MIN_ROWS_PER_SCAN * (scans.max() + 1):
        return False
    order = np.argsort(scans, kind="stable")
    is_repeat = np.diff(transmitters[order])[np.diff(scans[order]) == 0] == 0
    return bool(is_repeat.mean() < ((np.bincount(transmitters) / len(scans)) ** 2).sum() / 2)


def _is_signal_reading(profile: TableProfile, name: str) -> bool:
    is_power = profile.is_transmitter(name) and bool((profile.get_present_values(name) < 0).any())
    return is_power or has_word(name, vocabulary.DECIBEL_WORDS | vocabulary.DISTANCE_WORDS | {"rtt", "toa"})


def _is_transmitter_id(profile: TableProfile, name: str) -> bool:
    if not profile.is_discrete(name) or profile.count_distinct(name) < 2:
        return False
    is_address = (
        name in profile.texts
        and MAC_ADDRESS_PATTERN.fullmatch(profile.get_present_values(name)[0])
        and get_id_subject(name) not in vocabulary.SUBNODE_WORDS
    )
    return bool(is_address) or get_id_subject(name) in vocabulary.TRANSMITTER_WORDS
