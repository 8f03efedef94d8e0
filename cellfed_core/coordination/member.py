"""The central node's record of a subnode."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import orjson

from cellfed_core.config.schema.federation import Event
from cellfed_core.config.schema.privacy import Privacy
from cellfed_core.protocol import pb
from cellfed_core.protocol.model_types import TypeName
from cellfed_core.storage.run_directory import encode_file_name
from cellfed_core.tracing.writer import MANAGER_NODE_NAME, is_central


@dataclass(slots=True)
class Member:
    """A subnode that has been admitted to the run. The field names are keys in the checkpoint."""

    # Set during the join.
    id: str
    credential: str
    """The SHA-256 of the credential in the subnode's last JoinRequest."""
    private_data: bool
    cell: int = 0
    group: int = 1
    variant: str = ""
    surroundings: str = ""
    identity: str = ""
    """The SHA-256 of the subnode's persistent secret. Empty until a member from format version 1 rejoins."""
    training_rows: int = 0
    validation_rows: int = 0
    test_rows: int = 0

    # Set by the evaluation.
    type: TypeName = "global"
    own_share: float = 1.0
    test_due: str = ""
    """The trigger of a pending test, or "" if none is pending."""
    piggybacked_test: tuple[str, float, dict[str, float]] | None = None
    """The trigger, threshold and neighbours of the test whose result comes with the upload, possibly rounds later."""
    has_untested_move: bool = False
    """True if a scripted move has not triggered a test yet. The subnode's flag is lost with its session."""
    candidate_gains: list[float] = field(default_factory=list)
    selected_when_tested: int | None = None
    """The value of `rounds_selected` at the last test, which also produced `candidate_gains`."""

    # Set from the subnode's latest responses.
    validation_loss: float | None = None
    validation_metric: float | None = None
    is_validation_undefined: bool = False
    """True if the metric is undefined on the validation rows, so that `stopping.target` ignores this member."""
    metrics: dict[str, float] = field(default_factory=dict)
    logged_metrics: dict[str, float] = field(default_factory=dict)
    """The figures that the method logged for the last upload."""
    global_metric: float | None = None
    """The global model's metric on the subnode's test rows."""
    measured_s: float | None = None
    """The measured duration of the subnode's last round, which replaces the radio's estimate."""
    downlink_load: float = 1.0
    compute_load: float = 1.0
    uplink_load: float = 1.0
    """The three loads are the last round's costs, as multiples of one model or of the instructed step count."""
    state_since: int = 0
    """The first round in which the subnode stored local state; 0 if it is stateless."""
    is_newcomer: bool = False
    """True if the subnode attached during training and has not uploaded yet."""

    # Set when the upload of a round or of a catch-up is accepted.
    age_s: float = 1.0
    last_round: int = 0
    last_upload_round: int = 0
    """The round of the last accepted upload, which later messages acknowledge."""
    last_upload_staleness: int | None = None
    """With buffered timing, the number of rounds from that upload's instruction to its arrival; None if unknown."""
    rounds_selected: int = 0
    update_norm: float | None = None
    served_bps: float = 0.0
    """The running mean of the rate of accepted uploads."""
    energy_j: float = 0.0
    """The cumulative energy that the subnode has consumed in the rounds."""

    is_fine_tuned: bool = False
    """True if the subnode trained between the last round and its final measurement."""

    # Set by monitoring. MonitoringRequest describes the periods.
    has_new_rows: bool = False
    period: int = 0
    trained_period: int = 0
    drift_period: int = 0
    first_period: int = 0
    offered_version: int = 0
    """The last version that the subnode received as a candidate after its training ended."""

    keeps_versions: bool = False
    """True if the subnode takes part in publications and rollbacks."""

    # Set from the subnode's ActivationReports.
    activation_count: int = 0
    reported_version: int = 0
    compared_global_version: int | None = None
    global_is_better: bool = False
    has_left_pin: bool = False
    """True if the subnode's model failed after the last rollback."""

    # Set at a handover.
    held_against: int | None = None
    """The strongest cell at the time of an operator-ordered handover. Reports of that cell are ignored."""

    # Set by the member registry.
    absent_since: int | None = None

    @property
    def individualized(self) -> bool:
        return self.type == "individualized"

    def record_activation(self, report: pb.ActivationReport) -> None:
        """Record the decision in `report`. `activation_count` counts those that call for a new version."""
        fallbacks = pb.ACTIVATION_OUTCOME_FALLBACK_TO_GLOBAL, pb.ACTIVATION_OUTCOME_FALLBACK_TO_EARLIER
        if report.outcome in (*fallbacks, pb.ACTIVATION_OUTCOME_ACTIVATED) or report.global_is_better:
            self.activation_count, self.reported_version = self.activation_count + 1, report.version
        if report.HasField("global_is_better"):
            self.compared_global_version, self.global_is_better = report.version, report.global_is_better
        if report.outcome in (*fallbacks, pb.ACTIVATION_OUTCOME_NO_FALLBACK):
            self.has_left_pin = True
        elif report.outcome in (pb.ACTIVATION_OUTCOME_ROLLED_BACK, pb.ACTIVATION_OUTCOME_VERSION_MISSING):
            self.has_left_pin = False

    def get_state_round(self, is_buffered: bool) -> int:
        """Return the round under which the subnode saved the state of its last accepted upload; 0 if none or unknown.

        `is_buffered` is True if the run uses buffered timing.
        """
        if is_buffered and self.last_upload_staleness is None:
            return 0
        instruction_round = self.last_upload_round - (self.last_upload_staleness or 0)
        return instruction_round if 0 < self.state_since <= instruction_round else 0


