"""MATLAB and HDF5 files, read by SciPy and h5py. As in an npz archive, each array is a column."""

from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cellfed_core.common.memory_limit import MIN_VALUE_BYTES
from cellfed_core.data.readers.npz_table import ArraySizes, ArrayTable
from cellfed_core.data.readers.table import import_format_library
from cellfed_core.errors import CellfedError

NamedArrays = Iterator[tuple[str, NDArray[Any]]]


def read_hdf5(path: Path) -> ArrayTable:
    """Read the HDF5 file at `path` as a table with one column per dataset."""
    return ArrayTable(path, _align_row_axes(dict(_iter_hdf5_datasets(path))))


def read_matlab(path: Path) -> ArrayTable:
    """Read the MATLAB file at `path` as a table with one column per variable or struct field."""
    matlab = import_format_library("scipy.io", path)
    sizes = ArraySizes(path)
    try:
        for name, shape, matlab_class in matlab.whosmat(path):
            if matlab_class != "sparse":
                sizes.reserve_array(name, shape, 8 if matlab_class == "double" else MIN_VALUE_BYTES)
        variables = matlab.loadmat(path, simplify_cells=True)
    except NotImplementedError:  # version 7.3 is HDF5, with the axes reversed
        arrays = {name: array.T for name, array in _iter_hdf5_datasets(path)}
    except (CellfedError, MemoryError):
        raise
    except Exception as error:  # SciPy raises many exception types for a corrupt file.
        raise CellfedError(f"{path} is not a valid MATLAB file: {error}") from None
    else:
        user_variables = {name: value for name, value in variables.items() if not name.startswith("__")}
        arrays = dict(_iter_struct_fields(user_variables))
    return ArrayTable(path, _align_row_axes(arrays))


def _iter_hdf5_datasets(path: Path) -> NamedArrays:
    h5py = import_format_library("h5py", path)
    nodes: dict[str, Any] = {}
    sizes = ArraySizes(path)
    try:
        with h5py.File(path, "r") as file:
            file.visititems(nodes.__setitem__)
            for name, node in nodes.items():
                if isinstance(node, h5py.Dataset) and node.shape and not name.startswith("#"):
                    if node.external or node.is_virtual:
                        raise CellfedError(f"{path}: {name!r} is stored in another file, which is not read")
                    sizes.reserve_array(name, node.shape, node.dtype.itemsize)
                    yield from _iter_array_columns(name, node[()])
    except (OSError, MemoryError) as error:
        raise CellfedError(f"{path} is not a valid HDF5 file: {error}") from None


def _iter_array_columns(name: str, array: NDArray[Any]) -> NamedArrays:
    if array.dtype.names == ("real", "imag"):
        yield name, array["real"] + 1j * array["imag"]
    elif array.dtype.names:
        yield from ((field, array[field]) for field in array.dtype.names)
    else:
        yield name, array


def _iter_struct_fields(struct: Mapping[str, Any], prefix: str = "") -> NamedArrays:
    for name, value in struct.items():
        if isinstance(value, list) and value and all(isinstance(row, dict) for row in value):
            value = {field: [row[field] for row in value] for field in value[0]}
        if isinstance(value, dict):
            yield from _iter_struct_fields(value, f"{prefix}{name}.")
            continue
        try:
            array = np.asarray(value)
            yield prefix + name, np.array(array.tolist()) if array.dtype == object else array
        except ValueError:  # A ragged cell array cannot be a column.
            continue


def _align_row_axes(arrays: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    """Return the `arrays` that have one value per row, with rows on axis 0. Scalars and other arrays are dropped."""
    candidates = {
        name: array.ravel() if array.size in array.shape else array for name, array in arrays.items() if array.size > 1
    }
    if not candidates:
        return {}
    length_counts = Counter(length for array in candidates.values() for length in {array.shape[0], array.shape[-1]})
    row_count = max(length_counts, key=lambda length: (length_counts[length], length))
    return {
        name: array if len(array) == row_count else np.moveaxis(array, -1, 0)
        for name, array in candidates.items()
        if row_count in (array.shape[0], array.shape[-1])
    }
