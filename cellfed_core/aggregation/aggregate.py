"""What a cell contributes to a round. Aggregates merge associatively, so any number of cells is one code path."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field

import numpy as np

from cellfed_core.privacy.word_encoding import Words
from cellfed_core.protocol import pb
from cellfed_core.protocol.framing import FramedMessage
from cellfed_core.protocol.layout import Vector


@dataclass(frozen=True)
class Aggregate:
    """A set of updates: listed individually, summed as words, or averaged. The empty one is the identity of `merge`."""

    uploads: Sequence[FramedMessage] = ()
    """The LocalModelRelays that the management node has not received yet."""
    words: Words | None = None
    """The sum of the `[privacy]` terms, modulo 2^32."""
    mean: Vector | None = None
    """The mean update, weighted by rows. `header` describes it."""
    header: pb.SummedUpdate = field(default_factory=pb.SummedUpdate)
    lost: Mapping[str, str] = field(default_factory=dict)
    """Within a central node: why an accepted update was in an unusable sum, by subnode id."""

    def merge(self, other: "Aggregate") -> "Aggregate":
        """Return the aggregate of the updates in `self` and `other`."""
        words = self.words if other.words is None else other.words if self.words is None else self.words + other.words
        mean, header = (self.mean, self.header) if other.mean is None else (other.mean, other.header)
        if self.mean is not None and other.mean is not None:
            header = copy(header)
            header.samples += self.header.samples
            mean = self.mean + other.header.samples / header.samples * np.subtract(other.mean, self.mean, dtype=float)
        return Aggregate([*self.uploads, *other.uploads], words, mean, header, {**self.lost, **other.lost})

    def to_messages(self) -> list[FramedMessage]:
        """Return the messages that carry this aggregate from a cell to the coordinator."""
        messages: list[FramedMessage] = list(self.uploads)
        if (total := self.mean if self.words is None else self.words) is not None:
            body = pb.CellSum(samples=self.header.samples, update=self.header, dtype=total.dtype.name)
            messages.append(FramedMessage.from_body(body, total.view(np.uint8).data))
        return messages

    @staticmethod
    def from_messages(messages: Sequence[FramedMessage]) -> "Aggregate":
        """Merge the uploads and sums among `messages`, in order."""
        aggregate = Aggregate([message for message in messages if isinstance(message.body, pb.LocalModelRelay)])
        for message in messages:
            if isinstance(body := message.body, pb.CellSum):
                total = np.frombuffer(message.payload, body.dtype)
                is_words = total.dtype == np.uint32
                aggregate = aggregate.merge(
                    Aggregate(words=total) if is_words else Aggregate(mean=total, header=body.update)
                )
        return aggregate


class SumLostError(Exception):
    """The sum of a round's uploads is unusable, so the method does not receive it. The message is the reason."""
