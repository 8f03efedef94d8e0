"""Explains which subnodes' models contributed to a subnode's current model."""

from itertools import islice, takewhile

from cellfed.traces.describe import describe_delivery, format_count, sort_by_weight
from cellfed.traces.explain.answer import Answer, ExplanationQuery
from cellfed.traces.filters import Filter
from cellfed.traces.records import Record, format_enum_value, parse_cell_number

MIXED_MODEL_TEXT = (
    "It mixes these subnodes' models. Among neighbours, the more similar and those with more samples weigh more."
)
SINGLE_SOURCE_TEXT = "One subnode's model went into it."
LOCAL_WEIGHTS_TEXTS = {
    "local": "The method local shares nothing.",
    "fedper": "Under fedper, its last layer is trained on its local rows and is never uploaded.",
    "fedrep": "Under fedrep, its last layer is trained on its local rows and is never uploaded.",
    "ditto": "Under ditto, it predicts with a personal model that is held near the global one.",
    "pfedme": "Under pfedme, it predicts with the personalized model that it last trained.",
    "fedproto": "Under fedproto, its weights are never uploaded; it exchanges only class prototypes.",
    "fedamp": "Under fedamp, it predicts with the model that it last trained from its mix.",
    "finetune": "Under finetune, it trains the global model on its local rows after the last round.",
}
MODEL_BUNDLE_NAMES = ("", "own")


def explain_model_sources(question: ExplanationQuery) -> list[Answer]:
    """Return an answer for each part of each bundle that the subnode in `question` was last instructed to use."""
    method = question.get_setting("federation", "method")
    local_answers = (
        [Answer("Kept", "Personalized weights.", [LOCAL_WEIGHTS_TEXTS[method]])]
        if method in LOCAL_WEIGHTS_TEXTS
        else []
    )
    deliveries = sorted(_find_deliveries(question).items(), key=lambda pair: (pair[0].startswith("Bundle"), pair[0]))
    answers = [_explain_delivery(question, topic, *entry) for topic, entry in deliveries]
    return answers + local_answers or [
        Answer("Model", "The initial model.", ["It has not used a federated model yet."])
    ]


def _find_deliveries(question: ExplanationQuery) -> dict[str, tuple[int, Record]]:
    """Return (offset, record) of the current deliveries, by topic.

    A test delivers models of both types, so the last instruction's type selects between them.
    """
    _, instruction = next(question.iter_history("TrainingInstruction"), (0, None))
    if instruction is None:
        return {}
    model_type, version = instruction["fields"].get("type"), instruction["fields"].get("version", 0)
    topics: dict[str, tuple[int, Record]] = {}
    history = question.iter_history("FederatedModelDelivery")
    for offset, delivery_record in takewhile(lambda entry: _get_model_version(entry[1]) >= version, history):
        fields, topic = delivery_record["fields"], _format_topic(delivery_record)
        is_trial = "for_test" in fields
        is_requested_model = _get_model_version(delivery_record) == version
        if is_requested_model and not is_trial and (topic not in topics or fields.get("type") == model_type):
            topics[topic] = offset, delivery_record
    return topics


def _format_topic(record: Record) -> str:
    name, part = _get_bundle_name(record), format_enum_value(record["fields"].get("header", {}).get("part", "whole"))
    if name in MODEL_BUNDLE_NAMES:
        return "Model" if part == "whole" else part.capitalize()
    return f"Bundle {name}" if part == "whole" else f"Bundle {name}, {part}"


def _get_bundle_name(record: Record) -> str:
    return str(record["fields"].get("header", {}).get("name", ""))


def _get_model_version(record: Record) -> int:
    return int(record["fields"].get("header", {}).get("version", 0))


