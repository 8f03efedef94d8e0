"""Explains a subnode's model type from its last TypeDecision and the test result in it."""

from typing import Any

from cellfed.traces.describe import format_number
from cellfed.traces.explain.answer import Answer, ExplanationQuery
from cellfed.traces.records import TYPE_ASSIGNING_MESSAGES, Record, format_enum_value, get_assigned_type

TOPIC = "Type"
ADMISSION_STEP = "S1105"
RULE_DESCRIPTIONS = {
    "compare": "the lower loss wins, and a tie goes to the global model",
    "threshold": "a loss above the threshold switches the type",
    "compare_then_threshold": "individualized only if that model wins and the global loss is above the threshold",
    "threshold_then_compare": "individualized only if that model is within the threshold and wins",
    "global_only": "individualized if the global model's loss is above the threshold",
    "own_only": "global if the individualized model's loss is above the threshold",
}


def explain_type(question: ExplanationQuery) -> Answer:
    """Return the model type of the subnode in `question`, with the reasons for it."""
    method = question.get_setting("federation", "method") or "adaptive"
    is_tested = _is_tested_method(method)
    for offset, record in question.iter_history("TypeDecision") if is_tested else ():
        return Answer(TOPIC, _format_verdict(record), _list_reasons(record), offset)
    reason = "No test has decided it yet." if is_tested else f"The method {method} fixes every type."
    for offset, record in question.iter_history(*TYPE_ASSIGNING_MESSAGES):
        if get_assigned_type(record):
            return Answer(TOPIC, _format_verdict(record), [reason], offset)
    return Answer(TOPIC, "It has not been told a type yet.", [reason])


def _is_tested_method(method: str) -> bool:
    # Imported lazily, since loading the methods would slow down the viewer's startup.
    from cellfed_core.methods.method import TestedMethod
    from cellfed_core.methods.registry import methods

    return method not in methods.entries or issubclass(methods[method], TestedMethod)


def _format_verdict(record: Record) -> str:
    return f"{format_enum_value(record['fields'].get('type', 'global')).capitalize()}."


def _list_reasons(record: Record) -> list[str]:
    fields = record["fields"]
    previous_type, new_type = format_enum_value(fields.get("previous") or ""), format_enum_value(fields.get("type"))
    if record["step"] == ADMISSION_STEP:
        reasons = [
            f"It was admitted as {new_type} in round {record['round']} ({ADMISSION_STEP}).",
            "A newcomer is individualized if the global model's loss on its rows is above the threshold.",
        ]
    else:
        change = (
            f"It stayed {new_type}" if previous_type == new_type else f"It changed from {previous_type} to {new_type}"
        )
        rule = fields.get("rule")
        reasons = [
            f"{change} in round {record['round']} ({record['step']}), after a test (trigger: {fields.get('trigger')}).",
            f"Rule {rule}: {RULE_DESCRIPTIONS[rule]}." if rule in RULE_DESCRIPTIONS else f"Rule {rule} decided.",
        ]
        reasons += _describe_overruling(fields, new_type)
        if fields.get("trigger") == "final" and previous_type != new_type:
            reasons.insert(1, f"That test followed the last round, in which it still trained as {previous_type}.")
    uses_threshold = record["step"] == ADMISSION_STEP or fields.get("rule") != "compare"
    reasons += _describe_test_result(fields, uses_threshold=uses_threshold)
    if fields.get("capped"):
        reasons.append("It would have switched, but tests.max_switches let only larger losses do so.")
    elif new_type == "individualized" and fields.get("own_share") is not None:
        reasons.append(f"Its local model's fraction of its mix is {fields['own_share']:.0%}.")
    return reasons


def _describe_overruling(fields: dict[str, Any], new_type: str) -> list[str]:
    """Say so if the subnode's own losses favour another type than `new_type`, and the pooled gain decided."""
    gain, pooled_gain = (fields.get("result") or {}).get("gain"), fields.get("pooled_gain")
    if gain is None or pooled_gain is None or "compare" not in str(fields.get("rule")):
        return []
    margin = fields.get("margin") or 0
    own_winner, pooled_winner = ("individualized" if value > margin else "global" for value in (gain, pooled_gain))
    if own_winner == new_type or pooled_winner != new_type:
        return []
    return [f"Its own losses favoured the {own_winner} model, but the pooled gain overruled them."]


def _describe_test_result(fields: dict[str, Any], uses_threshold: bool) -> list[str]:
    result, threshold = fields.get("result") or {}, format_number(fields.get("threshold"))
    reasons = []
    # Before any upload is mixed into a trial model, it equals the global model and has the same loss on every row.
    is_same_model = result.get("gain") == 0 and not result.get("gain_error")
    for model in ("global",) if is_same_model else ("global", "individualized"):
        phrases = [format_number(result[f"{model}_loss"])] if f"{model}_loss" in result else []
        if f"{model}_above" in result and (uses_threshold or not phrases):
            phrases.append(f"{'above' if result[f'{model}_above'] else 'within'} the threshold of {threshold}")
        reasons += [f"The {model} model's validation loss was {', '.join(phrases)}."] if phrases else []
    if is_same_model:
        reasons.append("It had no individualized model yet that differed from the global one.")
    elif result.get("gain") is not None:
        gain, standard_error = result["gain"], result.get("gain_error") or 0
        reasons.append(
            f"The individualized model was {abs(gain):.1%} {'better' if gain > 0 else 'worse'} "
            f"(standard error {standard_error:.1%}); a gain of up to {fields.get('margin') or 0:.1%} is a tie."
        )
    if (pooled_gain := fields.get("pooled_gain")) is not None:
        reasons.append(f"What counted is its gain pooled with those of similar subnodes: {pooled_gain:.1%}.")
    return reasons or ["Its result held no loss: it stayed silent, or it has no validation rows."]
