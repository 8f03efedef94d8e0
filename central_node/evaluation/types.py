"""Hooks that assign subnode types. The round loop calls them for every method."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from cellfed_core.config import Scenario
from cellfed_core.coordination.member import Member
from cellfed_core.errors import CellfedError
from cellfed_core.protocol import pb
from cellfed_core.protocol.model_types import TypeName
from central_node.link.session import Session


@dataclass
class TypeAssigner:
    """Base implementation: assigns `initial_type` to every subnode and runs no tests."""

    scenario: Scenario
    initial_type: TypeName

    def assign_initial_type(self, member: Member) -> None:
        """Set the type and `own_share` of `member` to their initial values."""
        member.type, member.own_share = self.initial_type, self.scenario.personalization.own_share

    def assign_newcomer_type(self, member: Member, loss_is_above: bool) -> None:
        """S1105: assign a type to the newcomer `member`. `loss_is_above` is its test result for the global model."""
        self.assign_initial_type(member)

    def request_tests(self, members: Iterable[Member]) -> None:
        """Schedule an operator-requested test for each of `members`."""
        raise CellfedError(f"method {self.scenario.federation.method!r} runs no tests; `adaptive` does")

    def record_anomaly(self, member: Member) -> None:
        """Schedule a test for `member`, which reported a loss anomaly."""
        pass

    async def run_pre_training_tests(
        self, members: Sequence[Session], selected: Sequence[Session], busy: Sequence[Session] = ()
    ) -> None:
        """Run the due tests of `members` before `selected` train. `busy` members are still training and are skipped."""

    async def deliver_piggybacked_models(self) -> None:
        """Deliver the models for the tests whose results are sent with the uploads."""
        pass

    async def extend_instruction(self, instruction: pb.TrainingInstruction, session: Session) -> None:
        """Add the validation and test fields for `session` to `instruction`."""
        pass

    async def process_piggybacked_results(
        self, uploads: Mapping[str, pb.LocalModelUpload], requested: Iterable[str]
    ) -> None:
        """Decide types from the test results in `uploads`, and schedule tests for the `requested` subnode ids."""
        pass

    async def run_final_tests(self, members: Sequence[Session]) -> None:
        """Test `members` after the last round."""
        pass
