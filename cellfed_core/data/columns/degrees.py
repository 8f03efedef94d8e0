"""Latitude and longitude on a sphere, whose distances are within 0.6% of those on the WGS 84 ellipsoid."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cellfed_core.config.schema.data import Data
from cellfed_core.data.readers.table import split_words
from cellfed_core.errors import CellfedError

EARTH_RADIUS_M = 6_371_008.8
METRES_PER_DEGREE = EARTH_RADIUS_M * np.pi / 180
LATITUDE_PATTERN, LONGITUDE_PATTERN = re.compile(r"lat|latitude"), re.compile(r"lon|lng|long|longitude")
# Positions with at least this span that start near 0 are metres on a floor plan, regardless of column names.
MIN_FLOOR_PLAN_SPAN_M = 5


def find_degree_columns(names: Sequence[str], targets: NDArray[Any], settings: Data) -> tuple[int, int] | None:
    """Return the indices of latitude and longitude in `names`, or None if `targets` are not in degrees."""
    if settings.task != "position" or settings.coordinates == "plain":
        return None
    named_indices = [
        next((index for index, name in enumerate(names) if any(map(pattern.fullmatch, split_words(name)))), -1)
        for pattern in (LATITUDE_PATTERN, LONGITUDE_PATTERN)
    ]
    is_named = min(named_indices) >= 0 and named_indices[0] != named_indices[1]
    if not is_named and settings.coordinates == "auto":
        return None
    latitude, longitude = named_indices if is_named else (0, 1)
    coordinates = targets[:, [latitude, longitude]] if targets.shape[1] > 1 else np.full((1, 2), np.inf)
    low, high = np.nanmin(coordinates, axis=0), np.nanmax(coordinates, axis=0)
    in_range = bool((np.maximum(-low, high) <= (90, 360)).all())
    if settings.coordinates == "degrees":
        if not in_range:
            raise CellfedError('data.coordinates is "degrees", but the targets are not latitude and longitude')
        return latitude, longitude
    is_floor_plan = (high - low).max() >= MIN_FLOOR_PLAN_SPAN_M and (np.abs(low) <= (high - low) / 2).all()
    if in_range and not is_floor_plan:
        return latitude, longitude
    if settings.is_isolated:
        raise CellfedError(
            f"the values of {names[latitude]!r} and {names[longitude]!r} do not look like degrees, and under "
            'privacy.epsilon the rows cannot choose the unit; set data.coordinates to "degrees" or "plain"'
        )
    return None


def compute_metres_per_unit(centre: NDArray[Any], degrees: Sequence[int]) -> NDArray[np.float64]:
    """Return each column's metres per unit near `centre`, by the equirectangular projection.

    `degrees` holds the indices of latitude and longitude. Other columns are already in metres.
    """
    factors = np.ones(len(centre))
    latitude, longitude = degrees
    factors[latitude] = METRES_PER_DEGREE
    factors[longitude] = METRES_PER_DEGREE * max(np.cos(np.radians(centre[latitude])), 1e-3)
    return factors


def compute_distances_m(first: NDArray[Any], second: NDArray[Any], degrees: Sequence[int]) -> NDArray[np.float64]:
    """Return the haversine distance in metres between corresponding rows of `first` and `second`.

    `degrees` holds the indices of latitude and longitude. Other columns, such as a height, are in metres.
    """
    (lat1, lon1), (lat2, lon2) = (np.radians(rows[:, list(degrees)].astype(float)).T for rows in (first, second))
    haversine = np.sin((lat2 - lat1) / 2) ** 2 + np.cos(lat1) * np.cos(lat2) * np.sin((lon2 - lon1) / 2) ** 2
    ground_distance_m = 2 * EARTH_RADIUS_M * np.arcsin(np.sqrt(np.clip(haversine, 0, 1)))
    return np.asarray(
        np.hypot(ground_distance_m, np.linalg.norm(np.delete(first - second, list(degrees), axis=1), axis=1))
    )
