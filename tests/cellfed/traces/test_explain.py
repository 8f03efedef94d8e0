"""Tests of `cellfed explain` on decisions small enough to verify manually."""

import pytest

from cellfed_core.errors import CellfedError
from cellfed_core.protocol import pb
from cellfed_core.tracing.writer import CENTRAL_NODE_NAME
from tests.cellfed.traces.commands import run_cli
from tests.cellfed.traces.scripted import MALICIOUS_NAMES, append_trace

# Priority (weight * age_s / time_s): a 8, b 3, c 2, d 1, e 0.5. Utility (samples * age_s): 80, 60, 200, 50, 10.
CANDIDATES = {
    "subnodes": ["a", "b", "c", "d", "e"],
    "age_s": [8.0, 6.0, 10.0, 1.0, 1.0],
    "time_s": [1.0, 2.0, 5.0, 1.0, 2.0],
    "weight": [1.0] * 5,
    "samples": [10, 10, 20, 50, 10],
}


def run_explain(run_directory, subnode, *options):
    return run_cli("explain", run_directory.path, "--subnode", subnode, *options).stdout


def create_run_with_event(tmp_path, event_name, step, subnode_ids, **fields):
    def write_records(script):
        script.record_start()
        script.trace.round = 1
        script.trace.record_event(event_name, step, CENTRAL_NODE_NAME, subnode_ids, **fields)

    return append_trace(tmp_path, CANDIDATES["subnodes"], write_records)


@pytest.mark.parametrize(
    ("policy", "subnode", "expected_phrases"),
    [
        (
            "paoi",
            "b",
            ["Selected.", "chose 3 of 5 subnodes for 3 resource blocks", "is 3: number 2 of 5", "among the first"],
        ),
        ("paoi", "d", ["Selected.", "number 4 of 5", "expected within the 2 s planned for the first ones"]),
        ("paoi", "c", ["Not selected.", "age 10 s, expected time 5 s", "stretch the round from 2 s to 5 s"]),
        ("paoi", "e", ["Not selected.", "every block went to", "not been selected before"]),
        ("efficiency", "c", ["Not selected.", "is 200: number 1 of 5", "lower the learning efficiency"]),
        ("deadline", "c", ["Not selected.", "miss the deadline of 2 s"]),
        ("deadline", "e", ["Not selected.", "expected to meet the deadline", "waited longest"]),
        ("mine", "e", ["Not selected.", "Policy mine", "10 samples"]),
    ],
)
def test_selection_is_explained_from_policy_inputs(tmp_path, policy, subnode, expected_phrases):
    run_directory = create_run_with_event(
        tmp_path, "Selection", "", ["a", "b", "d"], policy=policy, resource_blocks=3, **CANDIDATES
    )
    explanation = run_explain(run_directory, subnode)
    assert [phrase for phrase in expected_phrases if phrase not in explanation] == []


def test_explanation_distinguishes_predicted_from_actual_time(tmp_path):
    def write_records(script):
        script.record_start()
        script.trace.round = 1
        script.trace.record_event("Selection", "", CENTRAL_NODE_NAME, ["a", "c", "d"], policy="paoi", **CANDIDATES)
        for name, training_s in {"a": 1.0, "c": 4.0, "d": 6.0}.items():
            script.trace.record_event("LocalTraining", "S21", name, training_s=training_s)

    run_directory = append_trace(tmp_path, CANDIDATES["subnodes"], write_records)
    assert "it was the straggler: it finished last, after 6 s." in run_explain(run_directory, "d")
    assert "It finished after 4 s, and the round took 6 s." in run_explain(run_directory, "c")
    assert "Its rank did not select it" in run_explain(run_directory, "c")


@pytest.mark.parametrize(
    ("step", "fields", "expected_phrases"),
    [
        (
            "S703",
            {"rule": "compare", "result": {"global_loss": 2.0, "individualized_loss": 1.5, "gain": 0.25}},
            [
                "Type: Individualized.",
                "changed from global to individualized in round 1",
                "25.0% better",
                "2.0% is a tie",
            ],
        ),
        ("S703", {"rule": "threshold", "result": {"global_above": True}}, ["was above the threshold of 1.8"]),
        (
            "S1105",
            {"result": {"global_loss": 2.0, "global_above": True}},
            ["admitted as", "was 2, above the threshold"],
        ),
        ("S904", {"rule": "compare", "type": "global", "capped": True}, ["It stayed global", "max_switches"]),
    ],
)
def test_model_type_is_explained_from_test_result(tmp_path, step, fields, expected_phrases):
    decision = {"previous": "global", "type": "individualized", "threshold": 1.8, "margin": 0.02, **fields}
    explanation = run_explain(create_run_with_event(tmp_path, "TypeDecision", step, ["a"], **decision), "a")
    assert [phrase for phrase in expected_phrases if phrase not in explanation] == []


