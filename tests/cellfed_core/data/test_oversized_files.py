"""Files that cannot fit in memory are rejected from their metadata. The memory limit is lowered to 8 MB."""

import gzip
import subprocess
import sys
from pathlib import Path

import duckdb
import h5py
import numpy as np
import openpyxl
import pytest
import scipy.io

from cellfed_core.common import memory_limit
from cellfed_core.config.schema.data import Data
from cellfed_core.data.readers.file_reader import read_file
from cellfed_core.errors import CellfedError

SETTINGS = Data(targets=["y"], features=["x"])


def write_table(path, row_count):
    column = np.ones(row_count, np.int8)
    text = "x,y\n" + "1.0000000000000,1.0000000000000\n" * row_count
    match path.suffix:
        case ".npz":
            np.savez_compressed(path, x=column, y=column)
        case ".mat":
            scipy.io.savemat(path, {"x": column, "y": column}, do_compression=True)
        case ".h5":
            with h5py.File(path, "w") as file:
                for name in "xy":
                    file.create_dataset(name, (row_count,), "i1", fillvalue=1)
        case ".parquet":
            duckdb.sql(f"SELECT 1 AS x, 1 AS y FROM range({row_count})").write_parquet(str(path))
        case ".gz":
            path.write_bytes(gzip.compress(text.encode()))
        case ".csv":
            path.write_text(text)
        case ".xlsx":  # long cells enlarge the sheet and are faster to write than many rows
            workbook = openpyxl.Workbook()
            for row in [("x", "y", "note"), *((1, 1, f"{index}" + "n" * (row_count // 10)) for index in range(300))]:
                workbook.active.append(row)
            workbook.save(path)


@pytest.mark.parametrize("suffix", ["npz", "mat", "h5", "parquet", "csv.gz", "csv", "xlsx"])
def test_file_is_rejected_only_past_the_memory_limit(suffix, tmp_path, monkeypatch):
    monkeypatch.setattr(memory_limit, "get_memory_limit", lambda: 8_000_000)
    write_table(path := tmp_path / f"rows.{suffix}", 300)
    assert len(read_file(path, SETTINGS).partition.rows) == 300
    write_table(path, 200_000)
    with pytest.raises(CellfedError, match=rf"^\S+rows\.{suffix}.* would take at least .* of memory"):
        read_file(path, SETTINGS)


def test_unused_npz_array_does_not_count(tmp_path, monkeypatch):
    monkeypatch.setattr(memory_limit, "get_memory_limit", lambda: 8_000_000)
    np.savez_compressed(path := tmp_path / "rows.npz", x=np.ones(9), y=np.ones(9), raw=np.zeros(2_000_000, np.int8))
    assert len(read_file(path, SETTINGS).partition.rows) == 9


@pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_AS is enforced only on Linux")
def test_memory_limit_follows_the_address_space_limit():
    program = "import resource; resource.setrlimit(resource.RLIMIT_AS, (2**29, 2**29))\n"
    program += "from cellfed_core.common.memory_limit import get_memory_limit; print(get_memory_limit())"
    assert int(subprocess.check_output([sys.executable, "-c", program])) == 2**29


@pytest.mark.parametrize("cell", ["XFD1", "XFD30", pytest.param("XFD1048576", marks=pytest.mark.thorough)])
def test_formatted_empty_cell_does_not_widen_a_workbook(cell, tmp_path):
    workbook = openpyxl.Workbook()
    for row in [("x", "y"), *((index, index + 0.5) for index in range(60))]:
        workbook.active.append(row)
    workbook.active[cell].number_format = "0.00"
    workbook.save(path := Path(tmp_path, "rows.xlsx"))
    rows = read_file(path, Data(targets=["y"])).partition.rows
    assert rows.features.tolist() == [[index] for index in range(60)]
    assert rows.targets.tolist() == [[index + 0.5] for index in range(60)]
