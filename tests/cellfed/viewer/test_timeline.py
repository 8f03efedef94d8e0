"""The timeline, `explain`, the report and rounds.csv agree for every timing, access, loss, privacy and cell setting.

Reproduce a case with `-k seed7x`. The captured output has the drawn settings.
"""

import json
import random
import re

import pytest

import cellfed
from cellfed.traces.describe import format_count, format_number
from cellfed.traces.explain import explain_subnode
from cellfed.viewer.report import render_report
from cellfed.viewer.run_view import RunView
from cellfed_core.data.datasets import generators

ROUND_COUNT = 6
BASE_SETTINGS = {
    "rounds": ROUND_COUNT,
    "federation.subnodes": 6,
    "model.hidden": [4],
    "data.generated.rows": 40,
    "training.iterations": 2,
}
ENDED_OUTCOMES = ("aggregated", "lost", "rejected", "arrived")
TOLERANCE_S = 1e-5
DEFAULT_SEEDS, THOROUGH_SEED_COUNT = (1,), 10


@pytest.fixture(autouse=True)
def limit_shard_count(monkeypatch):
    monkeypatch.setattr(generators, "MAX_SHARDS", 16)  # Each start validates the id of every shard.


def draw_settings(rng):
    settings = BASE_SETTINGS | {"seed": rng.randrange(1000)}
    settings["federation.method"] = rng.choice(["adaptive", "fedavg", "finetune", "ditto"])
    leave = {"round": rng.randint(2, ROUND_COUNT), "subnode": "ue-002", "action": "leave"}
    attach = {"round": rng.randint(2, ROUND_COUNT), "subnode": "ue-007", "action": "attach"}
    features = [
        (0.5, {"federation.timing": "buffered", "federation.buffer": rng.choice([1, 2, 3])}),
        (0.2, {"federation.max_staleness": 2}),
        (0.3, {"uplink.access": "analog"}),
        (0.3, {"privacy.secure_aggregation": True}),
        (0.2, {"privacy.epsilon": 50}),
        (0.3, {"federation.central_nodes": 2, "federation.cell_rounds": rng.choice([1, 2])}),
        (0.2, {"federation.quorum": 2}),
        (0.4, {"events": rng.sample([leave, attach], rng.randint(1, 2))}),
        (0.8, {"radio.samples_per_s": 1000}),
        (0.5, {"radio.packet_errors": True, "radio.waterfall_db": rng.choice([5, 15]), "radio.retransmissions": 1}),
        (0.15, {"radio.link_model": "nr"}),
        (0.2, {"radio.broadcast_loss": 0.3}),
        (0.3, {"radio.resource_blocks": 3, "selection.policy": rng.choice(["paoi", "random"])}),
        (0.3, {"radio.cells": 2, "radio.radius_m": 50, "radio.mobility": "straight", "radio.mobility_m_per_s": 200}),
    ]
    for probability, feature_settings in features:
        settings |= feature_settings if rng.random() < probability else {}
    return settings


def run_valid_combination(rng, directory):
    """Draw until the settings pass the checks and at least one round is aggregated."""
    for attempt in range(100):
        print(settings := draw_settings(rng))
        try:
            return cellfed.simulate("clusters", set=settings, out=directory / str(attempt))
        except cellfed.CellfedError as error:
            if (directory / str(attempt)).exists() and "every round was lost" not in str(error):
                raise
    raise AssertionError("100 combinations in a row were rejected")


def assert_round_matches_trace(result, timeline, row):
    number, bars = row["round"], {bar["subnode"]: bar for bar in timeline["bars"]}
    ended_bars = [bar for bar in bars.values() if bar["outcome"] in ENDED_OUTCOMES]
    assert len(ended_bars) == row["selected"]
    staleness = {
        subnode: rounds
        for record in result.trace("Aggregation", round=number)
        for subnode, rounds in zip(record["destinations"], record["fields"].get("staleness", ()), strict=False)
    }
    assert {subnode: bars[subnode]["staleness"] for subnode in staleness} == staleness
    for message, outcome in (("Aggregation", "aggregated"), ("UploadLost", "lost")):
        assert {subnode for record in result.trace(message, round=number) for subnode in record["destinations"]} == {
            bar["subnode"] for bar in ended_bars if bar["outcome"] == outcome and not bar["reason"]
        }
    busy_ids = {
        subnode for record in result.trace("Selection", round=number) for subnode in record["fields"].get("busy", ())
    }
    assert busy_ids <= bars.keys()
    assert all(bar["end_s"] <= timeline["length_s"] + TOLERANCE_S for bar in ended_bars)
    assert all(bar["start_s"] >= -TOLERANCE_S for bar in bars.values() if not bar["staleness"])
    if timeline["straggler"]:
        assert not timeline["is_buffered"]
        assert bars[timeline["straggler"]]["end_s"] == max(bar["end_s"] for bar in bars.values())


def assert_explanation_matches(timeline, subnode, text):
    bar = next((bar for bar in timeline["bars"] if bar["subnode"] == subnode), None)
    outcome, staleness = (bar["outcome"], bar["staleness"]) if bar else (None, 0)
    expectations = {
        "it was the straggler": timeline["straggler"] == subnode,
        "The radio lost its upload": outcome == "lost",
        "The round ended before its upload arrived": outcome == "in_flight",
        f"arrived {format_count(staleness, 'round')} stale": outcome == "aggregated" and staleness > 0,
        f"executing its instruction of round {timeline['round'] - staleness}.": staleness > 0
        and outcome != "abandoned",
        "it fine-tuned": subnode in timeline["fine_tuning_s"],
    }
    assert {phrase: phrase in text for phrase in expectations} == expectations, (subnode, timeline["round"], text)
    assert text.startswith("Selected.") == (bar is not None and not staleness)
    assert set(re.findall(r"the round took (\S+) s", text)) <= {format_number(timeline["length_s"])}


def get_seed_marks(seed):
    return () if seed in DEFAULT_SEEDS else pytest.mark.thorough if seed < THOROUGH_SEED_COUNT else pytest.mark.slow


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=get_seed_marks(seed)) for seed in range(200)], ids="seed{}x".format
)
def test_timeline_explain_report_and_rounds_csv_agree(seed, tmp_path):
    result = run_valid_combination(random.Random(seed), tmp_path)
    view, previous_end_s = RunView(result.directory), 0.0
    for row in result.rounds:
        timeline = view.build_round_document(row["round"])
        assert timeline["start_s"] == previous_end_s
        assert previous_end_s + timeline["length_s"] + timeline["finalization_s"] == pytest.approx(row["emulated_s"])
        assert timeline["lengths_s"][row["round"] - 1] == timeline["length_s"]
        assert row == result.rounds[-1] or not timeline["finalization_s"]
        assert timeline["finalization_s"] >= max(timeline["fine_tuning_s"].values(), default=0) - TOLERANCE_S
        assert_round_matches_trace(result, timeline, row)
        answers = {id: explain_subnode(view.trace_index, id, row["round"])[0] for id in view.trace_index.subnodes}
        for subnode, answer in answers.items():
            assert_explanation_matches(timeline, subnode, " ".join([answer.verdict, *answer.reasons]))
        previous_end_s = row["emulated_s"]

    report = json.loads(re.search(r'id="data">(.*?)</script>', render_report(result.directory))[1])
    assert report["round"] == json.loads(json.dumps(timeline))
    assert {entry["subnode"]: entry["answers"][0]["reasons"] for entry in report["explanations"]} == {
        subnode: answer.reasons for subnode, answer in answers.items()
    }