def test_tie_with_global_model_is_not_reported_as_worse(tmp_path):
    result = {"global_loss": 2.0, "individualized_loss": 2.0, "gain": 0.0}
    explanation = run_explain(
        create_run_with_event(tmp_path, "TypeDecision", "S703", ["a"], type="global", result=result), "a"
    )
    assert "It had no individualized model yet" in explanation
    assert "worse" not in explanation


def test_local_method_reports_local_model_type(run):
    run.scenario.write_text("federation.method = 'local'")
    assert "Type: Local." in run_explain(run, "s1")


def test_individualized_model_explanation_lists_mixing_weights(run):
    assert run_explain(run, "s4", "--round", "2").split("Model: ")[1].splitlines()[::3] == [
        "Individualized, version 2.",
        "    75.0%  s4",
    ]


def test_global_model_explanation_lists_previous_round_sample_fractions(run):
    explanation = run_explain(run, "s1", "--round", "3")
    assert "sent in round 3 by multicast group 7" in explanation
    assert "round 2's 4 uploads" in explanation
    assert f"{103 / 406:.1%}  s4" in explanation


def test_a_split_model_is_explained_part_by_part(tmp_path):
    def write_records(script):
        script.record_start()
        script.record_round()
        for part in (pb.PART_GLOBAL_LAYERS, pb.PART_INDIVIDUALIZED_LAYERS):
            header = pb.PartHeader(part=part, version=2)
            script.record_downlink(pb.FederatedModelDelivery(type=pb.MODEL_TYPE_GLOBAL, header=header), "S24", ["a"])
        script.record_downlink(pb.TrainingInstruction(type=pb.MODEL_TYPE_GLOBAL, version=2), "S24", ["a"])

    explanation = run_explain(append_trace(tmp_path, ["a", "b"], write_records), "a")
    assert "Global layers: Global, version 2." in explanation
    assert "Individualized layers: Global, version 2." in explanation
    assert "Model:" not in explanation


def test_evaluation_only_model_is_not_reported_as_assigned_model(run):
    def write_records(script):
        script.trace.round = 4
        for model_type in (pb.MODEL_TYPE_GLOBAL, pb.MODEL_TYPE_INDIVIDUALIZED):
            script.record_downlink(
                pb.FederatedModelDelivery(type=model_type, header=pb.PartHeader(version=4)), "S902", ["s4"]
            )
        script.record_downlink(pb.TrainingInstruction(type=pb.MODEL_TYPE_GLOBAL, version=4), "S24", ["s4"])

    assert "Model: Global, version 4." in run_explain(append_trace(run.path, [], write_records), "s4")


def test_explanation_distinguishes_absent_from_unselected_subnodes(tmp_path):
    def write_records(script):
        script.record_start()
        script.record_round()
        script.trace.record_event("Left", "", CENTRAL_NODE_NAME, [script.subnodes.pop(0)], reason="its stream failed")
        script.record_round()
        script.record_attach("late")

    run_directory = append_trace(tmp_path, ["a", "b", "c"], write_records)
    assert "It left in round 1: its stream failed." in run_explain(run_directory, "a", "--round", "2")
    assert "asked to join in round 2" in run_explain(run_directory, "late", "--round", "1")
    assert "still attaching" in run_explain(run_directory, "late", "--round", "2")


def test_malicious_names_are_escaped_in_explanations(hostile_run):
    for name in MALICIOUS_NAMES:
        lines = run_explain(hostile_run, name).split("\n")
        assert all(line.isprintable() for line in lines)
        assert "Selection: Selected." in lines


def test_unknown_subnode_or_round_error_suggests_valid_values(run):
    with pytest.raises(CellfedError, match="no subnode 's44'; did you mean 's4'"):
        run_explain(run, "s44")
    with pytest.raises(CellfedError, match="no round 9; the trace has rounds 1 to 3"):
        run_explain(run, "s1", "--round", "9")
