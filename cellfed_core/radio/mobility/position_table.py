"""Mobility from a user's table of positions by time, interpolated linearly and constant after the last row."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cellfed_core.config.schema.data import Data
from cellfed_core.data.columns.coordinates import find_coordinate_pairs
from cellfed_core.data.columns.degrees import LATITUDE_PATTERN, compute_metres_per_unit
from cellfed_core.data.readers.files import open_table
from cellfed_core.data.readers.table import Table, split_words
from cellfed_core.data.readers.times import is_time_column_name, read_times
from cellfed_core.data.readers.values import build_cell_error
from cellfed_core.errors import CellfedError
from cellfed_core.radio.geometry import Points, SiteLayout
from cellfed_core.radio.keyed_random import Floats, Ints, Keys
from cellfed_core.radio.subnode_ids import IdColumn
from cellfed_core.radio.tables import convert_to_seconds, get_first_row, strip_data_hint

METRES_PER_UNIT = {"m": 1.0, "km": 1e3, "cm": 1e-2, "mm": 1e-3, "ft": 0.3048}
# A position more than this many cell radii from every site indicates a different origin or unit.
MAX_DISTANCE_RADII = 5


class Track(NamedTuple):
    """One subnode's positions and cumulative distance, by time."""

    time_s: Floats
    points: Points
    travelled_m: Floats


class PositionTable:
    """A mobility model that replays the tracks in `radio.position_table`."""

    def __init__(self, path: Path, layout: SiteLayout, get_key: Callable[[str], int]) -> None:
        self.layout, self._get_key = layout, get_key
        try:
            with open_table(path, Data(path=str(path)), ["subnode"]) as table:
                self.id_column = IdColumn(table, "radio.position_table")
                self._tracks_by_index = _read_tracks(table, self.id_column, layout)
        except CellfedError as error:
            raise CellfedError(f"radio.position_table: {strip_data_hint(error)}") from None
        self._tracks: dict[int, Track] = {}

    def register_tracks(self, ids: Sequence[str]) -> None:
        """Register the track of each of `ids` under its key, or raise if the table has none."""
        for subnode_id in ids:
            self._tracks[self._get_key(subnode_id)] = self._tracks_by_index[self.id_column.get_index(subnode_id)]

    def compute_home_cells(self, keys: Keys) -> Ints:
        starts = np.array([track.points[0] for track in self._get_tracks(keys)], np.complex128)
        return np.asarray(np.abs(starts[:, None] - self.layout.sites).argmin(axis=1))

    def compute_positions(self, keys: Keys, elapsed_s: float) -> Points:
        positions = [np.interp(elapsed_s, track.time_s, track.points) for track in self._get_tracks(keys)]
        return np.array(positions, np.complex128)

    def compute_travelled_m(self, keys: Keys, elapsed_s: float) -> Floats:
        return np.array([np.interp(elapsed_s, track.time_s, track.travelled_m) for track in self._get_tracks(keys)])

    def _get_tracks(self, keys: Keys) -> list[Track]:
        return [self._tracks[key] for key in keys.tolist()]


def _read_tracks(table: Table, id_column: IdColumn, layout: SiteLayout) -> list[Track]:
    id_heading, ids = id_column.heading, id_column.ids
    points, time_s = _read_points(table, layout), np.broadcast_to(_read_times_s(table), len(ids))
    subnode_indices = id_column.index_rows(time_s)
    order = np.lexsort((time_s, subnode_indices))
    is_new_subnode = np.diff(subnode_indices[order]) > 0
    jumps = ~is_new_subnode & (np.diff(time_s[order]) == 0) & (np.diff(points[order]) != 0)
    if (row := get_first_row(order[1:][jumps])) is not None:
        reason = f"{ids[row]!r} has two positions at one time; give each row a distinct time, in a column time_s"
        raise build_cell_error(table, row, id_heading, reason)
    return [
        Track(time_s[rows], points[rows], np.cumsum(np.abs(np.diff(points[rows], prepend=points[rows[0]]))))
        for rows in np.split(order, 1 + np.flatnonzero(is_new_subnode))
    ]


def _read_times_s(table: Table) -> Floats:
    """Return each row's time in seconds since the earliest one, or a single 0 if `table` has no time column."""
    names = sorted(filter(is_time_column_name, table.names), key=lambda name: split_words(name) != ["date"])
    if not names:
        return np.zeros(1)
    if len(names) > 1 + (split_words(names[0]) == ["date"]):
        raise CellfedError(f"{table.path} has both {names[-2]!r} and {names[-1]!r}; rename the one not to use")
    time_s = convert_to_seconds(table, names[0], read_times(table, names))
    return time_s - float(time_s.min())


def _read_points(table: Table, layout: SiteLayout) -> Points:
    if not (pairs := find_coordinate_pairs(table.names)):
        raise CellfedError(f"{table.path} needs the columns x_m and y_m, or latitude and longitude")
    east, north = sorted(pairs[0], key=_is_north_axis)
    x, y = (_read_coordinates(table, heading) for heading in (east, north))
    if any(map(LATITUDE_PATTERN.fullmatch, split_words(north))):
        points, origin = layout.centroid + _project_to_metres(table, x, y, north), "the table's centre lies among them"
    else:
        points, origin = x + 1j * y, "site 0 is at x = 0, y = 0"
    distance_m = np.full(len(points), np.inf)
    for site in layout.sites:
        np.minimum(distance_m, np.abs(points - site), out=distance_m)
    if len(distant_rows := np.flatnonzero(distance_m > MAX_DISTANCE_RADII * layout.radius_m)):
        # One outlier in degrees shifts the centre and makes all rows distant, so report the row furthest from the
        # median.
        median_point = complex(np.median(points.real), np.median(points.imag))
        row = int(distant_rows[np.abs(points[distant_rows] - median_point).argmax()])
        reason = f"this is {distance_m[row]:,.0f} m from the nearest site ({origin})"
        raise build_cell_error(
            table, row, east, f"{reason}; correct it, or raise radio.radius_m or the number of cells"
        )
    return points


def _is_north_axis(heading: str) -> bool:
    """Return whether `heading` names the second (y, north or latitude) axis of its pair."""
    words = split_words(heading)
    return any(word.startswith(("y", "north", "lat")) or word.endswith(("y", "lat")) or word == "n" for word in words)


def _read_coordinates(table: Table, heading: str) -> Floats:
    (values,) = table.read_numbers([heading])
    if values.ndim != 1:
        raise CellfedError(f"{table.path} gives {heading!r} more than once in a row")
    if (row := get_first_row(np.flatnonzero(~np.isfinite(values)))) is not None:
        raise build_cell_error(table, row, heading, "the value is missing")
    metres_per_unit = next((METRES_PER_UNIT[word] for word in split_words(heading) if word in METRES_PER_UNIT), 1.0)
    return values.astype(np.float64) * metres_per_unit


def _project_to_metres(table: Table, longitude: Floats, latitude: Floats, heading: str) -> Points:
    if (row := get_first_row(np.flatnonzero(np.abs(latitude) > 90))) is not None:
        raise build_cell_error(
            table, row, heading, f"{latitude[row]:g} is not a latitude in degrees; name columns in metres x_m and y_m"
        )
    degrees = np.column_stack([latitude, (longitude - longitude[0] + 180) % 360])
    centre = (degrees.min(axis=0) + degrees.max(axis=0)) / 2
    north_m, east_m = ((degrees - centre) * compute_metres_per_unit(centre, (0, 1))).T
    return np.asarray(east_m + 1j * north_m)
