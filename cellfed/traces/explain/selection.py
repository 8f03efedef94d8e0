"""Explains why a subnode was or was not selected, from the recorded inputs of the policy."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from itertools import repeat, takewhile

from cellfed.traces.describe import format_count, format_number
from cellfed.traces.explain.answer import Answer, ExplanationQuery
from cellfed.traces.explain.timing import describe_training
from cellfed.traces.explain.uplink import describe_grant, describe_radio_inputs, explain_unavailability
from cellfed.traces.filters import Filter
from cellfed.traces.records import Record, list_selection_members, parse_cell_number

TOPIC = "Selection"


@dataclass(frozen=True)
class Candidate:
    """One subnode's policy inputs, as recorded in a Selection event."""

    age_s: float
    time_s: float
    weight: float
    samples: float
    selected: bool
    arrival: float


PolicyExplainer = Callable[[ExplanationQuery, Candidate, list[Candidate]], list[str]]


def explain_selection(query: ExplanationQuery) -> Answer:
    """Return the answer on the selection of the subnode and round in `query`."""
    selections = list(query.trace_index.iter_round_records(query.round, Filter(messages=["Selection"])))
    if not selections:
        return Answer(TOPIC, "No selection has been made in this round.")
    offset, record = _find_cell_selection(query, selections)
    fields, candidates = record["fields"], _parse_candidates(record)
    subject, selected = candidates.get(query.subnode), query.subnode in record["destinations"]
    verdict = "Selected." if selected else "Not selected."
    if subject is None and not selected:
        reason = explain_unavailability(query, record) or _explain_absence(query)
        return Answer(TOPIC, "Not a candidate.", [reason, *describe_training(query)], offset)
    if query.get_setting("federation", "method") == "pooled":
        return Answer(TOPIC, verdict, ["The method pooled trains one learner on all the rows."], offset)
    if rate := fields.get("sampling_rate"):
        sampling_text = f"Under differential privacy each member is drawn in secret, with a chance of {rate:.1%}."
        return Answer(TOPIC, verdict, [sampling_text, *describe_training(query)], offset)
    selected_count, block_count = len(record["destinations"]), fields.get("resource_blocks")
    policy = "Policy" if (cell := parse_cell_number(record["source"])) is None else f"In cell {cell}, policy"
    candidates_text = format_count(len(candidates) or selected_count, "subnode")
    choice = f"{policy} {fields.get('policy')} chose {selected_count} of {candidates_text}"
    reasons = [f"{choice} for {format_count(block_count, 'resource block')}." if block_count else f"{choice}."]
    if subject and (selected_count < len(candidates) or "free_blocks" in fields or "mcs" in fields):
        reasons.append(
            f"Its inputs: age {format_number(subject.age_s)} s, expected time {format_number(subject.time_s)} s, "
            f"weight {format_number(subject.weight)}, {subject.samples:.0f} samples."
        )
        reasons += describe_radio_inputs(query, record)
        explainer = _POLICY_EXPLAINERS.get(fields.get("policy"))
        reasons += explainer(query, subject, list(candidates.values())) if explainer else []
        reasons += _describe_waiting_time(query, fields.get("max_wait_rounds"))
    elif subject and query.get_setting("uplink", "access") != "analog":
        reasons += describe_grant(query, record)
    reasons += describe_training(query)
    reasons += [
        f"Its central node was lost in this round: {lost_event['fields'].get('reason')}."
        for event_offset, lost_event in query.trace_index.iter_round_records(query.round, Filter(messages=["CellLost"]))
        if event_offset > offset and lost_event["fields"]["cell"] == cell
    ]
    rejections = query.trace_index.iter_round_records(query.round, Filter([query.subnode], messages=["Rejected"]))
    reasons += [
        f"The central node left out what it sent: {rejected['fields'].get('reason')}." for _, rejected in rejections
    ]
    return Answer(TOPIC, verdict, reasons, offset)


def _find_cell_selection(query: ExplanationQuery, selections: list[tuple[int, Record]]) -> tuple[int, Record]:
    """Return the last Selection of the central node that lists the subnode as a member, or else the last of all."""
    latest = sorted({record["source"]: (offset, record) for offset, record in selections}.values())
    return next((line for line in reversed(latest) if query.subnode in list_selection_members(line[1])), latest[-1])


def _parse_candidates(record: Record) -> dict[str, Candidate]:
    columns = (record["fields"].get(key) or () for key in ("subnodes", "age_s", "time_s", "weight", "samples"))
    selected_ids, arrivals = set(record["destinations"]), record["fields"].get("arrival") or repeat(1.0)
    return {
        name: Candidate(age_s, time_s, weight, samples, name in selected_ids, arrival)
        for name, age_s, time_s, weight, samples, arrival in zip(*columns, arrivals, strict=False)
    }


def _explain_absence(query: ExplanationQuery) -> str:
    _, last_record = next(query.iter_history("Left", "JoinRequest"), (0, None))
    if last_record and last_record["message"] == "Left":
        return f"It left in round {last_record['round']}: {last_record['fields'].get('reason', 'no reason was given')}."
    return "It was still attaching. A subnode enters at the start of the round after it is ready."


def _describe_waiting_time(query: ExplanationQuery, max_wait_rounds: int | None) -> list[str]:
    previous_rounds = (
        record["round"] for _, record in query.iter_history("Selection") if record["round"] < query.round
    )
    last_selected_round = next(previous_rounds, 0)
    reasons = [
        f"It was last selected in round {last_selected_round}."
        if last_selected_round
        else "It had not been selected before."
    ]
    if max_wait_rounds := max_wait_rounds or query.get_setting("selection", "max_wait_rounds"):
        prefix = "It goes" if query.round - 1 - last_selected_round >= max_wait_rounds else "Others may go"
        reasons.append(
            f"{prefix} first whatever the policy, after {format_count(max_wait_rounds, 'round')} of waiting."
        )
    return reasons


