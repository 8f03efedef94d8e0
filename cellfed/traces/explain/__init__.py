"""Explains a subnode's selection, model type, serving cell and mixing weights from the trace."""

from collections.abc import Iterator

from cellfed.traces.explain.activation import explain_activation
from cellfed.traces.explain.answer import Answer, ExplanationQuery
from cellfed.traces.explain.cell import explain_cell
from cellfed.traces.explain.model import explain_model_sources
from cellfed.traces.explain.monitoring import describe_idleness, explain_monitoring
from cellfed.traces.explain.selection import explain_selection
from cellfed.traces.explain.type import explain_type
from cellfed.traces.reader import list_attackers, read_run_settings
from cellfed.traces.trace_index import TraceIndex
from cellfed_core.errors import CellfedError, escape_unprintable, suggest_choice

__all__ = ["Answer", "explain_subnode", "format_explanation", "read_run_settings"]

MAX_LISTED_WEIGHTS = 17


def explain_subnode(trace_index: TraceIndex, subnode_id: str, round_number: int) -> list[Answer]:
    """Return one answer per topic for `subnode_id` in `round_number`, from the trace in `trace_index`."""
    if subnode_id not in trace_index.join_rounds:
        raise CellfedError(
            f"the trace has no subnode {subnode_id!r}; {suggest_choice(subnode_id, trace_index.subnodes)}"
        )
    if trace_index.join_rounds[subnode_id] > round_number:
        return [
            Answer("Selection", f"Not yet a member: it asked to join in round {trace_index.join_rounds[subnode_id]}.")
        ]
    question = ExplanationQuery(trace_index, read_run_settings(trace_index.run_directory), subnode_id, round_number)
    return [
        describe_idleness(question) or explain_selection(question),
        *explain_monitoring(question),
        explain_type(question),
        *explain_cell(question),
        *explain_activation(question),
        *explain_model_sources(question),
        *_explain_attack(question),
    ]


def _explain_attack(query: ExplanationQuery) -> list[Answer]:
    if query.subnode not in list_attackers(query.settings):
        return []
    kind = query.get_setting("attack", "kind")
    return [Answer("Attack", "Attacker.", [f"It runs the attack {kind}, so it is not measured and is in no mean."])]


def format_explanation(subnode_id: str, round_number: int, answers: list[Answer]) -> Iterator[str]:
    """Return the printable lines of the `answers` for `subnode_id` in `round_number`."""
    lines = [f"Subnode {subnode_id} in round {round_number}"]
    for answer in answers:
        lines += ["", f"{answer.topic}: {answer.verdict}", *(f"  {reason}" for reason in answer.reasons)]
        lines += [f"  {weight:7.1%}  {name}" for name, weight in answer.shares[:MAX_LISTED_WEIGHTS]]
        if remaining := answer.shares[MAX_LISTED_WEIGHTS:]:
            lines.append(f"  {sum(weight for _, weight in remaining):7.1%}  {len(remaining)} more")
    return map(escape_unprintable, lines)
