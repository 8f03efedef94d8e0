"""Both ends of the stream between a central node and the management node.

For each step, the management node sends the input messages and the command, then awaits the central node's output
messages and its report. The central node may send a request at any time, which is answered immediately.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

from cellfed_core.config import Scenario
from cellfed_core.protocol import pb
from cellfed_core.protocol.codec import decode, encode, split_payload
from cellfed_core.protocol.framing import BodyType, FramedMessage, join_payloads
from cellfed_core.protocol.layout import Layout, Vectors

# A report contains a round's trace, whose size is not bounded by the model size limit.
MAX_REPORT_BYTES = 1 << 30

FinalMessage = TypeVar("FinalMessage", pb.CellCommand, pb.CellReport)


@dataclass
class MessageBatch(Generic[FinalMessage]):
    """A command or a report, with the messages that preceded it."""

    body: FinalMessage
    payload: memoryview
    preceding: list[FramedMessage]

    def get_messages(self, message_type: type[BodyType]) -> list[FramedMessage[BodyType]]:
        """Return the preceding messages whose body is a `message_type`."""
        matching = (message for message in self.preceding if isinstance(message.body, message_type))
        return [message.expect_body_type(message_type) for message in matching]

    def get_bodies(self, message_type: type[BodyType]) -> list[BodyType]:
        """Return the bodies of the preceding messages of `message_type`."""
        return [message.body for message in self.get_messages(message_type)]


Command = MessageBatch[pb.CellCommand]
Report = MessageBatch[pb.CellReport]


def compute_backhaul_delay_s(scenario: Scenario, bits: float) -> float:
    """Return the seconds `bits` of backhaul traffic add to a round in `scenario`: round trip plus transfer time."""
    return 2 * scenario.backhaul.delay_s + bits / scenario.backhaul.rate_bps if scenario.radio and bits else 0.0


def encode_model(layout: Layout, model: Vectors) -> tuple[list[pb.PartHeader], memoryview]:
    """Encode `model` with `layout`, uncompressed; return the part headers and the payload."""
    parts = [encode(layout[part], pb.UploadForm(part=part), vector) for part, vector in sorted(model.items())]
    return [part.header for part in parts], join_payloads([part.data for part in parts])


def decode_model(layout: Layout, headers: Iterable[pb.PartHeader], payload: memoryview) -> Vectors:
    """Decode the model in `headers` and `payload` with `layout`."""
    return {
        encoded_part.header.part: decode(layout[encoded_part.header.part], encoded_part)
        for encoded_part in split_payload(list(headers), payload)
    }


REESTABLISHMENT = "reestablishment"
# Maximum wait for a subnode to connect to its target, like 3GPP timer T304. A late subnode joins a later round.
ARRIVAL_TIMEOUT_S = 2.0
ARRIVAL_TIMEOUT_REASON = "it did not arrive in its new cell"
