"""Measures how loading time and memory grow with the rows, and how long the built-in data takes to load.

Run with `python bench/loading.py`. It fails if ten times the rows costs more than MAX_GROWTH times as much.
Set CELLFED_TEST_DATA to a directory that contains ujiindoorloc/ to time that too.
"""

import gzip
import multiprocessing
import os
import re
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import duckdb
import numpy as np

from cellfed.scenarios import load_scenario
from cellfed_core.config.schema.data import Data
from cellfed_core.data.sources import open_source

ROW_COUNT, FEATURE_COUNT, SUBNODE_COUNT = 20_000, 30, 16
MAX_GROWTH = 13
REPEAT_COUNT = 3


def read_peak_megabytes() -> float:
    # getrusage would report the parent's peak, which a new process inherits.
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def load_initial_shards(settings: Data) -> tuple[float, float]:
    """Load every initial subnode's shard; return the CPU seconds and the added peak memory in megabytes."""
    start_s, start_megabytes = time.process_time(), read_peak_megabytes()
    source = open_source(settings, seed=0)
    for name in source.list_shard_ids()[: source.get_default_subnode_count()]:
        source.load(name)
    return time.process_time() - start_s, read_peak_megabytes() - start_megabytes


def measure_loading_cost(settings: Data) -> np.ndarray:
    """Return the minimum cost of REPEAT_COUNT loads, each in a new process so that nothing is cached."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        return np.min(list(pool.map(load_initial_shards, [settings] * REPEAT_COUNT)), axis=0)


def write_files(directory: Path, row_count: int) -> dict[str, Path]:
    rng = np.random.default_rng(0)
    columns = {f"rss{index}": rng.uniform(-100, -30, row_count).round(1) for index in range(FEATURE_COUNT)}
    columns |= {"y": rng.integers(row_count // 20, size=row_count), "ue": rng.integers(SUBNODE_COUNT, size=row_count)}
    names = ("plain.csv", "gzipped.csv.gz", "decimal-commas.csv", "table.parquet", "arrays.npz")
    plain, gzipped, commas, parquet, arrays = paths = [directory / name for name in names]
    np.savetxt(plain, np.column_stack(list(columns.values())), "%g", ",", header=",".join(columns), comments="")
    gzipped.write_bytes(gzip.compress(plain.read_bytes(), compresslevel=1))
    commas.write_text(plain.read_text().replace(",", ";").replace(".", ","))
    duckdb.read_csv(plain).write_parquet(str(parquet))
    np.savez(arrays, **columns)
    return dict(zip(names, paths, strict=True))


def write_log(directory: Path, row_count: int) -> Path:
    """Write a log with one row per second, text timestamps and 1% missing values."""
    rng = np.random.default_rng(0)
    cells = rng.uniform(-100, -30, (row_count, FEATURE_COUNT + 1)).round(1).astype(str)
    cells[rng.random(cells.shape) < 0.01] = "-"
    times = (np.datetime64("2024-01-01T00:00:00") + np.arange(row_count)).astype(str)
    header = ",".join(["time", "ue", *(f"kpi{index}" for index in range(FEATURE_COUNT)), "y"])
    table = np.c_[times, np.arange(row_count) * SUBNODE_COUNT // row_count, cells]
    np.savetxt(path := directory / "log.csv", table, "%s", ",", header=header, comments="")
    return path


def measure_file_costs(row_count: int) -> dict[str, np.ndarray]:
    with tempfile.TemporaryDirectory() as directory:
        paths, columns = write_files(Path(directory), row_count), {"targets": ["y"], "subnode_by": "ue"}
        cases = {name: Data(path=str(path), keep_together=["y"], **columns) for name, path in paths.items()}
        cases["csv, leaks sought"] = Data(path=str(paths["plain.csv"]), **columns)
        cases["log, windows of 10"] = Data(
            path=str(write_log(Path(directory), row_count)), order_by="time", window=10, **columns
        )
        return {name: measure_loading_cost(settings) for name, settings in cases.items()}


def format_cost(cost_values: np.ndarray) -> str:
    return f"{cost_values[0]:5.2f} s {cost_values[1]:4.0f} MiB"


def main() -> None:
    print(
        f"CPU time and added peak memory, {FEATURE_COUNT} features: {ROW_COUNT:,} rows, {10 * ROW_COUNT:,} rows, growth"
    )
    small_costs, large_costs = measure_file_costs(ROW_COUNT), measure_file_costs(10 * ROW_COUNT)
    growth = {name: large_costs[name] / small_costs[name] for name in small_costs}
    for name, (time_growth, memory_growth) in growth.items():
        print(
            f"  {name:20}{format_cost(small_costs[name])}  {format_cost(large_costs[name])} "
            f" {time_growth:.1f}x {memory_growth:.1f}x"
        )
    print(f"  {'positioning':20}{format_cost(measure_loading_cost(load_scenario('positioning').data))}")
    if directory := os.environ.get("CELLFED_TEST_DATA"):
        settings = load_scenario("ujiindoorloc", {"data.path": str(Path(directory) / "ujiindoorloc")}).data
        print(f"  {'ujiindoorloc':20}{format_cost(measure_loading_cost(settings))}")
    if np.max(list(growth.values())) > MAX_GROWTH:
        sys.exit(f"ten times the rows cost more than {MAX_GROWTH} times as much")


if __name__ == "__main__":
    main()
