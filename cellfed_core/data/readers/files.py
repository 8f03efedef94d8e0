"""Finds data files, and opens each with the reader for its format."""

from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from cellfed_core.common.memory_limit import require_memory
from cellfed_core.config.schema.data import Data
from cellfed_core.data.readers.array_files import read_hdf5, read_matlab
from cellfed_core.data.readers.npz_table import open_npz
from cellfed_core.data.readers.sql_table import open_parquet
from cellfed_core.data.readers.table import Table, compute_natural_sort_key
from cellfed_core.data.readers.text_table import open_text_table
from cellfed_core.data.readers.workbook import open_workbook
from cellfed_core.errors import CellfedError

DATA_SUFFIXES = (".csv", ".tsv", ".csv.gz", ".tsv.gz", ".parquet", ".pq", ".npz", ".xlsx", ".mat", ".h5", ".hdf5")
# Ignored in a directory that has other tables, where they are usually notes or copies, not subnode data.
FALLBACK_SUFFIXES = (".xlsx", ".mat", ".h5", ".hdf5")
MAX_DIRECTORY_DEPTH = 6


def open_table(path: Path, settings: Data, expected: Sequence[str] = ()) -> AbstractContextManager[Table]:
    """Open `path` with the reader for its suffix. `expected` column names distinguish the header from a title."""
    if not path.is_file():
        raise CellfedError(f"the data file {path} {'is not a file' if path.exists() else 'does not exist'}")
    match path.suffix.lower():
        case ".npz":
            return open_npz(path)
        case ".parquet" | ".pq":
            return open_parquet(path, settings)
        case ".mat":
            return nullcontext(read_matlab(path))
        case ".h5" | ".hdf5":
            return nullcontext(read_hdf5(path))
        case ".xlsx":
            return open_workbook(path, settings, expected)
        case ".xls" | ".ods" | ".npy" | ".pkl" | ".json" | ".zip":
            advice = "unpack it" if path.suffix.lower() == ".zip" else "save the data as CSV, xlsx, Parquet or npz"
            raise CellfedError(f"{path}: {path.suffix} files are not read; {advice}")
    return open_text_table(path, settings, expected)


def require_directory_fits(directory: Path, files: Collection[Path]) -> None:
    """Raise CellfedError if the text `files` in `directory` exceed the available memory.

    Binary files are not counted, since their readers may load only a small part.
    """
    text_files = [path for path in files if path.suffix.lower() in (".csv", ".tsv", ".gz") and path.is_file()]
    require_memory(sum(path.stat().st_size for path in text_files), f"the {len(files):,} files in {directory}")


def get_file_stem(path: Path) -> str:
    """Return the name of `path` without its format suffix and any `.gz`."""
    return Path(path.stem).stem if path.suffix.lower() == ".gz" else path.stem


def find_data_files(directory: Path, excluded_path: Path | None = None) -> dict[str, Path]:
    """Return the data files under `directory`, except `excluded_path`, by subnode id.

    Files with the same name in several subdirectories get the subdirectory names in their ids.
    """
    paths = list_data_files(directory, excluded_path)
    if not paths:
        raise CellfedError(f"the directory {directory} has no file that ends in {', '.join(DATA_SUFFIXES)}")
    directory_counts = Counter(name for name, _ in {(get_file_stem(path), path.parent) for path in paths})
    is_one_name = len(directory_counts) == 1
    files: dict[str, Path] = {}
    for path in paths:
        parent_names = path.parent.relative_to(directory).parts if directory_counts[get_file_stem(path)] > 1 else ()
        name = "-".join(parent_names if parent_names and is_one_name else (*parent_names, get_file_stem(path)))
        if files.setdefault(name, path) != path:
            raise CellfedError(f"{files[name]} and {path.name} would both be subnode {name!r}")
    return dict(sorted(files.items(), key=lambda pair: compute_natural_sort_key(pair[0])))


def list_data_files(directory: Path, excluded_path: Path | None = None, depth: int = MAX_DIRECTORY_DEPTH) -> list[Path]:
    """List the data files in `directory` or, if it has none, in its subdirectories down to `depth`.

    Skips `excluded_path`, hidden files, spreadsheet lock files and run directories.
    """
    entries = sorted(
        path for path in directory.iterdir() if not path.name.startswith((".", "~$")) and path != excluded_path
    )
    files = [path for path in entries if path.name.lower().endswith(DATA_SUFFIXES) and not path.is_dir()]
    if files or not depth:
        return [path for path in files if path.suffix.lower() not in FALLBACK_SUFFIXES] or files
    subdirectories = [path for path in entries if path.is_dir() and not (path / "trace.jsonl").exists()]
    return [path for subdirectory in subdirectories for path in list_data_files(subdirectory, excluded_path, depth - 1)]
