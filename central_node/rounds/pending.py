"""Uploads in flight under buffered timing, and their checkpoint representation."""

import asyncio
from base64 import b64decode, b64encode
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from cellfed_core.protocol import pb
from cellfed_core.protocol.framing import FramedMessage
from cellfed_core.radio.emulator import Transmission
from cellfed_core.storage.snapshots import Snapshot
from central_node.rounds.planning import ResourceGrant
from central_node.rounds.training import TrainingResult


@dataclass
class PendingUpload:
    """An instructed subnode's upload that has not been accepted yet."""

    instruction: pb.TrainingInstruction
    grant: ResourceGrant | None = None
    downlink_free_s: float = 0.0
    """The time at which the cell's downlink finishes everything queued with this subnode's model."""
    training_result: TrainingResult | None = None
    """None until the subnode has responded, and permanently if it disconnected."""
    arrival_s: float = 0.0
    planned_arrival_s: float = 0.0
    """Under `privacy.epsilon`, the arrival on the planned clock, which does not depend on any subnode's rows."""
    exchange: asyncio.Task[None] | None = None

    @property
    def has_response(self) -> bool:
        return self.exchange is None or self.exchange.done()


def snapshot_pending_uploads(pending: Mapping[str, PendingUpload]) -> Snapshot:
    """Serialize `pending`. Subnodes that have not responded are omitted; they roll back and retrain after a restart."""
    metadata, arrays = {}, {}
    for subnode, pending_upload in pending.items():
        if pending_upload.training_result:
            upload, transmission = pending_upload.training_result
            messages = [
                b64encode(message.SerializeToString()).decode() for message in (pending_upload.instruction, upload.body)
            ]
            grant = pending_upload.grant and list(pending_upload.grant)
            metadata[subnode] = [
                *messages,
                grant,
                pending_upload.downlink_free_s,
                list(transmission),
                pending_upload.arrival_s,
                pending_upload.planned_arrival_s,
            ]
            arrays[f"pending/{subnode}"] = np.frombuffer(upload.payload, np.uint8)
    return Snapshot(metadata, arrays)


def restore_pending_uploads(snapshot: Snapshot) -> dict[str, PendingUpload]:
    """Return the pending uploads in `snapshot`, by subnode id."""
    pending = {}
    for subnode, (instruction, body, grant, downlink_free_s, transmission, *arrivals_s) in snapshot.metadata.items():
        upload_body = pb.LocalModelUpload.FromString(b64decode(body))
        upload = FramedMessage.from_body(upload_body, snapshot.arrays[f"pending/{subnode}"].data)
        pending[subnode] = PendingUpload(
            pb.TrainingInstruction.FromString(b64decode(instruction)),
            grant and ResourceGrant(*grant),
            downlink_free_s,
            TrainingResult(upload, Transmission(*transmission)),
            *arrivals_s,
        )
    return pending
