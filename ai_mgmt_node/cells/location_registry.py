"""The management node's member registry, which is the authority on each member's serving cell."""

import asyncio
from collections import Counter
from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain

from cellfed_core.common.seeds import derive_seed
from cellfed_core.config import Scenario
from cellfed_core.coordination.member import (
    INVITED_IDENTITY,
    RECLAIM_TIMEOUT_S,
    Member,
    compute_census,
    find_id_error,
    has_left_permanently,
)
from cellfed_core.coordination.progress import Progress
from cellfed_core.coordination.revocations import Revocations
from cellfed_core.errors import JoinRejectedError, suggest_choice
from cellfed_core.protocol import pb
from cellfed_core.radio.measurement import find_best_cells
from cellfed_core.radio.network import RadioNetwork
from cellfed_core.security.invitations import Invitation

# Seconds that a new subnode's assignment outlives its last stream, since the cell may still report it as a member.
ASSIGNMENT_TTL_S = 60.0


@dataclass
class _CellAssignment:
    """The cell that a subnode was last directed to."""

    cell: int | None
    updated_at: float
    is_redirected: bool
    """Whether the subnode was redirected and is reconnecting, in which case its shard stays reserved."""


@dataclass
class LocationRegistry:
    """Tracks all members, their serving cells and the shard leases."""

    run_id: str
    scenario: Scenario
    members: dict[str, Member]
    shards: Mapping[str, int]
    """Each shard id with its index in the leasing order."""
    supervised: Container[str]
    network: RadioNetwork | None
    revocations: Revocations
    progress: Progress
    orphans: set[str] = field(default_factory=set)
    """Ids of the members that no central node serves."""

    def __post_init__(self) -> None:
        self.orphans |= self.members.keys()
        for member in self.members.values():  # a checkpoint may predate a revocation
            if member.identity != INVITED_IDENTITY and self.revocations.is_revoked(member.id, self.run_id, None):
                member.absent_since = member.absent_since or self.progress.round
        self._assignments: dict[str, _CellAssignment] = {}
        self._streams: dict[str, Counter[int]] = {}
        self._time = asyncio.get_running_loop().time
        self._claim_deadline = self._time() + RECLAIM_TIMEOUT_S * bool(self.members)

    @property
    def active(self) -> Container[str]:
        return self

    def __contains__(self, subnode_id: object) -> bool:
        member = self.members.get(str(subnode_id))
        return member is not None and member.absent_since is None and subnode_id not in self.orphans

    def list_active_members(self) -> list[Member]:
        """Return the members that are neither absent nor orphaned."""
        return [
            member for member in self.members.values() if member.absent_since is None and member.id not in self.orphans
        ]

    def compute_active_census(self) -> pb.Census:
        return compute_census(self.list_active_members(), self.scenario.privacy)

    def update_members(self, cell: int, members: Iterable[Member]) -> None:
        """Store the records of `members` reported by `cell`. Only the serving cell may change a record."""
        for member in members:
            existing_member = self.members.get(member.id)
            if existing_member is None or (existing_member.cell == cell and member.id not in self.orphans):
                self.members[member.id] = member

    def move_member(self, member: Member, cell: int) -> None:
        """Make `cell` the serving cell of `member`."""
        member.cell, self.members[member.id] = cell, member
        self.orphans.discard(member.id)

    def reserve_shard(self, subnode_id: str, cell: int) -> None:
        """Keep the shard of `subnode_id` from being leased for up to RECLAIM_TIMEOUT_S, while it connects to `cell`."""
        self._assignments[subnode_id] = _CellAssignment(cell, self._time(), is_redirected=True)

    def mark_cell_lost(self, cell: int) -> None:
        """Mark the members of `cell` as orphans, and discard its assignments and streams."""
        self._claim_deadline = self._time() + RECLAIM_TIMEOUT_S
        self.orphans |= {member.id for member in self.members.values() if member.cell == cell}
        self._assignments = {
            subnode_id: assignment for subnode_id, assignment in self._assignments.items() if assignment.cell != cell
        }
        for subnode_id in [subnode_id for subnode_id, cells in self._streams.items() if cell in cells]:
            self.end_streams(subnode_id, cell, self._streams[subnode_id][cell])

    def select_best_cells(self, subnode_ids: Sequence[str], live_cells: Collection[int], elapsed_s: float) -> list[int]:
        """Return the best of `live_cells` for each of `subnode_ids` at `elapsed_s`.

        Without a radio, cells are assigned round-robin, and the next live cell replaces an offline one.
        """
        cell_count = self.scenario.federation.central_nodes
        if self.network:
            return find_best_cells(
                self.network, subnode_ids, elapsed_s, [cell for cell in range(cell_count) if cell not in live_cells]
            )
        default_cells = (
            self.shards.get(subnode_id, derive_seed(self.scenario.seed, "cell", subnode_id))
            for subnode_id in subnode_ids
        )
        return [min(live_cells, key=lambda cell: (cell - default_cell) % cell_count) for default_cell in default_cells]

    def find_serving_cell(self, subnode_id: str, live_cells: Collection[int]) -> int | None:
        """Return the cell of `subnode_id` among `live_cells`, or None for a member that awaits re-establishment."""
        if member := self.members.get(subnode_id):
            return None if subnode_id in self.orphans or member.cell not in live_cells else member.cell
        if (assignment := self._assignments.get(subnode_id)) and assignment.cell in live_cells:
            return assignment.cell
        # A scripted subnode is assigned by its position at time 0, regardless of when its process connects.
        is_scripted = any(event.subnode == subnode_id for event in self.scenario.events)
        (cell,) = self.select_best_cells([subnode_id], live_cells, 0.0 if is_scripted else self.progress.planned_s)
        return cell

    def handle_camping_request(
        self, request: pb.CampingRequest, requesting_cell: int, live_cells: Mapping[int, str]
    ) -> pb.CampingAnswer:
        """Assign an id and a cell for `request`, which `requesting_cell` forwarded.

        `live_cells` maps cells to addresses. The serving cell authenticates the subnode.
        """
        if not (request.subnode or request.private_data) and self._time() < self._claim_deadline:
            return pb.CampingAnswer()  # after a restart or a lost cell, subnodes with an id have priority
        if not (subnode_id := request.subnode or self._find_free_shard(request)):
            return pb.CampingAnswer()
        self._validate_camping_request(subnode_id, request)
        cell = self.find_serving_cell(subnode_id, live_cells)
        self._assignments[subnode_id] = _CellAssignment(cell, self._time(), is_redirected=cell != requesting_cell)
        if cell == requesting_cell:
            self._streams.setdefault(subnode_id, Counter())[cell] += 1
        return pb.CampingAnswer(
            subnode=subnode_id,
            cell=cell,
            address="" if cell is None else live_cells[cell],
            is_member=subnode_id in self.members,
            supervised=subnode_id in self.supervised,
        )

    def end_streams(self, subnode_id: str, cell: int, stream_count: int = 1) -> None:
        """Record that `stream_count` streams of `subnode_id` to `cell` have ended."""
        if remaining_streams := self._streams.pop(subnode_id, Counter()) - Counter({cell: stream_count}):
            self._streams[subnode_id] = remaining_streams
        if (assignment := self._assignments.get(subnode_id)) and not assignment.is_redirected:
            assignment.updated_at = self._time()

    def evict_expired_assignments(self) -> None:
        """Discard assignments older than ASSIGNMENT_TTL_S, except those of connected non-members."""
        cutoff_time = self._time() - ASSIGNMENT_TTL_S
        self._assignments = {
            subnode_id: assignment
            for subnode_id, assignment in self._assignments.items()
            if assignment.updated_at > cutoff_time or (subnode_id in self._streams and subnode_id not in self.members)
        }

    def _validate_camping_request(self, subnode_id: str, request: pb.CampingRequest) -> None:
        invitation = Invitation(subnode_id, None, request.invited_at) if request.HasField("invited_at") else None
        limit = self.scenario.limits.subnodes
        if error_message := find_id_error(subnode_id):
            raise JoinRejectedError(error_message)
        if self.revocations.is_revoked(subnode_id, self.run_id, invitation):
            raise JoinRejectedError(f"the id {subnode_id!r} has been revoked")
        if not request.private_data and subnode_id not in self.shards:
            raise JoinRejectedError(
                f"the data has no subnode {subnode_id!r}; {suggest_choice(subnode_id, self.shards)}"
            )
        may_be_full = subnode_id not in self.members and len(self.members) + len(self._streams) >= limit
        if may_be_full and len({subnode_id, *self.members, *self._streams}) > limit:
            raise JoinRejectedError(f"the run already has {limit} subnodes, which is limits.subnodes")

    def _find_free_shard(self, request: pb.CampingRequest) -> str:
        """Return a free shard, preferring one previously leased to this identity; "" if only reserved shards remain."""
        if request.private_data:
            raise JoinRejectedError("a subnode with a private data file needs an id")
        previous_shards = (
            member.id
            for member in self.members.values()
            if member.identity in ("", request.identity) and not member.private_data
        )
        has_reservation = False
        for shard in chain(previous_shards, (shard for shard in self.shards if shard not in self.members)):
            assignment = self._assignments.get(shard)
            is_reserved = (
                assignment is not None
                and assignment.is_redirected
                and self._time() < assignment.updated_at + RECLAIM_TIMEOUT_S
            )
            is_leased, has_reservation = is_reserved or shard in self._streams, has_reservation or is_reserved
            is_revoked = self.revocations.is_revoked(shard, self.run_id, None)
            if not (is_leased or is_revoked or has_left_permanently(self.scenario.events, shard, self.progress.round)):
                return shard
        if has_reservation:
            return ""
        cause = f"all {len(self.shards)} shards are leased" if self.shards else "the scenario has no data.path"
        raise JoinRejectedError(f"{cause}; provide a file with --data")
