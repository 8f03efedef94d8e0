"""Allocator, garbage collector, BLAS and signal configuration for a process that runs nodes."""

import asyncio
import ctypes
import gc
import logging
import os
import platform
import signal
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from typing import Any

from threadpoolctl import threadpool_limits

LOG_FORMAT_VARIABLE = "CELLFED_LOG_FORMAT"
M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD, M_ARENA_MAX = -1, -2, -3, -8
_REUSE_ALLOCATOR_OPTIONS = {M_TRIM_THRESHOLD: 1 << 30, M_TOP_PAD: 64 << 20, M_MMAP_THRESHOLD: 32 << 20}
# The values to which glibc's dynamic thresholds converge after a program frees a large array.
_DEFAULT_ALLOCATOR_OPTIONS = {M_TRIM_THRESHOLD: 64 << 20, M_TOP_PAD: 128 << 10, M_MMAP_THRESHOLD: 32 << 20}


def _set_allocator(options: dict[int, int]) -> None:
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        for option, value in options.items():
            libc.mallopt(option, value)
        libc.malloc_trim(0)


def reuse_freed_memory() -> None:
    """Limit malloc to one arena, so that all threads reuse freed memory. Only for processes that cellfed owns."""
    _set_allocator({M_ARENA_MAX: 1})


@contextmanager
def tune_process() -> Iterator[None]:
    """Use one BLAS thread for a deterministic summation order, and collect garbage rarely, which speeds up coroutines.

    Also retain freed memory: each round reallocates the same buffers, and page faults would cost more than copying
    them.
    """
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000, 20, 20)
    _set_allocator(_REUSE_ALLOCATOR_OPTIONS)
    try:
        with threadpool_limits(1, "blas"):
            yield
    finally:
        gc.set_threshold(*thresholds)
        _set_allocator(_DEFAULT_ALLOCATOR_OPTIONS)


def run_service(main: Coroutine[Any, Any, None], log_level: int = logging.INFO) -> None:
    """Run the service coroutine `main` to completion. SIGTERM and SIGINT cancel it, so that it can close its files."""
    import uvloop

    async def run_until_signal() -> int:
        task, received_signals = asyncio.ensure_future(main), []

        def handle_signal(signal_number: int) -> None:
            received_signals.append(signal_number)
            task.cancel()

        for signal_number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(signal_number, handle_signal, signal_number)
        try:
            await task
        except asyncio.CancelledError:
            return 128 + received_signals[0]
        return 0

    logging.basicConfig(format=os.environ.get(LOG_FORMAT_VARIABLE, "%(message)s"))
    logging.getLogger("cellfed").setLevel(log_level)
    gc.freeze()
    reuse_freed_memory()
    with tune_process():
        if status := uvloop.run(run_until_signal()):
            raise SystemExit(status)
