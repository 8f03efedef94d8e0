"""Each cell's gain on a grid, read from the NumPy archive `radio.gain_map`."""

import math
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import numpy as np
from scipy.ndimage import distance_transform_edt

from cellfed_core.errors import CellfedError
from cellfed_core.radio.geometry import Points
from cellfed_core.radio.keyed_random import Floats, Ints, Keys

MAX_VALUES = 2**26
MIN_GAIN_DB = -250.0
# At a point that only other cells reach, a cell's gain is this far below the strongest.
UNREACHED_MARGIN_DB = 40.0
MAX_TRACED_STEPS = 64
ARRAY_NAMES = ("gain_db", "x_m", "y_m", "sites_m")


class GainMap:
    """Interpolates the gains bilinearly in dB. A point outside the grid gets the gain of the nearest edge."""

    def __init__(self, path: Path, cell_count: int) -> None:
        try:
            gain_db, x_m, y_m, sites_m = _read_arrays(path)
            _validate_arrays(gain_db, x_m, y_m, sites_m, cell_count)
        except ValueError as error:
            raise CellfedError(f"radio.gain_map: {path}: {error}") from None
        self._x_m, self._y_m = np.sort(x_m), np.sort(y_m)
        self._gain_db = _fill_missing_gains(gain_db[:, np.argsort(y_m)][:, :, np.argsort(x_m)])
        self.sites: Points = sites_m[:, 0] + 1j * sites_m[:, 1]
        self.radius_m = math.sqrt(np.ptp(x_m) * np.ptp(y_m) / len(np.unique(self.sites))) / 2
        """The radius of a disc that fits in one site's part of the area."""

    def compute_loss_db(self, keys: Keys, points: Points, cells: Ints) -> Floats:
        return self.compute_typical_loss_db(points, cells)

    def compute_typical_loss_db(self, points: Points, cells: Ints) -> Floats:
        (column, x), (row, y) = _locate_on_axis(points.real, self._x_m), _locate_on_axis(points.imag, self._y_m)
        lower = self._gain_db[cells, row, column] * (1 - x) + self._gain_db[cells, row, column + 1] * x
        upper = self._gain_db[cells, row + 1, column] * (1 - x) + self._gain_db[cells, row + 1, column + 1] * x
        return np.asarray(-(lower + (upper - lower) * y))

    def compute_cell_centres(self) -> Points:
        """Return the centroid of the grid points at which each cell is strongest, or its site if there are none."""
        points, best_cells = self._x_m + 1j * self._y_m[:, None], self._gain_db.argmax(axis=0)
        areas = (points[best_cells == cell] for cell in range(len(self.sites)))
        return np.array([area.mean() if len(area) else site for area, site in zip(areas, self.sites, strict=True)])

    def build_coverage_fields(self) -> dict[str, Any]:
        """Return the strongest cell and its gain on an even grid of bounded size, in rows from south to north."""
        x_m, y_m = (np.linspace(axis[0], axis[-1], min(len(axis), MAX_TRACED_STEPS)) for axis in (self._x_m, self._y_m))
        points, cells = x_m + 1j * y_m[:, None], np.arange(len(self.sites))[None, :]
        loss_db = self.compute_typical_loss_db(points.ravel(), cells).reshape(*points.shape, -1)
        return {
            "bounds": [[x_m.item(0), y_m.item(0)], [x_m.item(-1), y_m.item(-1)]],
            "gain_db": (-loss_db.min(axis=2)).round().astype(int).tolist(),
            "cell": loss_db.argmin(axis=2).tolist(),
        }


def _locate_on_axis(coordinates_m: Floats, axis_m: Floats) -> tuple[Ints, Floats]:
    """Return, as columns, the index of the interval of `axis_m` with each coordinate, and the fraction within it."""
    position = np.interp(coordinates_m, axis_m, np.arange(len(axis_m)))[:, None]
    index = np.minimum(position.astype(np.int64), len(axis_m) - 2)
    return index, position - index


def _read_arrays(path: Path) -> list[Floats]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            if missing_names := [name for name in ARRAY_NAMES if name not in archive]:
                raise ValueError(f"it has no array {missing_names[0]!r}")
            if sum(member.file_size for member in ZipFile(file).infolist()) > 8 * MAX_VALUES:
                raise ValueError(f"it exceeds {8 * MAX_VALUES >> 20} MiB when unpacked; use a coarser grid")
            return [np.asarray(archive[name]).astype(np.float64, casting="same_kind") for name in ARRAY_NAMES]
    except OSError as error:
        raise ValueError(error.strerror or str(error)) from None
    except Exception as error:  # A damaged archive raises the errors of zipfile, zlib, tokenize and NumPy.
        raise ValueError(f"expected an .npz file with the numeric arrays {', '.join(ARRAY_NAMES)}: {error}") from None


def _validate_arrays(gain_db: Floats, x_m: Floats, y_m: Floats, sites_m: Floats, cell_count: int) -> None:
    for name, axis in (("x_m", x_m), ("y_m", y_m)):
        if axis.ndim != 1 or not (len(np.unique(axis)) == len(axis) > 1 and np.isfinite(axis).all()):
            raise ValueError(f"{name} must be a vector of at least 2 distinct, finite coordinates")
    if gain_db.shape[1:] != (len(y_m), len(x_m)):
        raise ValueError(f"gain_db has the shape {gain_db.shape}, not (cells, {len(y_m)}, {len(x_m)}) as y_m and x_m")
    if len(gain_db) != cell_count:
        raise ValueError(f"gain_db has {len(gain_db)} cells, but radio.cells is {cell_count}")
    if sites_m.shape != (cell_count, 2) or not np.isfinite(sites_m).all():
        raise ValueError(f"sites_m must have a finite x and y for each of the {cell_count} cells")
    lower_m, upper_m = np.array([x_m.min(), y_m.min()]), np.array([x_m.max(), y_m.max()])
    distances_m = np.linalg.norm(sites_m - np.clip(sites_m, lower_m, upper_m), axis=1)
    if distances_m.max() > np.linalg.norm(upper_m - lower_m):
        raise ValueError(
            f"sites_m[{distances_m.argmax()}] is {distances_m.max():.0f} m outside the grid, more than its diagonal, "
            "and subnodes start around it; use the coordinates of x_m and y_m"
        )
    if not (gain_db > MIN_GAIN_DB).any():
        raise ValueError(f"gain_db has no value above {MIN_GAIN_DB:g} dB")
    if (max_gain_db := np.nanmax(gain_db)) >= 0:
        raise ValueError(f"gain_db reaches {max_gain_db:g}; it must be a negative gain in dB, not a loss or a ratio")


def _fill_missing_gains(gain_db: Floats) -> Floats:
    """Replace NaN and gains below MIN_GAIN_DB. A point that no cell reaches copies the nearest point that one does."""
    gain_db = np.where(gain_db > MIN_GAIN_DB, gain_db, -np.inf)
    is_unreached = np.isinf(gain_db).all(axis=0)
    rows, columns = distance_transform_edt(is_unreached, return_distances=False, return_indices=True)
    gain_db = gain_db[:, rows, columns]
    return np.where(np.isinf(gain_db), gain_db.max(axis=0) - UNREACHED_MARGIN_DB, gain_db)
