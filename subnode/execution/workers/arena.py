"""Memory that a process shares with its forks, through which arrays pass by offset instead of by copy."""

import mmap
import os
import weakref
from collections import defaultdict, deque

import numpy as np
import psutil

from cellfed_core.protocol.layout import Vector

Block = tuple[int, int]
"""An offset in the arena and a size, in bytes."""


class Arena:
    """A sparse mapping with one region per process. A process allocates only in its region, and reads all of them."""

    def __init__(self, region_count: int) -> None:
        self._region_size = psutil.virtual_memory().total // region_count // mmap.PAGESIZE * mmap.PAGESIZE
        descriptor = os.memfd_create("cellfed")  # unlike /dev/shm, it has no size limit and leaves no file behind
        try:
            os.ftruncate(descriptor, self._region_size * region_count)
            self._memory = mmap.mmap(descriptor, 0)
        finally:
            os.close(descriptor)
        self._address = _get_address(np.frombuffer(self._memory, np.uint8))
        self.released_blocks = [deque[Block]() for _ in range(region_count)]
        """By region, the blocks that no array of the parent process references any more."""
        self._free_offsets: dict[int, list[int]] = defaultdict(list)
        self._adopted_blocks: set[Block] = set()
        self._owner_pid, self._is_closed = os.getpid(), False
        self.select_region(0)

    def select_region(self, index: int) -> None:
        """Allocate in the unused region `index` from now on."""
        self._next_offset, self._end_offset = index * self._region_size, (index + 1) * self._region_size
        self._free_offsets.clear()

    def find_block(self, data: Vector) -> Block | None:
        """Return the position of the contiguous `data`, or None if it is outside the arena."""
        offset = _get_address(data) - self._address
        return (offset, data.nbytes) if 0 <= offset < len(self._memory) else None

    def store_bytes(self, data: Vector) -> Block | None:
        """Copy the bytes `data` into a new block, or return None if the region is full."""
        if free_offsets := self._free_offsets[size := _round_up_to_size_class(len(data))]:
            offset = free_offsets.pop()
        elif self._next_offset + size <= self._end_offset:
            offset, self._next_offset = self._next_offset, self._next_offset + size
        else:
            return None
        self.get_view((offset, len(data)))[:] = data
        return offset, len(data)

    def free_block(self, block: Block) -> None:
        """Make `block`, which this process has allocated, available again."""
        self._free_offsets[_round_up_to_size_class(block[1])].append(block[0])

    def get_view(self, block: Block) -> Vector:
        """Return the bytes of `block`."""
        return np.ndarray(block[1], np.uint8, self._memory, block[0])

    def adopt_block(self, block: Block) -> Vector:
        """Return the bytes of `block`, which is released when they and all their views are unreferenced."""
        view = self.get_view(block)
        weakref.finalize(view, self._release_block, block).atexit = False
        self._adopted_blocks.add(block)
        return view

    def close(self) -> None:
        """Return all unreferenced pages to the system, now and when their arrays are released."""
        self._is_closed, offset = True, 0
        for start, size in [*sorted(self._adopted_blocks.copy()), (len(self._memory), 0)]:
            self._discard_pages(offset, start - offset)
            offset = start + _round_up_to_size_class(size)

    def _release_block(self, block: Block) -> None:
        if os.getpid() != self._owner_pid:  # a fork has released its inherited copy of the array
            return
        self._adopted_blocks.discard(block)
        if self._is_closed:
            self._discard_pages(block[0], _round_up_to_size_class(block[1]))
        else:
            self.released_blocks[block[0] // self._region_size].append(block)

    def _discard_pages(self, offset: int, size: int) -> None:
        if size:
            self._memory.madvise(mmap.MADV_REMOVE, offset, size)


def _get_address(data: Vector) -> int:
    return int(data.__array_interface__["data"][0])


def _round_up_to_size_class(size: int) -> int:
    """Return `size` in whole pages, with four classes per doubling, so that stacks of other sizes reuse a block."""
    step = max(mmap.PAGESIZE, 1 << size.bit_length() >> 3)
    return -(-size // step) * step