def _explain_round_robin(*_: object) -> list[str]:
    return ["Blocks go in turn to those who have waited longest."]


def _explain_all(query: ExplanationQuery, subject: Candidate, candidates: list[Candidate]) -> list[str]:
    return [] if all(candidate.selected for candidate in candidates) else _explain_round_robin()


def _explain_random(*_: object) -> list[str]:
    return ["The draw is uniform, and depends only on the seed and the round."]


def _explain_deadline(query: ExplanationQuery, subject: Candidate, candidates: list[Candidate]) -> list[str]:
    times_s = [candidate.time_s for candidate in candidates]
    deadline_s = max(query.get_setting("selection", "deadline_s") or statistics.median(times_s), min(times_s))
    if subject.time_s > deadline_s:
        return [f"It was expected to miss the deadline of {format_number(deadline_s)} s."]
    round_robin_reasons = [] if subject.selected else _explain_round_robin()
    return [f"It was expected to meet the deadline of {format_number(deadline_s)} s.", *round_robin_reasons]


def _explain_paoi(_: ExplanationQuery, subject: Candidate, candidates: list[Candidate]) -> list[str]:
    def compute_priority(candidate: Candidate) -> float:
        return candidate.weight * candidate.age_s * candidate.arrival / candidate.time_s

    ranking = sorted(candidates, key=compute_priority, reverse=True)
    index = next(index for index, candidate in enumerate(ranking) if candidate is subject)
    formula = f"weight x age{_format_arrival_factor(candidates)} / time"
    rank_text = (
        f"Its priority, {formula}, is {format_number(compute_priority(subject))}: number {index + 1} of {len(ranking)}."
    )
    if all(candidate.selected for candidate in ranking[: index + 1]):
        return [
            rank_text,
            "It is among the first in that ranking, whose expected times set the round's planned length.",
        ]
    leading_candidates = takewhile(lambda candidate: candidate.selected, ranking)
    planned_s = max((candidate.time_s for candidate in leading_candidates), default=0)
    if subject.selected and subject.time_s <= planned_s:
        return [
            rank_text,
            f"It was added as it was expected within the {format_number(planned_s)} s planned for the first ones.",
        ]
    if subject.selected:
        return [
            rank_text,
            "Its rank did not select it: a limit on waiting, or the quorum, changed this round's choice.",
        ]
    return [
        rank_text,
        _explain_exclusion(subject, candidates, "leave more weighted age", "a higher priority or weighted age"),
    ]


def _explain_efficiency(query: ExplanationQuery, subject: Candidate, candidates: list[Candidate]) -> list[str]:
    is_age_weighted = query.get_setting("selection", "age_weighted") is not False

    def compute_utility(candidate: Candidate) -> float:
        age_factor = candidate.weight * candidate.age_s if is_age_weighted else 1.0
        return (candidate.samples or 1.0) * candidate.arrival * age_factor

    rank = 1 + sum(compute_utility(candidate) > compute_utility(subject) for candidate in candidates)
    formula = ("samples x weight x age" if is_age_weighted else "its samples") + _format_arrival_factor(candidates)
    rank_text = (
        f"Its worth, {formula}, is {format_number(compute_utility(subject))}: number {rank} of {len(candidates)}."
    )
    if subject.selected:
        planned_s = _compute_planned_duration_s(candidates)
        return [rank_text, f"It was expected within the {format_number(planned_s)} s planned for the round."]
    if query.get_setting("selection", "solver") == "genetic":
        return [rank_text, "It is not in the best set that the genetic solver found."]
    return [rank_text, _explain_exclusion(subject, candidates, "lower the learning efficiency", "at least its worth")]


def _format_arrival_factor(candidates: list[Candidate]) -> str:
    return " x chance of arrival" * any(candidate.arrival < 1 for candidate in candidates)


def _build_matching_explainer(objective: str) -> PolicyExplainer:
    return lambda *_: [f"Subnodes and blocks were matched for {objective}."]


def _explain_exclusion(subject: Candidate, candidates: list[Candidate], cost_text: str, criterion_text: str) -> str:
    if subject.time_s > (duration_s := _compute_planned_duration_s(candidates)):
        extension_text = f"from {format_number(duration_s)} s to {format_number(subject.time_s)} s"
        return f"Waiting for it was expected to stretch the round {extension_text} and {cost_text}."
    return (
        f"It was expected within the planned {format_number(duration_s)} s, "
        f"but every block went to a subnode with {criterion_text}."
    )


def _compute_planned_duration_s(candidates: list[Candidate]) -> float:
    return max(candidate.time_s for candidate in candidates if candidate.selected)


_POLICY_EXPLAINERS: dict[str, PolicyExplainer] = {
    "all": _explain_all,
    "random": _explain_random,
    "deadline": _explain_deadline,
    "paoi": _explain_paoi,
    "efficiency": _explain_efficiency,
    "best_channel": _build_matching_explainer("the largest sum of log(1 + SINR)"),
    "proportional_fair": _build_matching_explainer("the highest rates relative to each subnode's running mean"),
    "update_aware": _build_matching_explainer("the longest last updates that arrive; whoever has none yet goes first"),
    "joint": _build_matching_explainer("the most samples that arrive, within the limits on time and energy"),
}
