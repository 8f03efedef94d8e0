"""Site geometry. A point is a complex number x + iy, in metres."""

import math
from itertools import count, islice

import numpy as np
from numpy.typing import NDArray

from cellfed_core.config.schema.radio import Radio
from cellfed_core.radio.keyed_random import Ints
from cellfed_core.radio.path_loss import ENVIRONMENTS

Points = NDArray[np.complex128]
NO_SITE = -1
SPACING_IN_RADII = math.sqrt(3)
_DIRECTIONS = np.exp(1j * np.pi / 3 * np.arange(6))


class SiteLayout:
    """The cell radius and each cell's site, in metres. `mapped_sites` and `mapped_radius_m` replace the hexagons."""

    def __init__(self, settings: Radio, mapped_sites: Points | None = None, mapped_radius_m: float = 0.0) -> None:
        self._settings, self._is_mapped = settings, mapped_sites is not None
        self.radius_m = settings.radius_m or mapped_radius_m or ENVIRONMENTS[settings.environment].default_radius_m
        site_count = settings.cells // settings.sectors
        grid = compute_site_positions(site_count, self.radius_m)
        self.sites = np.repeat(grid, settings.sectors) if mapped_sites is None else mapped_sites
        self.azimuths_deg = 30.0 + 120 * (np.arange(settings.cells) % settings.sectors)
        """The boresight of each sector, anticlockwise from east."""
        self.centroid = complex(self.sites.mean())
        ring_count = round(math.sqrt(site_count / 3) - 0.5)
        period = SPACING_IN_RADII * self.radius_m * (ring_count + 1 + ring_count * _DIRECTIONS[1])
        self._period = complex(period) if settings.wrap_around else None

    def compute_offsets(self, points: Points, cells: Ints) -> Points:
        """Return the vectors from the sites of `cells` to `points`; under wrap-around, from their nearest copies."""
        offsets = points[:, None] - self.sites[cells]
        if self._period is None:
            return offsets
        # The copies form two rectangular lattices. In this frame, those have the periods 1 and sqrt(3).
        scaled, height = offsets / self._period, math.sqrt(3)
        first, second = (
            (scaled.real + shift) % 1 - 0.5 + 1j * height * ((scaled.imag / height + shift) % 1 - 0.5)
            for shift in (0.5, 0)
        )
        return np.asarray(np.where(np.abs(first) <= np.abs(second), first, second) * self._period)

    def compute_cell_centres(self) -> Points:
        """Return a central point of each cell: its site, or half the radius along a sector's boresight."""
        distance_m = self.radius_m / 2 * (self._settings.sectors > 1)
        return np.asarray(self.sites + distance_m * np.exp(1j * np.radians(self.azimuths_deg)))

    def compute_nearby_cells(self) -> Ints:
        """Return one row per cell: its index, then the cells that interfere with it, padded with NO_SITE."""
        cell_count, sectors = self._settings.cells, self._settings.sectors
        cells = np.arange(cell_count)[:, None]
        if self._is_mapped or self._period:
            return (cells + cells.T) % cell_count
        sites = compute_adjacent_sites(cell_count // sectors)[cells[:, 0] // sectors, :, None]
        nearby = sites * sectors + (cells + np.arange(sectors))[:, None] % sectors
        return np.where(sites == NO_SITE, NO_SITE, nearby).reshape(cell_count, -1)


def compute_site_positions(cell_count: int, radius_m: float) -> Points:
    """Return `cell_count` sites on a hexagonal grid with cell radius `radius_m`, filled ring by ring around site 0."""
    rings = (
        ring * _DIRECTIONS[side] + step * _DIRECTIONS[(side + 2) % 6]
        for ring in count(1)
        for side in range(6)
        for step in range(ring)
    )
    return np.array([0j, *(SPACING_IN_RADII * radius_m * site for site in islice(rings, cell_count - 1))])


def compute_adjacent_sites(cell_count: int) -> NDArray[np.int64]:
    """Return one row for each of `cell_count` cells: its site, then the adjacent sites, padded with NO_SITE."""
    sites = compute_site_positions(cell_count, radius_m=1)
    spacing = np.abs(sites[:, None] - sites).round(6)
    nearest = np.argsort(spacing, axis=1, kind="stable")[:, :7]
    return np.where(np.take_along_axis(spacing, nearest, axis=1) < 2, nearest, NO_SITE)
