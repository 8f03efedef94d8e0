"""Infers the markers of missing values and the fill values that replace them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cellfed.scaffold.column_profile import TableProfile
from cellfed.scaffold.targets import ColumnFamilies
from cellfed_core.config.schema.data import Missing
from cellfed_core.data.columns.features import is_access_point
from cellfed_core.data.validation.outliers import find_outlier_cells, is_sentinel
from cellfed_core.data.validation.overview import format_column_names

MIN_MARKER = 100
MAX_READING_DBM = -10
# A value below FLOOR_DBM, and FLOOR_GAP_DB below the weakest other value, is a marker.
FLOOR_DBM, FLOOR_GAP_DB = -110, 20
MIN_UNDETECTED_FRACTION = 0.2
# Maximum fraction of the readings that may lie near a frequent marker.
OUTLIER_FRACTION = 0.05
MAX_LISTED_COLUMNS = 8


def infer_missing_values(
    profile: TableProfile, families: ColumnFamilies, targets: Sequence[str], is_ordered: bool
) -> tuple[Missing | None, str]:
    """Return `data.missing` and a note on it. `families` holds each numeric feature under its pattern or name."""
    markers: dict[str, list[float]] = {}
    fills: dict[str, float] = {}
    notes = []
    features = [name for members in families.values() for name in members]
    power_names = [
        name for name in features if name in families and not profile.is_array(name) and _is_power(profile, name)
    ]
    family_groups = (group for group in families.values() if len(group) > 1 or profile.is_array(group[0]))
    for members in (*family_groups, power_names):
        if members and (undetected := _find_undetected_markers(profile, members)):
            values, min_reading = undetected
            markers |= dict.fromkeys(members if values else (), values)
            fills |= dict.fromkeys(members, min_reading - 1)
            marker_text = _format_values(values) or "An empty cell"
            notes.append(f'{marker_text} seems to mean "not heard", and is replaced by less than the weakest reading.')

    remaining_names = [name for name in (*features, *targets) if name not in fills and name in profile.numbers]
    for name in remaining_names:
        if values := _find_sentinels(profile.numbers[name]):
            markers[name] = values
            notes.append(f'In {name}, {_format_values(values)} seems to mean "not measured".')
    missing_masks = {
        name: np.isnan(profile.numbers[name]) | np.isin(profile.numbers[name], markers.get(name, []))
        for name in remaining_names
    }
    incomplete_names = [name for name in remaining_names if name not in targets and missing_masks[name].any()]
    if incomplete_names and is_ordered:
        notes.append(f"Gaps in {format_column_names(incomplete_names)} are filled with the last value before them.")
    elif incomplete_names:
        # Also set `fills` for complete columns, for use on other files, unless one of `markers` could be a valid
        # reading.
        for name in incomplete_names if markers else (name for name in remaining_names if name not in targets):
            present_values = profile.get_column(name)[~missing_masks[name][: profile.training_rows]]
            fills[name] = float(np.quantile(present_values, 0.5, method="lower")) if present_values.size else 0.0
        missing_count = sum(int(missing_masks[name].sum()) for name in incomplete_names)
        notes.append(
            f"{missing_count} values are missing, and each is replaced by its column's median. Does that suit?"
        )
    skips_targets = any(
        (missing_masks[name] if name in missing_masks else profile.texts[name] == "").any() for name in targets
    )

    markers_by_column = {name: values[0] if len(values) == 1 else values for name, values in markers.items()}
    distinct = {value for values in markers.values() for value in values}
    is_one_marker = len(distinct) == 1 and markers.keys() == fills.keys() and markers.keys().isdisjoint(remaining_names)
    is_one_fill = len(fills) == len(features) and len(set(fills.values())) == 1
    missing = Missing(
        marker=distinct.pop() if is_one_marker else _collapse_to_patterns(markers_by_column, families, profile) or None,
        fill=min(fills.values()) if is_one_fill else _collapse_to_patterns(fills, families, profile) or None,
        skip_targets=skips_targets,
    )
    return missing if markers or fills or skips_targets else None, " ".join(dict.fromkeys(notes))


def _format_values(values: Sequence[float]) -> str:
    return " or ".join(f"{value:.12g}" for value in values)


def _is_power(profile: TableProfile, name: str) -> bool:
    """Return whether column `name` belongs to a transmitter, or has dBm values and a marker that is 100 or frequent."""
    markers = [value for value in _find_power_markers(profile.get_present_values(name)) if value <= MIN_MARKER]
    is_frequent = bool(markers) and np.isin(profile.get_present_values(name), markers).mean() >= MIN_UNDETECTED_FRACTION
    return profile.is_transmitter(name) or MIN_MARKER in markers or bool(is_frequent)


def _find_undetected_markers(profile: TableProfile, members: Sequence[str]) -> tuple[list[float], float] | None:
    """Return the markers and the weakest reading, if `members` are powers in dBm with markers or empty cells."""
    values = np.concatenate([profile.numbers[name].ravel() for name in members])
    present_values = values[np.isfinite(values)]
    if markers := _find_power_markers(present_values):
        return markers, float(present_values[~np.isin(present_values, markers)].min())
    max_present_fraction = 1 if is_access_point(members[0]) else 1 - MIN_UNDETECTED_FRACTION
    is_sparse = 0 < present_values.size < max_present_fraction * values.size
    return ([], float(present_values.min())) if is_sparse and present_values.max() < MAX_READING_DBM else None


def _find_power_markers(values: NDArray[Any]) -> list[float]:
    """Return the `values` that are not powers in dBm: 0 or 100 above the readings, or a floor such as -200."""
    levels, counts = np.unique(values.astype(float), return_counts=True)
    if len(levels) < 2 or levels[0] >= 0:
        return []
    if (largest := float(levels[-1])) >= 0:
        outlier_count = counts[:-1][levels[:-1] >= MAX_READING_DBM].sum()
        is_zero_marker = largest == 0 and outlier_count < min(counts[-1], OUTLIER_FRACTION * counts[:-1].sum())
        return [largest] if is_zero_marker or (largest >= MIN_MARKER and levels[-2] <= 0) else []
    # All values below a wide gap are markers, such as -199 and -200. Without a gap, test the most frequent low value.
    is_low = levels[:-1] <= FLOOR_DBM
    gaps = np.flatnonzero(is_low & (np.diff(levels) >= FLOOR_GAP_DB))
    end = 1 + (gaps[-1] if gaps.size else np.argmax(counts[:-1] * is_low))
    floor, floor_count = float(levels[counts[:end].argmax()]), counts[:end].max()
    is_separated = np.quantile(values[values >= levels[end]], OUTLIER_FRACTION) - floor >= FLOOR_GAP_DB
    is_floor = (
        is_separated and floor <= FLOOR_DBM and floor.is_integer() and floor_count > max(2, counts[:end].sum() / 2)
    )
    return list(map(float, levels[:end])) if is_floor or (is_sentinel(floor) and floor < -200) else []


def _find_sentinels(values: NDArray[Any]) -> list[float]:
    """Return sentinels such as -999 or 2147483647 that lie far from the other `values`, however frequent they are."""
    rows = values.reshape(len(values), -1).astype(float)
    rows[np.isinf(rows)] = np.nan  # the data reader reports infinite values with their row and column
    if not (present_values := rows[np.isfinite(rows)]).size:
        return []
    markers = set(filter(is_sentinel, (float(rows[cell]) for cell in find_outlier_cells(rows))))
    for extreme in filter(is_sentinel, (float(present_values.min()), float(present_values.max()))):
        if len(np.unique((other_values := present_values[present_values != extreme])[:10_000])) > 3:
            trim = OUTLIER_FRACTION if np.mean(present_values == extreme) >= MIN_UNDETECTED_FRACTION else 0
            low, high = np.quantile(other_values, [trim, 1 - trim])
            if (distance := max(low - extreme, extreme - high)) > 3 * (high - low):
                markers.update(present_values[np.abs(present_values - extreme) < distance / 2].tolist())
    return sorted(markers)


def _collapse_to_patterns(table: Mapping[str, Any], families: ColumnFamilies, profile: TableProfile) -> dict[str, Any]:
    """Collapse a family's equal entries in `table` to its pattern, if it is large or its columns vary between files."""
    collapsed = dict(table)
    for pattern, members in families.items():
        is_uniform = all(name in table and table[name] == table[members[0]] for name in members)
        if is_uniform and (len(members) > MAX_LISTED_COLUMNS or profile.partial_columns.intersection(members)):
            collapsed = {name: value for name, value in collapsed.items() if name not in members} | {
                pattern: table[members[0]]
            }
    return collapsed
