"""The pickled messages between a process and its forks. Large arrays go through the arena, and learners by `id`."""

import io
import pickle
from collections.abc import Callable, Iterable
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from cellfed_core.protocol import pb
from cellfed_core.protocol.layout import Vector
from subnode.execution.cohort import ForkableLearner
from subnode.execution.stacking.optimizer_rows import OptimizerMatrices, OptimizerRow
from subnode.execution.workers.arena import Arena, Block

# Copying a smaller array through the socket costs less than tracking a block.
MIN_SHARED_BYTES = 1 << 14


class Message(NamedTuple):
    """A pickle, and the blocks of its out-of-band arrays."""

    data: bytes
    blocks: list[Block]


class MessageEncoder:
    """Encodes messages. Each array outside `arena` is copied there once, for all messages of this encoder."""

    def __init__(self, arena: Arena, copies_all: bool = False) -> None:
        """With `copies_all`, every array gets a new block, so that the receiver can adopt it."""
        self._arena, self._copies_all = arena, copies_all
        self._copies: dict[tuple[int, int], tuple[Block, Vector]] = {}
        self._sends_whole: dict[OptimizerMatrices, bool] = {}

    def encode_value(self, value: Any, learner_types: Iterable[type] = ()) -> Message:
        """Return the message for `value`, which may refer to instances of `learner_types`."""
        file, blocks = io.BytesIO(), list[Block]()

        def is_in_band(buffer: pickle.PickleBuffer) -> bool:
            if (data := buffer.raw()).nbytes < MIN_SHARED_BYTES:
                return True
            if block := self._share_bytes(np.frombuffer(data, np.uint8)):
                blocks.append(block)
            return not block

        pickler = pickle.Pickler(file, 5, buffer_callback=is_in_band)
        pickler.dispatch_table = (
            _REDUCERS | {OptimizerRow: self._reduce_row} | dict.fromkeys(learner_types, _reduce_learner)
        )
        pickler.dump(value)
        return Message(file.getvalue(), blocks)

    def free_copies(self) -> None:
        """Free the blocks of the copied arrays, after every receiver has finished with them."""
        while self._copies:
            self._arena.free_block(self._copies.popitem()[1][0])

    def _reduce_row(self, row: OptimizerRow) -> tuple[Any, ...]:
        """Send `row` alone if its matrices would have to be copied for it."""
        if row.source not in self._sends_whole:
            matrix = max(row.source.matrices.values(), key=np.size, default=np.empty(0))
            is_cheap = matrix.nbytes < MIN_SHARED_BYTES or bool(self._arena.find_block(matrix))
            self._sends_whole[row.source] = self._copies_all or is_cheap
        return row.__reduce__() if self._sends_whole[row.source] else (dict, (dict(row),))

    def _share_bytes(self, data: Vector) -> Block | None:
        if self._copies_all:
            return self._arena.store_bytes(data)
        if block := self._arena.find_block(data):
            return block
        key = data.__array_interface__["data"][0], len(data)
        if key not in self._copies and (block := self._arena.store_bytes(data)):
            self._copies[key] = block, data  # retaining `data` prevents reuse of its address
        return self._copies[key][0] if key in self._copies else None


def decode_message(message: Message, get_bytes: Callable[[Block], Vector]) -> Any:
    """Return the value of `message`, whose arrays are views of `get_bytes(block)`."""
    return pickle.loads(message.data, buffers=map(get_bytes, message.blocks))


def _reduce_learner(learner: ForkableLearner) -> tuple[Any, ...]:
    return _get_learner, (id(learner),)


def _get_learner(learner_id: int) -> ForkableLearner:
    return ForkableLearner.instances[learner_id]


def _parse_parameters(data: bytes) -> pb.TrainingParameters:
    return pb.TrainingParameters.FromString(data)


_REDUCERS: dict[type, Callable[[Any], Any]] = {
    pb.TrainingParameters: lambda parameters: (_parse_parameters, (parameters.SerializeToString(),)),
    MappingProxyType: lambda mapping: (dict, (dict(mapping),)),
}