MAX_ID_LENGTH = 64
# An encoded id is part of file names, which are limited to 255 bytes.
MAX_ENCODED_ID_LENGTH = 220
INVITED_IDENTITY = "invited"
"""The identity of a member that authenticates with a personal invitation."""
# After a restart or a broken stream, an id is reserved for its previous subnode for this duration.
RECLAIM_TIMEOUT_S = 2.0


def find_id_error(subnode_id: str) -> str | None:
    """Return an error message if `subnode_id` is too long or reserved for a service, and None if it is valid."""
    if len(subnode_id) > MAX_ID_LENGTH:
        return f"the id {subnode_id[:MAX_ID_LENGTH]!r} is too long; the limit is {MAX_ID_LENGTH} characters"
    if (encoded_length := len(encode_file_name(subnode_id))) > MAX_ENCODED_ID_LENGTH:
        return (
            f"the id {subnode_id!r} is too long; percent-encoded for a file name it has {encoded_length} characters, "
            f"and the limit is {MAX_ENCODED_ID_LENGTH}"
        )
    return (
        f"the id {subnode_id!r} belongs to a service"
        if is_central(subnode_id) or subnode_id == MANAGER_NODE_NAME
        else None
    )


def compute_census(members: Sequence[Member], privacy: Privacy) -> pb.Census:
    """Return the number of `members`, of the individualized ones, and of their training rows."""
    if privacy.epsilon:  # Subnodes learn the census, so it must not depend on their rows.
        return pb.Census(members=len(members))
    individualized_count = sample_count = 0
    for member in members:  # a single pass, since a large member list exceeds the CPU cache
        individualized_count += member.type == "individualized"
        sample_count += member.training_rows
    return pb.Census(members=len(members), individualized=individualized_count, samples=sample_count)


def compute_median_loss(members: Sequence[Member], privacy: Privacy) -> float | None:
    """Return the median validation loss of `members`, or None if none has reported one or `privacy` hides it."""
    losses = [loss for member in members if (loss := member.validation_loss) is not None]
    return float(np.median(losses)) if losses and not privacy.epsilon else None


# After a restart, training continues without members that do not reconnect within this time.
RECONNECT_TIMEOUT_S = 20.0
# The run fails if a subnode that it launched does not reconnect within this time.
SUPERVISED_RECONNECT_TIMEOUT_S = 120.0


def serialize_member(member: Member) -> bytes:
    """Return `member` as one JSON line."""
    return orjson.dumps(member, option=orjson.OPT_APPEND_NEWLINE)


def deserialize_member(context: bytes) -> Member:
    """Parse a member record from the JSON line `context`."""
    member = Member(**orjson.loads(context))
    if None in member.metrics.values():  # JSON writes NaN as null
        member.metrics = {name: math.nan if value is None else value for name, value in member.metrics.items()}
    return member


def deserialize_members(contexts: memoryview) -> Iterable[Member]:
    """Parse one member record from each line of `contexts`."""
    return map(deserialize_member, bytes(contexts).splitlines())


def has_left_permanently(events: Sequence[Event], subnode: str, round: int) -> bool:
    """Return True if `subnode` has left by `round` and has no later attach in `events`."""
    past_actions, future_actions = split_membership_actions(events, subnode, round)
    return past_actions[-1:] == ["leave"] and "attach" not in future_actions


def split_membership_actions(events: Sequence[Event], subnode: str, round: int) -> tuple[list[str], list[str]]:
    """Return the attach and leave actions of `subnode` in `events`: those up to `round`, and those after it."""
    subnode_events = [event for event in events if event.subnode == subnode and event.action != "move"]
    subnode_events.sort(key=lambda event: event.round)
    past_count = sum(event.round <= round for event in subnode_events)
    return [event.action for event in subnode_events[:past_count]], [
        event.action for event in subnode_events[past_count:]
    ]
