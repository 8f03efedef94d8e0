"""The coordinator's requests to individual subnodes, which their cells relay."""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from google.protobuf.message import Message

from cellfed_core.aggregation.aggregate import Aggregate
from cellfed_core.coordination.backhaul import Report
from cellfed_core.coordination.cells import Cohort
from cellfed_core.protocol import pb
from cellfed_core.protocol.framing import FramedMessage, ProtocolError


@dataclass
class SignalRelay:
    """Exchanges signals with the subnodes of `cohort`, traced under the patent label `step`."""

    run_step: Callable[..., Awaitable[dict[int, Report]]]
    cohort: Cohort
    step: str
    failures: dict[str, str] = field(default_factory=dict)
    """The reason why a subnode's session ended, by subnode id."""

    async def send_requests(
        self, requests: Mapping[str, Message], word_count: int = 0
    ) -> tuple[dict[str, Any], Aggregate]:
        """Send `requests`, by subnode id. Return the responses by subnode id, and the sum of their payloads.

        Each payload has `word_count` words. A subnode that has disconnected has no response.
        """
        signals = defaultdict[int, dict[str, bytes]](dict)
        for subnode, request in requests.items():
            signals[self.cohort[subnode]][subnode] = FramedMessage.from_body(request).header
        reports = await self.run_step(
            pb.CELL_STEP_EXCHANGE,
            fields_by_cell={cell: {"signals": cell_signals} for cell, cell_signals in signals.items()},
            label=self.step,
            sum=pb.SumRequest(word_count=word_count),
        )
        responses: dict[str, Message] = {}
        for report in reports.values():
            responses |= {subnode: parse_signal(signal) for subnode, signal in report.body.signals.items()}
            self.failures |= report.body.rejected
        messages = [message for report in reports.values() for message in report.preceding]
        return dict(sorted(responses.items())), Aggregate.from_messages(messages)

    async def request_valid_responses(
        self, requests: Mapping[str, Message], validate: Callable[[str, Any], None]
    ) -> dict[str, Any]:
        """Return the responses to `requests`. Reject a subnode if `validate` raises ProtocolError for its response."""
        (responses, _), refusals = await self.send_requests(requests), {}
        for subnode, response in list(responses.items()):
            try:
                validate(subnode, response)
            except ProtocolError as error:
                refusals[subnode] = pb.Refusal(reason=str(error))
                del responses[subnode]
        if refusals:
            await self.send_requests(refusals)
        return responses


def parse_signal(signal: bytes) -> Message:
    """Return the body of the serialized envelope `signal`."""
    return FramedMessage(pb.Envelope.FromString(signal), header=signal).body
