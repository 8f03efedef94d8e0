"""The client for the management node, which computes the federated models."""

import asyncio
import logging
from collections.abc import Awaitable, Sequence
from typing import Any, TypeVar

import numpy as np
from google.protobuf.message import Message

from cellfed_core.aggregation.aggregate import Aggregate
from cellfed_core.errors import CellfedError
from cellfed_core.protocol import pb
from cellfed_core.protocol.codec import EncodedPart, decode
from cellfed_core.protocol.framing import NO_PAYLOAD, BodyType, FramedMessage
from cellfed_core.protocol.layout import Layout, Vectors
from cellfed_core.tracing.writer import CENTRAL_NODE_NAME, MANAGER_NODE_NAME, TraceWriter
from cellfed_core.transport.link import Link, LinkClosedError, LinkFactory

log = logging.getLogger("cellfed")
RECONNECT_INTERVAL_S = 0.1
Response = TypeVar("Response")
Deliveries = tuple[pb.DeliveryPlan, list[FramedMessage[pb.FederatedModelDelivery]]]


class ManagerDisconnectedError(Exception):
    """The management node disconnected. Its state for the unfinished round is lost, so the round is replayed."""


class ManagerRefusalError(CellfedError):
    """The management node responded with a Refusal."""


class ManagerClient:
    """Sends requests to the management node, one at a time."""

    def __init__(self, link: Link, trace: TraceWriter, is_relay: bool) -> None:
        """If `is_relay` is False (direct topology), `link` is in-process and no message is traced."""
        self.name = MANAGER_NODE_NAME if is_relay else CENTRAL_NODE_NAME
        self._link, self._trace, self._is_relay = link, trace, is_relay
        self._request_lock = asyncio.Lock()
        self.is_disconnected = False

    async def send_message(self, body: Message, step: str | None, payload: memoryview = NO_PAYLOAD) -> None:
        """Send `body` and `payload` without awaiting a response, traced under the patent label `step` unless None."""
        message = FramedMessage.from_body(body, payload)
        if self._is_relay and step is not None:
            self._trace.record_message(body, message.size, step, CENTRAL_NODE_NAME, (MANAGER_NODE_NAME,))
        try:
            await self._link.send(message)
        except LinkClosedError:
            self.is_disconnected = True
            raise ManagerDisconnectedError from None

    async def send_aggregate(self, aggregate: Aggregate) -> None:
        """S22: send the uploads of `aggregate`, and its mean if it has one."""
        for upload in aggregate.uploads:
            await self._link.send(upload)
        if aggregate.mean is not None:
            await self.send_message(aggregate.header, "S22", np.asarray(aggregate.mean, "<f8").view(np.uint8).data)

    async def send_request(
        self, body: Message, step: str, response_type: type[BodyType], payload: memoryview = NO_PAYLOAD
    ) -> BodyType:
        """Send `body` and `payload`, and return the response of `response_type`. `step` labels the trace entries."""

        async def exchange_messages() -> BodyType:
            async with self._request_lock:
                await self.send_message(body, step, payload)
                return (await self._receive_response(step, response_type)).body

        return await run_shielded(exchange_messages())

    async def fetch_deliveries(self, recipients: Sequence[pb.Recipient], census: pb.Census) -> Deliveries:
        """S23: return the delivery plan and model messages for `recipients`, given the membership `census`."""

        async def exchange_messages() -> Deliveries:
            async with self._request_lock:
                await self.send_message(pb.ModelRequest(recipients=recipients, census=census), "S23")
                plan = (await self._receive_response("S23", pb.DeliveryPlan)).body
                owners = ("" if route.multicast else recipients[route.recipients[0]].subnode for route in plan.routes)
                return plan, [await self._receive_response("S23", pb.FederatedModelDelivery, owner) for owner in owners]

        plan, deliveries = await run_shielded(exchange_messages())
        for mixture in plan.mixtures:
            weights = dict(sorted(mixture.weights.items()))
            self._trace.record_event("Mixing", "S23", self.name, [mixture.owner], version=plan.version, weights=weights)
        return plan, deliveries

    async def fetch_global_model(self, variant: str, layout: Layout, is_traced: bool = True) -> Vectors:
        """Return the uncompressed global model of `variant`, decoded with `layout`, for evaluation or publication."""
        step = "" if is_traced else None

        async def exchange_messages() -> list[FramedMessage[pb.FederatedModelDelivery]]:
            async with self._request_lock:
                await self.send_message(pb.ModelRequest(scored_variant=variant), step)
                plan = (await self._receive_response(step, pb.DeliveryPlan)).body
                return [await self._receive_response(step, pb.FederatedModelDelivery) for _ in plan.routes]

        messages = await run_shielded(exchange_messages())
        parts = [EncodedPart(message.body.header, message.payload) for message in messages]
        return {part.header.part: decode(layout[part.header.part], part) for part in parts}

    def close(self) -> None:
        self._link.close()

    async def _receive_response(
        self, step: str | None, response_type: type[BodyType], owner: str = ""
    ) -> FramedMessage[BodyType]:
        try:
            message = await self._link.receive_message()
        except LinkClosedError:
            self.is_disconnected = True
            raise ManagerDisconnectedError from None
        if self._is_relay and step is not None:
            trace_fields: dict[str, Any] = {"owner": owner} if owner else {}
            self._trace.record_message(
                message.body, message.size, step, MANAGER_NODE_NAME, (CENTRAL_NODE_NAME,), **trace_fields
            )
        if isinstance(message.body, pb.Refusal):
            raise ManagerRefusalError(message.body.reason)
        return message.expect_body_type(response_type)


async def connect_to_manager(connect: LinkFactory) -> Link:
    """Call `connect` until it succeeds, and return the link."""
    attempt_count = 0
    while True:
        try:
            return await connect()
        except LinkClosedError as error:
            if (attempt_count := attempt_count + 1) == 30:
                log.warning("waiting for the AI model management node: %s", error)
            await asyncio.sleep(RECONNECT_INTERVAL_S)


async def run_shielded(exchange: Awaitable[Response]) -> Response:
    """Await `exchange`, shielded from cancellation, so that its responses cannot reach the next caller."""
    task = asyncio.ensure_future(exchange)
    task.add_done_callback(lambda finished_task: finished_task.cancelled() or finished_task.exception())
    return await asyncio.shield(task)