def _explain_delivery(question: ExplanationQuery, topic: str, offset: int, delivery_record: Record) -> Answer:
    model_type, version = format_enum_value(delivery_record["fields"].get("type")), _get_model_version(delivery_record)
    verdict = f"{model_type.capitalize()}, version {version}."
    reasons = [f"It was sent in round {delivery_record['round']} by {describe_delivery(delivery_record)}."]
    bundle_name = _get_bundle_name(delivery_record)
    if bundle_name not in MODEL_BUNDLE_NAMES and bundle_name in _list_uploaded_bundles(question):
        reasons.append("Its latest upload held this bundle.")
    if model_type == "individualized":
        for record_offset, mixing in question.iter_history("Mixing"):
            if mixing["fields"].get("version") == version:
                fractions = sort_by_weight(mixing["fields"].get("weights", {}))
                source_text = MIXED_MODEL_TEXT if len(fractions) > 1 else SINGLE_SOURCE_TEXT
                return Answer(topic, verdict, [*reasons, source_text], record_offset, fractions)
        return Answer(topic, verdict, reasons, offset)
    record_offset, aggregation = _find_last_aggregation(question, offset, delivery_record)
    if aggregation is None:
        return Answer(topic, verdict, [*reasons, "No round had been aggregated yet."], offset)
    fields, round_number = aggregation["fields"], aggregation["round"]
    aggregator = question.get_setting("federation", "aggregator") or "mean"
    if aggregation["message"] == "CellsCombined":
        total = sum(fields["samples"])
        cell_rows = zip(fields["cells"], fields["samples"], strict=True)
        fractions = [(f"cell {cell}", row_count / total) for cell, row_count in cell_rows]
        reasons.append(f"It combines the models of {format_count(len(fractions), 'cell')} after round {round_number}.")
    else:
        fractions = _compute_sample_fractions(question, aggregation, _get_bundle_name(delivery_record))
        method, uploads = question.get_setting("federation", "method"), format_count(len(fractions), "upload")
        rule_text = aggregator if bundle_name in MODEL_BUNDLE_NAMES else f"the rule of the method {method}"
        if is_vote := bundle_name in MODEL_BUNDLE_NAMES and _is_majority_vote(question):
            rule_text = "a majority vote on the sign of each value, with one vote per upload"
        cell_text = "" if (cell := parse_cell_number(aggregation["source"])) is None else f" in cell {cell}"
        reasons.append(f"It aggregates round {round_number}'s {uploads}{cell_text} by {rule_text}.")
        if is_vote:
            return Answer(topic, verdict, reasons, record_offset)
    if question.get_setting("privacy", "epsilon"):
        reasons.append("Under privacy.epsilon, the updates are clipped and equally weighted, and noise is added.")
        return Answer(topic, verdict, reasons, record_offset)
    if aggregator != "mean":
        reasons.append("Of the built-in aggregators, only mean weights the uploads by their samples.")
    return Answer(topic, verdict, [*reasons, "Their shares of the samples:"], record_offset, fractions)


def _is_majority_vote(question: ExplanationQuery) -> bool:
    """Return whether the run's compressor replaces the mean by a vote. Of the sums, only a noiseless analog one can."""
    from cellfed_core.aggregation.compressors import compressors  # imported lazily: it loads NumPy

    get_setting, name = question.get_setting, question.get_setting("uplink", "compression")
    if name not in compressors.entries or not compressors[name].majority_vote or get_setting("privacy", "epsilon"):
        return False
    is_summed = get_setting("privacy", "secure_aggregation") or (get_setting("federation", "cell_rounds") or 1) > 1
    is_mean = get_setting("federation", "aggregator") in (None, "mean")
    return get_setting("uplink", "access") == "analog" or (is_mean and not is_summed)


def _find_last_aggregation(
    question: ExplanationQuery, offset: int, delivery_record: Record
) -> tuple[int, Record | None]:
    """Return (offset, record) of the last aggregation before `delivery_record`, which is at byte `offset`.

    With per-cell aggregation, it is that of the sending cell, or the combination of the cells.
    """
    aggregation_filter = Filter(messages=["Aggregation", "CellsCombined"])
    entries = question.trace_index.iter_records_backwards(delivery_record["round"], aggregation_filter)
    cell_aggregation: tuple[int, Record | None] = offset, None
    for record_offset, record in (entry for entry in entries if entry[0] < offset):
        if cell_aggregation[1] and record["round"] != cell_aggregation[1]["round"]:
            break
        if parse_cell_number(record["source"]) is None:
            return record_offset, record
        if record["source"] == delivery_record["source"]:
            cell_aggregation = record_offset, record
    return cell_aggregation


def _list_uploaded_bundles(question: ExplanationQuery) -> list[str]:
    uploads = (record for _, record in question.iter_history("LocalModelUpload") if record["step"])
    return [part.get("name") for upload in islice(uploads, 1) for part in upload["fields"].get("parts", [])]


def _compute_sample_fractions(
    question: ExplanationQuery, aggregation: Record, bundle_name: str
) -> list[tuple[str, float]]:
    """Return each uploader's fraction of the samples in `aggregation`, in descending order.

    If only some uploads contain `bundle_name`, such as those of one cluster, only those count.
    """
    sample_counts: dict[str, int] = {}
    uploaders = set()
    upload_filter = Filter(messages=["LocalModelUpload"])
    for _, upload in question.trace_index.iter_round_records(aggregation["round"], upload_filter):
        sample_counts[upload["source"]] = upload["fields"].get("sample_count") or sample_counts.get(upload["source"], 0)
        if bundle_name and any(part.get("name") == bundle_name for part in upload["fields"].get("parts", [])):
            uploaders.add(upload["source"])
    sources = [subnode_id for subnode_id in aggregation["destinations"] if subnode_id in uploaders or not uploaders]
    total = sum(sample_counts.get(subnode_id, 0) for subnode_id in sources) or 1
    return sort_by_weight({subnode_id: sample_counts.get(subnode_id, 0) / total for subnode_id in sources})
