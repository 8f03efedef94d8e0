"""Rejects data that cannot fit in memory, from its dimensions and before it is allocated."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

import psutil

from cellfed_core.errors import CellfedError

# Splitting and scaling copy the rows, so the other half of the memory is reserved for them.
MAX_DATA_FRACTION = 0.5
MIN_VALUE_BYTES = 4
# A row's target, subnode, split and sort index.
ROW_OVERHEAD_BYTES = 32
CGROUP_LIMIT_FILE = Path("/sys/fs/cgroup/memory.max")
_reserved_bytes = ContextVar("reserved_bytes", default=0)


def get_memory_limit() -> int:
    """Return the least of the physical memory and, on Linux, the address-space and container limits, in bytes."""
    limits = [psutil.virtual_memory().total]
    if sys.platform == "linux":
        limits.append(psutil.Process().rlimit(psutil.RLIMIT_AS)[0])
        with suppress(OSError, ValueError):  # no cgroup v2, or "max"
            limits.append(int(CGROUP_LIMIT_FILE.read_text(encoding="ascii")))
    return min(limit for limit in limits if limit > 0)


def estimate_data_bytes(row_count: int, value_count: int, value_bytes: int = MIN_VALUE_BYTES) -> int:
    """Return the size of `value_count` loaded values in `row_count` rows. Narrow types are loaded as float32."""
    return row_count * ROW_OVERHEAD_BYTES + value_count * max(value_bytes, MIN_VALUE_BYTES)


@contextmanager
def reserve_memory(byte_count: int) -> Iterator[None]:
    """Count `byte_count` bytes of data that is already loaded in every `require_memory` call in this context."""
    token = _reserved_bytes.set(_reserved_bytes.get() + byte_count)
    try:
        yield
    finally:
        _reserved_bytes.reset(token)


def require_memory(byte_count: int, subject: str, remedy: str = "use fewer rows or columns") -> None:
    """Raise CellfedError if `byte_count` exceeds MAX_DATA_FRACTION of the memory limit."""
    if reserved_bytes := _reserved_bytes.get():
        byte_count, subject = byte_count + reserved_bytes, f"{subject.rstrip(',')}, with the files read before it,"
    if byte_count > MAX_DATA_FRACTION * (limit := get_memory_limit()):
        raise CellfedError(
            f"{subject} would take at least {byte_count / 1e9:,.1f} GB, "
            f"over {MAX_DATA_FRACTION:.0%} of the {limit / 1e9:,.1f} GB of memory; {remedy}"
        )
