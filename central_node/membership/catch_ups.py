"""Persists the catch-up of a scripted newcomer, which is not a member yet and so is absent from the checkpoint.

The inputs are saved rather than the upload, which may not exist at the next checkpoint. A resumed run repeats the
training from them, with the same result.
"""

from base64 import b64decode, b64encode
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cellfed_core.coordination.progress import Progress
from cellfed_core.protocol import pb
from cellfed_core.protocol.framing import FramedMessage
from cellfed_core.protocol.model_types import TypeName
from cellfed_core.storage.run_directory import encode_file_name
from cellfed_core.storage.snapshots import Snapshot, SnapshotStore


@dataclass
class CatchUpJob:
    """The inputs of a newcomer's catch-up training."""

    variant: str
    type: TypeName
    own_share: float
    due_s: float
    """The planned time at which a scripted newcomer enters the rounds."""
    instruction: pb.TrainingInstruction
    deliveries: list[FramedMessage[pb.FederatedModelDelivery]]
    """The global model of `instruction.version`."""


@dataclass
class CatchUpStore:
    """Stores one catch-up job per subnode under `directory`."""

    directory: Path
    progress: Progress

    def save_job(self, subnode: str, job: CatchUpJob) -> None:
        """Durably save `job` for `subnode`."""
        messages = (job.instruction, *(delivery.body for delivery in job.deliveries))
        metadata = {
            "start_round": self.progress.round,
            "end_round": None,
            "fields": [job.variant, job.type, job.own_share, job.due_s],
            "messages": [b64encode(message.SerializeToString()).decode() for message in messages],
        }
        payloads = (np.frombuffer(delivery.payload, np.uint8) for delivery in job.deliveries)
        arrays = {str(index): payload for index, payload in enumerate(payloads)}
        self._open_snapshots(subnode).save_snapshot(0, Snapshot(metadata, arrays), durable=True)

    def record_end(self, subnode: str) -> None:
        """Record that `subnode` entered or left in this round. Retain the job, since the checkpoint may be older."""
        snapshots = self._open_snapshots(subnode)
        if (snapshot := snapshots.load_snapshot(0)) and self.progress.round <= (
            snapshot.metadata["end_round"] or float("inf")
        ):
            snapshot.metadata["end_round"] = self.progress.round
            snapshots.save_snapshot(0, snapshot, durable=True)

    def load_unfinished_job(self, subnode: str) -> CatchUpJob | None:
        """Return the job of `subnode` that was in progress at the end of the last finished round, or None."""
        if not (snapshot := self._open_snapshots(subnode).load_snapshot(0)):
            return None
        metadata, arrays, _ = snapshot
        if not metadata["start_round"] <= self.progress.finished_rounds < (metadata["end_round"] or float("inf")):
            return None
        encoded_instruction, *bodies = map(b64decode, metadata["messages"])
        instruction = pb.TrainingInstruction.FromString(encoded_instruction)
        deliveries = [
            FramedMessage.from_body(
                pb.FederatedModelDelivery.FromString(body), arrays[str(index)].data, instruction.version + 1
            )
            for index, body in enumerate(bodies)
        ]
        variant, model_type, own_share, due_s = metadata["fields"]
        return CatchUpJob(variant, model_type, own_share, due_s, instruction, deliveries)

    def _open_snapshots(self, subnode: str) -> SnapshotStore:
        return SnapshotStore(self.directory / encode_file_name(f"subnode-{subnode}"))
