"""The interface of an accumulator, and the one that relays each upload."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from cellfed_core.aggregation.aggregate import Aggregate
from cellfed_core.coordination.backhaul import Command
from cellfed_core.coordination.manager_client import ManagerClient
from cellfed_core.coordination.progress import Progress
from cellfed_core.protocol import pb
from central_node.link.session import Session
from central_node.rounds.training import Upload, build_relay_message


class Accumulator:
    """Receives a round's uploads in one cell."""

    min_selected = 1
    """The number of subnodes that a cell needs in order to take part in a round."""

    async def negotiate_sum(self, request: pb.SumRequest, selected: Sequence[Session]) -> pb.SumRequest:
        """Return the format of the uploads of `selected`. By default it is the coordinator's `request`."""
        return request

    def begin_round(self, request: pb.SumRequest, selected: Sequence[Session]) -> None:
        """Prepare for the uploads of `selected`, in the format of the coordinator's `request`."""

    def extend_instruction(self, instruction: pb.TrainingInstruction, session: Session) -> None:
        """Add this accumulator's parameters to the training `instruction` for `session`."""

    def count_dedicated_bytes(self, upload: Upload) -> int:
        """Return the number of bytes of `upload` that are transmitted on the subnode's dedicated resource block."""
        return upload.size

    async def add_upload(self, session: Session, upload: Upload, instruction: pb.TrainingInstruction) -> str | None:
        """Add `upload`, the response of `session` to `instruction`. Return the rejection reason, or None."""
        raise NotImplementedError

    def compute_interference_w(self) -> Mapping[int, float]:
        """Return the power that each other cell's site will receive during `close_round`, by cell index."""
        return {}

    async def close_round(self, result: pb.AggregationResult) -> Aggregate:
        """Return the aggregate, and add the rejections and update norms to `result`."""
        return Aggregate()

    def conclude_round(self, command: Command, in_flight_versions: Mapping[str, int]) -> None:
        """Commit the round that `command` concludes. `in_flight_versions` has the base of each upload in flight."""


@dataclass
class AccumulatorWrapper(Accumulator):
    """Passes the uploads to `inner`. A subclass processes its aggregate in `close_round`."""

    inner: Accumulator

    def __post_init__(self) -> None:
        self.min_selected = self.inner.min_selected

    async def negotiate_sum(self, request: pb.SumRequest, selected: Sequence[Session]) -> pb.SumRequest:
        return await self.inner.negotiate_sum(request, selected)

    def begin_round(self, request: pb.SumRequest, selected: Sequence[Session]) -> None:
        self.inner.begin_round(request, selected)

    def extend_instruction(self, instruction: pb.TrainingInstruction, session: Session) -> None:
        self.inner.extend_instruction(instruction, session)

    def count_dedicated_bytes(self, upload: Upload) -> int:
        return self.inner.count_dedicated_bytes(upload)

    async def add_upload(self, session: Session, upload: Upload, instruction: pb.TrainingInstruction) -> str | None:
        return await self.inner.add_upload(session, upload, instruction)

    def compute_interference_w(self) -> Mapping[int, float]:
        return self.inner.compute_interference_w()


@dataclass
class ListAccumulator(Accumulator):
    """Forwards each upload to the management node on arrival, so that no round's uploads are held in memory."""

    manager: ManagerClient
    progress: Progress

    async def add_upload(self, session: Session, upload: Upload, instruction: pb.TrainingInstruction) -> str | None:
        relay = build_relay_message(session.member, upload.body, instruction)
        relay.staleness = self.progress.finished_rounds - instruction.version
        await self.manager.send_message(relay, "S22", upload.payload)
        return None
