"""S702, S902, S903: test scheduling and test signalling.

central node                          subnode
    | --- FederatedModelDelivery ------> |   the models to test
    | --- TestSignalling --------------> |
    | <-- TestResult ------------------- |   or piggybacked on the next upload
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from cellfed_core.coordination.member import Member
from cellfed_core.coordination.progress import Progress
from cellfed_core.coordination.variants.registry import VariantRegistry
from cellfed_core.protocol import pb
from cellfed_core.tracing.writer import TraceWriter
from central_node.evaluation.decisions import OtherCells, SubnodeTest, decide_types
from central_node.evaluation.thresholds import compute_threshold, scale_loss
from central_node.evaluation.type_rules import get_test_scope
from central_node.evaluation.types import TypeAssigner
from central_node.link.session import Session, filter_connected, run_in_batches
from central_node.membership.member_registry import MemberRegistry
from central_node.rounds.delivery import ModelDelivery
from central_node.rounds.instructions import get_loss_name

# Tests with these triggers run immediately instead of when the subnode is next selected.
URGENT_TRIGGERS = ("anomaly", "operator")
RESULT_FORMS = {
    "losses": pb.RESULT_FORM_LOSSES,
    "flag": pb.RESULT_FORM_FLAG,
    "winner": pb.RESULT_FORM_WINNER,
    "silent": pb.RESULT_FORM_SILENT,
}


@dataclass
class TestDrivenTypeAssigner(TypeAssigner):
    """Assigns each subnode's type from test results, for adaptive methods."""

    registry: MemberRegistry
    variants: VariantRegistry
    delivery: ModelDelivery
    progress: Progress
    trace: TraceWriter
    other_cells: OtherCells

    def __post_init__(self) -> None:
        self._piggybacked_tests: dict[str, SubnodeTest] = {}
        self._median_loss: float | None = None

    def assign_newcomer_type(self, member: Member, loss_is_above: bool) -> None:
        self.assign_initial_type(member)
        is_individualized = loss_is_above and self.variants[member.variant].can_be_individualized
        member.type = "individualized" if is_individualized else "global"

    def request_tests(self, members: Iterable[Member]) -> None:
        for member in members:
            member.test_due = "operator"

    def record_anomaly(self, member: Member) -> None:
        member.test_due = "anomaly"

    async def run_pre_training_tests(
        self, members: Sequence[Session], selected: Sequence[Session], busy: Sequence[Session] = ()
    ) -> None:
        """Run the due standalone tests, and retain those whose results are piggybacked on the uploads."""
        self._median_loss = self.registry.compute_active_median_loss()
        if trigger := self._get_scheduled_trigger():
            for session in (*members, *busy):
                session.member.test_due = session.member.test_due or trigger
        selected_ids = {session.id for session in selected}
        due = (session for session in members if session.member.test_due)
        tests = self._pop_due_tests(
            [session for session in due if session.member.test_due in URGENT_TRIGGERS or session.id in selected_ids]
        )
        self._piggybacked_tests = {test.session.id: test for test in tests if self._is_piggybacked(test)}
        await self._run_tests([test for test in tests if test.session.id not in self._piggybacked_tests])

    async def deliver_piggybacked_models(self) -> None:
        await self.delivery.deliver_models([test.need for test in self._piggybacked_tests.values()], "S702")

    async def extend_instruction(self, instruction: pb.TrainingInstruction, session: Session) -> None:
        settings, loss = self.scenario.tests, session.member.validation_loss
        instruction.validate = True
        if settings.anomaly_factor and loss is not None:
            reference_loss = loss if self._median_loss is None else max(loss, self._median_loss)
            instruction.anomaly_threshold = scale_loss(reference_loss, settings.anomaly_factor)
            if session.member.has_untested_move:
                session.member.has_untested_move = False
                self.record_anomaly(session.member)
        test = self._piggybacked_tests.get(session.id)
        session.member.piggybacked_test = (test.trigger, test.threshold, session.neighbours) if test else None
        if test is None:
            return
        signalling = self._build_test_signalling(test)
        if test.trigger == "configured":
            instruction.test_threshold = test.threshold
            instruction.test_global = signalling.test_global
            instruction.test_individualized = signalling.test_individualized
            if session.knows_test_period:
                return
            session.knows_test_period, signalling.period = True, settings.every
        else:
            signalling.deferred = True
        await session.send(signalling, test.steps[0], self.progress.round)

    async def process_piggybacked_results(
        self, uploads: Mapping[str, pb.LocalModelUpload], requested: Iterable[str]
    ) -> None:
        completed_tests = []
        for subnode, upload in uploads.items():
            if (session := self.registry.active.get(subnode)) and (test := session.member.piggybacked_test):
                (trigger, threshold, session.neighbours), session.member.piggybacked_test = test, None
                scope = get_test_scope(self.scenario.tests.rule, session.member.individualized)
                completed_tests.append(SubnodeTest(session, trigger, scope, threshold, upload.test_result))
        # Either all cells exchange their results or none does, so the condition must not depend on `uploads`.
        is_shared = self.scenario.tests.configured or self.scenario.tests.result == "silent"
        other_cells = self.other_cells if is_shared else OtherCells()
        await decide_types(completed_tests, self.registry.members, other_cells, self.scenario, self.trace)
        for member in map(self.registry.members.__getitem__, requested):
            member.test_due = member.test_due or "management"

    async def run_final_tests(self, members: Sequence[Session]) -> None:
        if self.scenario.tests.every:
            self._median_loss = self.registry.compute_active_median_loss()
            for session in members:
                session.member.test_due = "final"
            await self._run_tests(self._pop_due_tests(members))

    def _get_scheduled_trigger(self) -> str:
        settings, finished_rounds = self.scenario.tests, self.progress.finished_rounds
        if finished_rounds and self.progress.round in settings.rounds:
            return "listed"
        if finished_rounds and settings.every and finished_rounds % settings.every == 0:
            return "configured" if settings.configured else "periodic"
        return ""

    def _pop_due_tests(self, sessions: Sequence[Session]) -> list[SubnodeTest]:
        settings, tests = self.scenario.tests, []
        threshold = compute_threshold(settings.threshold, settings.threshold_factor, self._median_loss)
        for session in sessions:
            member = session.member
            if member.test_due == "periodic" and not self._has_trained_enough(member):
                continue
            if member.test_due:
                member.selected_when_tested = member.rounds_selected
            if member.test_due and member.validation_rows and self.variants[member.variant].can_be_individualized:
                tests.append(
                    SubnodeTest(
                        session, member.test_due, get_test_scope(settings.rule, member.individualized), threshold
                    )
                )
            member.test_due = ""
        return tests

    def _has_trained_enough(self, member: Member) -> bool:
        """Return True if `member` was selected often enough since its last test to justify unicasting trial models."""
        settings, selections_at_last_test = self.scenario.tests, member.selected_when_tested
        required_rounds = min(
            settings.min_rounds, settings.every, settings.every if selections_at_last_test is not None else 1
        )
        return member.rounds_selected - (selections_at_last_test or 0) >= required_rounds

    def _is_piggybacked(self, test: SubnodeTest) -> bool:
        """Return True if the result of `test` is sent with the upload.

        A silent subnode sends no TestResult, so only its upload shows that no result will arrive.
        """
        return test.trigger == "configured" or (
            self.scenario.tests.result == "silent" and test.trigger not in URGENT_TRIGGERS
        )

    async def _run_tests(self, tests: Sequence[SubnodeTest]) -> None:
        staged_tests = [test for test in tests if test.scope.personalized_first]
        for test in staged_tests:
            test.scope = test.scope._replace(tests_global=False)
        await self._exchange_test_messages(tests)
        passed_tests = [
            test for test in staged_tests if test.result is not None and not test.result.individualized_above
        ]
        for test in passed_tests:
            test.scope = test.scope._replace(tests_global=True)
        await self._exchange_test_messages(passed_tests)
        await decide_types(tests, self.registry.members, self.other_cells, self.scenario, self.trace)

    async def _exchange_test_messages(self, tests: Sequence[SubnodeTest]) -> None:
        tests_by_subnode = {test.session.id: test for test in tests}
        for step in ("S702", "S902"):
            await self.delivery.deliver_models([test.need for test in tests if test.steps[0] == step], step)

        async def request_test_result(session: Session) -> None:
            test, round = tests_by_subnode[session.id], self.progress.round
            response = await session.send_request(
                self._build_test_signalling(test), test.steps[0], round, pb.TestResult, test.steps[1]
            )
            test.result = response.body

        await run_in_batches(filter_connected(test.session for test in tests), request_test_result)

    def _build_test_signalling(self, test: SubnodeTest) -> pb.TestSignalling:
        scope, settings = test.scope, self.scenario.tests
        compares_models = scope.tests_global and (scope.tests_personalized or scope.tests_candidates)
        return pb.TestSignalling(
            test_global=scope.tests_global,
            test_individualized=scope.tests_personalized or scope.tests_candidates,
            own_shares=self.scenario.personalization.own_shares if scope.tests_candidates else (),
            loss=get_loss_name(self.scenario),
            threshold=test.threshold,
            # The "winner" form requires two models; fall back to "flag" for a single model.
            form=RESULT_FORMS["flag" if settings.result == "winner" and not compares_models else settings.result],
            margin=settings.margin,
            trigger=test.trigger,
            version=self.progress.finished_rounds,
            acknowledged_round=test.session.member.last_upload_round,
        )
