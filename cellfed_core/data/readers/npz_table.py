"""NumPy archives: each array is a column, which may have more dimensions."""

import copy
import functools
import math
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from cellfed_core.common.memory_limit import estimate_data_bytes, require_memory
from cellfed_core.data.readers.table import map_row_locations
from cellfed_core.data.readers.values import NotNumbersError
from cellfed_core.errors import CellfedError


def to_numeric_array(array: NDArray[Any], description: str, column: str = "") -> NDArray[Any]:
    """Return `array` as real numbers; complex values gain a last axis (real, imaginary).

    Raises NotNumbersError for `column`, with `description` in its message.
    """
    if array.dtype.kind == "c":
        return np.stack([array.real, array.imag], axis=-1)
    if array.dtype.kind not in "biuf":
        raise NotNumbersError(f"{description} must be numbers, not {array.dtype}", column)
    return array


def to_text_array(array: NDArray[Any], description: str) -> NDArray[np.str_]:
    """Return `array` as one string per row. `description` names it in errors."""
    if array.size != len(array):
        raise CellfedError(f"{description} must have one value per row, not the shape {array.shape}")
    if array.dtype == object:
        array = np.array([_format_value(cell) for cell in array.flat])
    values, codes = np.unique(array.astype(str) if array.dtype.kind == "M" else array, return_inverse=True)
    if values.dtype.kind == "f":
        texts = ["" if np.isnan(value) else str(value).removesuffix(".0") for value in values]
    else:
        texts = [_format_value(value) for value in values.tolist()]
    return np.array(texts, dtype=str)[codes.ravel()]


def _format_value(value: object) -> str:
    return (value.decode(errors="replace") if isinstance(value, bytes) else str(value)).strip()


class ArrayTable:
    """A table whose columns are named arrays, loaded on demand."""

    def __init__(self, path: Path, archive: Mapping[str, Any], load_array: Callable[[str], Any] | None = None) -> None:
        self.path, self._load_array = path, load_array or archive.__getitem__
        self.names: Sequence[str] = list(archive)
        self.locate_row: Callable[[int], str] = "index {}".format
        self._first_column: tuple[str, int] | None = None
        self._rows: slice | NDArray[np.intp] = slice(None)

    def read_numbers(self, names: Sequence[str]) -> list[NDArray[Any]]:
        return [to_numeric_array(self._load_column(name), f"{self.path}: {name!r}", name) for name in names]

    def read_texts(self, name: str) -> NDArray[np.str_]:
        return to_text_array(self._load_column(name), f"{self.path}: {name!r}")

    def split_rows(self, row_indices: Sequence[NDArray[np.intp]]) -> Iterator["ArrayTable"]:
        load_array = functools.cache(self._load_array)
        for indices in row_indices:
            subset = copy.copy(self)
            subset._load_array = load_array
            subset._rows = indices
            subset.locate_row = map_row_locations(self.locate_row, indices)
            yield subset

    def _load_column(self, name: str) -> NDArray[Any]:
        array = np.asarray(self._load_array(name))
        if not array.ndim:
            raise NotNumbersError(f"{self.path}: {name!r} is a single value, not one per row", name)
        first_name, row_count = self._first_column = self._first_column or (name, len(array))
        if len(array) != row_count:
            raise CellfedError(f"{self.path}: {name!r} has {len(array)} rows, but {first_name!r} has {row_count}")
        return array[self._rows]


class ArraySizes:
    """Accumulates the size of the arrays read from `path`, so that each is checked before it is allocated."""

    def __init__(self, path: Path) -> None:
        self._path, self._row_count = path, 0
        self._byte_counts: dict[str, int] = {}

    def reserve_array(self, name: str, shape: Sequence[int], value_bytes: int) -> None:
        """Add array `name` of `shape`, at `value_bytes` per value, and raise CellfedError if memory is insufficient.

        The longest axis counts as the row axis, since MATLAB and HDF5 files may store rows along the last.
        """
        self._row_count = max(self._row_count, max(shape, default=0))
        self._byte_counts[name] = estimate_data_bytes(0, math.prod(shape), value_bytes)
        byte_count = estimate_data_bytes(self._row_count, 0) + sum(self._byte_counts.values())
        require_memory(byte_count, f"{self._path}, with {name!r} of shape {tuple(shape)},")


@contextmanager
def open_npz(path: Path) -> Iterator[ArrayTable]:
    """Open the npz archive at `path` as a table."""

    def load_array(name: str) -> Any:
        """Check the size that the array's header declares, and then read it."""
        try:
            with archive.zip.open(name if name in archive.zip.namelist() else f"{name}.npy") as member:
                is_version_1 = npy.read_magic(member) == (1, 0)
                shape, _, dtype = (npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0)(member)
            sizes.reserve_array(name, shape, dtype.itemsize)
            return archive[name]
        except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
            raise CellfedError(f"{path}: {name!r} cannot be read as an array of numbers or text: {error}") from None

    if not zipfile.is_zipfile(path):
        raise CellfedError(f"{path} is not an npz archive, as numpy.savez writes them")
    sizes = ArraySizes(path)
    with np.load(path, allow_pickle=False) as archive:
        yield ArrayTable(path, archive, load_array)
