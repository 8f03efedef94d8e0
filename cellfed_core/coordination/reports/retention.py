"""Bounds the trace and the per-round reports of a run that does not end."""

import shutil
from collections.abc import Callable
from pathlib import Path

import orjson

from cellfed_core.common.portability import rename_with_retry
from cellfed_core.storage.run_directory import RunDirectory, read_complete_lines, write_atomically

# Of the expired records with these names, the latest for each subnode is retained, since it describes current state.
STATE_RECORDS = frozenset(
    (
        *("JoinRequest", "ResourceConfiguration", "DataProfile", "GroupNumber", "Admission", "CellJoined"),
        *("TypeDecision", "Handover", "Moved", "Left", "Returned", "DriftReport", "ActivationReport"),
    )
)
# An idle run writes checks without finishing rounds, so the trace also has a size limit.
MAX_TRACE_BYTES = 256 << 20


def trim_trace(path: Path, first_round: int, max_bytes: int) -> None:
    """Remove the records before `first_round`, and more if needed to retain about `max_bytes`.

    The first record and the latest STATE_RECORDS remain. The file is replaced atomically, so it must not be open.
    """
    temporary_path, first_offset = path.with_name(f".{path.name}.partial"), path.stat().st_size - max_bytes
    with path.open("rb") as source, temporary_path.open("wb") as destination:
        destination.write(source.readline())
        state_lines, line = dict[object, bytes](), b""
        while line := source.readline():
            record = orjson.loads(line)
            if record["round"] >= first_round and source.tell() > first_offset:
                break
            if record["message"] in STATE_RECORDS:
                key = record["message"], record["source"], *record["destinations"], record["fields"].get("cell")
                state_lines.pop(key, None)
                state_lines[key] = line
        destination.writelines([*state_lines.values(), line])
        shutil.copyfileobj(source, destination)
    rename_with_retry(temporary_path, path)


def trim_reports(directory: RunDirectory, is_retained: Callable[[int], bool]) -> None:
    """Remove the rows of rounds.csv and measurements.jsonl in `directory` for whose round `is_retained` is False."""
    header, *rows = read_complete_lines(directory.rounds)
    rows = [row for row in rows if is_retained(int(row.partition(b",")[0]))]
    records = [line for line in read_complete_lines(directory.measurements) if is_retained(orjson.loads(line)["round"])]
    for path, lines in ((directory.rounds, [header, *rows]), (directory.measurements, records)):
        write_atomically(path, b"".join(line + b"\n" for line in lines))
