"""When a round is complete: after all uploads, or after a buffer of them.

Nguyen et al., "Federated Learning with Buffered Asynchronous Aggregation", AISTATS 2022.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from cellfed_core.config import Scenario
from cellfed_core.protocol import pb


@dataclass
class RoundTrigger:
    """Completes a round once every selected subnode has uploaded. No upload then remains in flight."""

    scenario: Scenario

    def count_required_uploads(self, member_count: int) -> int:
        """Return the number of uploads that a round among `member_count` members aims for, at least."""
        return self.scenario.federation.quorum

    def choose_arrivals(
        self, in_flight: Sequence[pb.UploadInFlight], missing_count: int, finished_rounds: int
    ) -> list[str] | None:
        """Return the subnodes in `in_flight` whose uploads to accept next, or None if the round is complete.

        `missing_count` more uploads are required. An empty list waits for a response.
        """
        return None


class BufferTrigger(RoundTrigger):
    """Completes a round after K uploads in arrival order, and those that would exceed `max_staleness` in the next."""

    def count_required_uploads(self, member_count: int) -> int:
        return compute_buffer_size(self.scenario, member_count)

    def choose_arrivals(
        self, in_flight: Sequence[pb.UploadInFlight], missing_count: int, finished_rounds: int
    ) -> list[str] | None:
        uploads = sorted(
            in_flight, key=lambda upload: (not upload.HasField("arrival_s"), upload.arrival_s, upload.subnode)
        )
        overdue_version = finished_rounds - self.scenario.federation.max_staleness
        overdue_positions = (index + 1 for index, upload in enumerate(uploads) if upload.version <= overdue_version)
        required = uploads[: max(0, missing_count, *overdue_positions)]
        return [upload.subnode for upload in required if upload.HasField("arrival_s")] if required else None


TRIGGERS: dict[str, type[RoundTrigger]] = {"synchronous": RoundTrigger, "buffered": BufferTrigger}

# The default buffer size, as a fraction of the subnodes that can train concurrently.
# Under `privacy.epsilon` it is larger, since every buffer gets the same noise.
DEFAULT_BUFFER_FRACTION, PRIVATE_BUFFER_FRACTION = 0.25, 0.5


def compute_buffer_size(scenario: Scenario, member_count: int) -> int:
    """Return the number of uploads per round for `member_count` members under `scenario`."""
    federation = scenario.federation
    fraction = PRIVATE_BUFFER_FRACTION if scenario.privacy.epsilon else DEFAULT_BUFFER_FRACTION
    return max(
        federation.buffer or math.ceil(fraction * _count_concurrent_trainers(scenario, member_count)),
        federation.quorum,
    )


def scale_test_period(scenario: Scenario) -> Scenario:
    """Return `scenario` with `tests.every` adapted to its timing and to its global rounds.

    Buffered rounds get as many tests per upload as synchronous ones, or test models would saturate the downlink.
    Only after a global round does a cell have both its model and a current global model.
    """
    federation, period = scenario.federation, scenario.tests.every
    if federation.timing == "buffered":
        count = federation.subnodes or 1
        period *= max(round(_count_concurrent_trainers(scenario, count) / compute_buffer_size(scenario, count)), 1)
    tests = scenario.tests.model_copy(update={"every": period + -period % federation.cell_rounds})
    return scenario.model_copy(update={"tests": tests})


def _count_concurrent_trainers(scenario: Scenario, member_count: int) -> int:
    block_count = (scenario.radio and scenario.radio.resource_blocks) or member_count
    return min(member_count, block_count * scenario.federation.central_nodes)
