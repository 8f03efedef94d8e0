"""Inputs whose parts are each small, but whose total is not. The memory limit is lowered to 1 MB."""

import numpy as np
import openpyxl
import pytest

from cellfed_core.common import memory_limit
from cellfed_core.config.schema.data import Data
from cellfed_core.data.readers.file_partitions import read_path
from cellfed_core.data.readers.files import open_table
from cellfed_core.data.sources import prepare_arrays
from cellfed_core.errors import CellfedError

SETTINGS = Data(targets=["y"], features=["x"])


@pytest.fixture(autouse=True)
def lower_memory_limit(monkeypatch):
    monkeypatch.setattr(memory_limit, "get_memory_limit", lambda: 1_000_000)


def test_text_files_are_summed_before_any_is_parsed(tmp_path):
    for index in range(3):
        (tmp_path / f"{index}.csv").write_text("not a table\n" * 20_000)
    with pytest.raises(CellfedError, match=r"^the 3 files in .* would take at least"):
        read_path(tmp_path, SETTINGS)


def test_compressed_file_size_is_added_to_previous_files(tmp_path):
    for index in range(5):
        np.savez_compressed(tmp_path / f"{index}.npz", x=np.ones(4_000), y=np.ones(4_000))
    with pytest.raises(CellfedError, match="with the files read before it, would take at least"):
        read_path(tmp_path, SETTINGS)
    assert len(read_path(tmp_path / "4.npz", SETTINGS)["4"].partition.rows) == 4_000


def test_windows_are_summed_over_subnodes():
    rows, settings = np.random.default_rng(0).normal(size=(500, 2)), Data(task="regression", window=20)
    assert len(prepare_arrays({"0": (rows, rows[:, 0])}, {}, settings).partitions) == 1
    with pytest.raises(CellfedError, match=r"windows of 20 rows would take at least .* shorten data.window"):
        prepare_arrays({str(index): (rows + index, rows[:, 0]) for index in range(10)}, {}, settings)


def test_blank_columns_before_a_distant_value_are_omitted(tmp_path):
    workbook = openpyxl.Workbook()
    for row in [("x", "y"), *((index, 1) for index in range(250))]:
        workbook.active.append(row)
    workbook.active["XFD3"] = "note"
    workbook.save(path := tmp_path / "rows.xlsx")
    with open_table(path, SETTINGS, ["y"]) as table:
        assert list(table.names) == ["x", "y", "column 16384"]
        assert table.read_texts("column 16384")[:3].tolist() == ["", "note", ""]
    workbook.active.cell(240, 900, 7)
    workbook.save(path)
    with pytest.raises(CellfedError, match="line 240: column 900 has a value but no name"):
        read_path(path, SETTINGS)
