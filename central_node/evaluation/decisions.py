"""S703, S904: the type decisions that follow from test results."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from cellfed_core.config import Scenario
from cellfed_core.coordination.cells import select_switches
from cellfed_core.coordination.member import Member
from cellfed_core.protocol import pb
from cellfed_core.tracing.writer import CENTRAL_NODE_NAME, TraceWriter, get_message_fields
from central_node.evaluation.pooling import clamp_gains, list_member_neighbours, pool_result
from central_node.evaluation.type_rules import Evidence, ModelTestScope, type_rules
from central_node.link.session import Session
from central_node.rounds.delivery import DeliveryRequest


@dataclass
class SubnodeTest:
    """One subnode's test: its trigger, scope, threshold and result."""

    session: Session
    trigger: str
    scope: ModelTestScope
    threshold: float
    result: pb.TestResult | None = None

    @property
    def steps(self) -> tuple[str, str, str]:
        """The protocol step labels of the signalling, the result and the decision."""
        tests_both_models = self.session.member.individualized and self.scope.tests_global
        return ("S902", "S903", "S904") if tests_both_models else ("S702", "S702", "S703")

    @property
    def need(self) -> DeliveryRequest:
        return DeliveryRequest(
            self.session, self.scope.tests_global, self.scope.tests_personalized, self.scope.tests_candidates
        )


class OtherCells:
    """The other central nodes' part in a type decision. This base class serves a single central node."""

    async def fetch_members(self, members: Mapping[str, Member], tests: Sequence[SubnodeTest]) -> Mapping[str, Member]:
        """Return `members`, extended with the neighbours of `tests` in other cells."""
        return members

    async def grant_switches(self, priorities: Mapping[str, float], max_count: int | None) -> Collection[str]:
        """Return the ids in `priorities` that are among the `max_count` highest of all cells."""
        return select_switches(priorities, max_count)


async def decide_types(
    tests: Sequence[SubnodeTest],
    members: Mapping[str, Member],
    other_cells: OtherCells,
    scenario: Scenario,
    trace: TraceWriter,
) -> None:
    """Decide each subnode's model type from `tests`, pooling over `members` and `other_cells`; record it in `trace`.

    A subnode without a result keeps its type. Under `tests.max_switches`, the largest losses have priority.
    """
    settings, own_shares = scenario.tests, scenario.personalization.own_shares
    answered = [(test, test.result or pb.TestResult()) for test in tests if not test.session.ended.done()]
    for test, result in answered:  # This precedes the decisions, which use the neighbours' gains.
        test.session.member.candidate_gains = clamp_gains(result)[: len(own_shares)]
    members, evaluated, priorities = await other_cells.fetch_members(members, tests), [], {}
    for test, result in sorted(answered, key=lambda pair: (-_compute_urgency(*pair), pair[0].session.id)):
        member = test.session.member
        is_empty_result = all(field.name == "tested_type" for field, _ in result.ListFields())
        neighbours = list_member_neighbours(test.session.neighbours, members)
        pooled_result = pool_result(result, member, neighbours, own_shares, settings.prior_rows)
        # Tests recur, so without the standard-error margin, noise would eventually make every subnode individualized.
        margin = settings.margin + (0 if member.individualized else settings.standard_errors * pooled_result.gain_error)
        evidence = Evidence(member.individualized, pooled_result, test.threshold, margin)
        if not is_empty_result and bool(type_rules[test.scope.rule](evidence)) != member.individualized:
            priorities[member.id] = _compute_urgency(test, result)
        evaluated.append((test, result, pooled_result, margin))
    granted_ids = set(await other_cells.grant_switches(priorities, settings.max_switches))
    for test, result, pooled_result, margin in evaluated:
        member, step, previous_type = test.session.member, test.steps[2], test.session.member.type
        if member.id in granted_ids:
            member.type = "global" if member.individualized else "individualized"
        gains = list(pooled_result.candidate_gains)
        if len(gains) == len(own_shares) and all(map(math.isfinite, gains)):
            member.own_share = own_shares[gains.index(max(gains))]
        trace.record_event(
            "TypeDecision",
            step,
            CENTRAL_NODE_NAME,
            [member.id],
            rule=test.scope.rule,
            trigger=test.trigger,
            previous=previous_type,
            type=member.type,
            own_share=member.own_share,
            threshold=test.threshold,
            margin=margin,
            capped=member.id in priorities and member.id not in granted_ids,
            result=get_message_fields(result),
            pooled_gain=None if pooled_result is result else pooled_result.gain,
        )


def _compute_urgency(test: SubnodeTest, result: pb.TestResult) -> float:
    member = test.session.member
    loss = (result.individualized_loss if member.individualized else 0) or result.global_loss
    urgency = loss or member.validation_loss or 0.0
    return urgency if math.isfinite(urgency) else 0.0
