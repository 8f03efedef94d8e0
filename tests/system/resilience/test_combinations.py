"""Seeded combinations of features: an interrupted, extended or warm-started run must match the undisturbed one.

Reproduce a failure with `-k seed123x`. The captured output has the drawn settings.
"""

import random
import shutil
from dataclasses import dataclass

import numpy as np
import pytest
from safetensors.numpy import load_file

import cellfed
from cellfed.cli.display import Display
from cellfed.runtime import simulator
from cellfed.runtime.runner import finalize_interrupted_run
from cellfed.traces import Filter, read_trace
from cellfed_core.coordination.loop import RoundLoop
from cellfed_core.data.datasets import generators
from cellfed_core.storage.run_directory import RunDirectory
from tests.cluster import read_model_bytes

ROUND_COUNT = 8
SUBNODE_COUNT = 5
SUM_METHODS = [*["adaptive"] * 3, "fedavg", "fedavgm", "fedadam", "fedprox", "fedper", "fedrep", "ditto", "finetune"]
METHODS = [*SUM_METHODS, "individualized", "fednova", "scaffold", "fedamp", "ifca", "local", "pooled"]
SUM_SETTINGS = {"uplink.access", "privacy.secure_aggregation", "privacy.epsilon"}
COMPRESSORS = ["float16", "huffman", "int8", "qsgd", "sign", "topk"]
BASE_SETTINGS = {
    "rounds": ROUND_COUNT,
    "federation.subnodes": SUBNODE_COUNT,
    "model.hidden": [4],
    "training.iterations": 2,
    "training.schedule": "constant",
}
EXTRA_SETTINGS = [
    {"federation.topology": "direct"},
    {"federation.quorum": 2},
    {"federation.measure_every": 3},
    {"federation.groups": "capability"},
    {"federation.max_staleness": 2},
    {"selection.fraction": 0.6, "selection.policy": "random"},
    {"tests.configured": True},
    {"tests.result": "silent"},
    {"tests.max_switches": 1},
    {"model.alignment": "stretch"},
    {"tests.on_management_request": True},
    {"attach.start_from": "initial"},
    {"attach.catch_up_cap": 2},
    {"personalization.first_type": "individualized"},
    {"personalization.global_takes": "updates"},
    {"backhaul.sums": False},
]
DEFAULT_SEEDS = [0, 31, 79]


class SimulatedCrashError(Exception):
    pass


@pytest.fixture(autouse=True)
def limit_shard_count(monkeypatch):
    monkeypatch.setattr(generators, "MAX_SHARDS", 16)  # Each start validates the id of every shard.


def draw_events(rng):
    initial_subnode, joining_subnode = f"ue-{rng.randint(1, SUBNODE_COUNT):03}", f"ue-{SUBNODE_COUNT + 1:03}"
    leave_round, attach_round = rng.randint(2, ROUND_COUNT - 2), rng.randint(2, ROUND_COUNT - 2)
    events = []
    if rng.random() < 0.4:
        events.append({"round": leave_round, "subnode": initial_subnode, "action": "leave"})
        if rng.random() < 0.6:
            events.append({"round": leave_round + rng.randint(1, 2), "subnode": initial_subnode, "action": "attach"})
    elif rng.random() < 0.3:
        events.append({"round": leave_round, "subnode": initial_subnode, "action": "move", "surroundings": "b"})
    if rng.random() < 0.5:
        events.append({"round": attach_round, "subnode": joining_subnode, "action": "attach"})
        if rng.random() < 0.2:
            events.append({"round": attach_round + rng.randint(1, 2), "subnode": joining_subnode, "action": "leave"})
    return events


def draw_settings(rng):
    settings = BASE_SETTINGS | {"seed": rng.randrange(1000)}
    settings |= {"events": draw_events(rng), "training.optimizer": rng.choice(["sgd", "adam"])}
    analog_scheme = ["truncated_inversion", "min_mse", "beamforming"][settings["seed"] % 3]
    fading_model = ["rayleigh", "rician", "jakes"][settings["seed"] // 3 % 3]
    # Features are independent. `run_valid_combination` draws again if two of them conflict.
    features = [
        (0.4, {"federation.timing": "buffered", "federation.buffer": rng.choice([1, 2, 3])}),
        (0.3, {"uplink.access": "analog", "radio.environment": "umi", "uplink.analog_scheme": analog_scheme}),
        (0.3, {"privacy.secure_aggregation": True}),
        (0.3, {"privacy.epsilon": 50}),
        (0.4, {"federation.central_nodes": 2, "federation.cell_rounds": rng.choice([1, 2])}),
        (0.5, {"uplink.compression": rng.choice(COMPRESSORS)}),
        (0.4, {"downlink.compression": rng.choice(COMPRESSORS)}),
        (0.6, {"radio.environment": "umi", "radio.fading_model": fading_model}),
        (0.3, {"radio.resource_blocks": 3, "selection.policy": rng.choice(["paoi", "random"])}),
        (0.2, {"radio.packet_errors": True}),
        (0.2, {"radio.battery_j": rng.choice([0.3, 1, 3])}),
        (0.2, {"radio.cells": 2, "radio.mobility": "straight", "radio.mobility_m_per_s": 200}),
        (0.2, {"radio.link_model": "nr", "radio.tdd_pattern": "DDDSU"}),
    ]
    for probability, feature_settings in features:
        if rng.random() < probability:
            settings |= feature_settings
    is_summed = settings.keys() & SUM_SETTINGS or settings.get("federation.cell_rounds", 1) > 1
    settings["federation.method"] = rng.choice(SUM_METHODS if is_summed else METHODS)
    if settings["federation.method"] == "adaptive":
        settings |= {"tests.every": rng.choice([2, 3]), "attach.threshold": rng.choice([0.01, 0.01, 100])}
    for extra_settings in rng.sample(EXTRA_SETTINGS, 2):
        settings |= extra_settings
    if rng.random() < 0.2:
        settings["attack.kind"] = rng.choice(["label_flip", "sign_flip", "alie"])
        if not is_summed:
            settings["federation.aggregator"] = rng.choice(["multi_krum", "geometric_median", "centered_clipping"])
    if settings["federation.method"] in ("fedavgm", "fedprox") and rng.random() < 0.5:
        settings["federation.method"] = rng.choice(["pfedme", "heterofl"])
    if settings["seed"] % 5 == 0:
        settings["lifecycle.enabled"] = True
    return settings


@dataclass
class Simulations:
    settings: dict
    directory: object
    monkeypatch: pytest.MonkeyPatch

    def start(self, name, **overrides):
        settings = self.settings | overrides
        settings["lifecycle.last_round"] = settings["rounds"]
        return cellfed.simulate("clusters", set=settings, out=self.directory / name)

    def resume(self, name):
        return cellfed.simulate(
            "clusters",
            set=dict.fromkeys(("rounds", "lifecycle.last_round"), ROUND_COUNT),
            out=self.directory / name,
            resume=True,
        )

    def crash(self, name, checkpoint_round, crash_round):
        """Save the last checkpoint after `checkpoint_round`, and fail after `crash_round`."""
        save_if_due, run_round = simulator._PeriodicCheckpointer.save_if_due, RoundLoop._run_round

        def save_once(saving, nodes, subnodes, progress):
            saving._due_at = 0 if progress.finished_rounds == checkpoint_round else float("inf")
            return save_if_due(saving, nodes, subnodes, progress)

        async def run_round_or_crash(loop):
            if loop.progress.finished_rounds == crash_round:
                raise SimulatedCrashError
            return await run_round(loop)

        with self.monkeypatch.context() as patch, pytest.raises(SimulatedCrashError):
            patch.setattr(simulator._PeriodicCheckpointer, "save_if_due", save_once)
            patch.setattr(RoundLoop, "_run_round", run_round_or_crash)
            self.start(name)


def run_valid_combination(rng, directory, monkeypatch):
    """Draw until the settings pass the checks and the batteries last for three rounds."""
    for _ in range(200):
        simulations = Simulations(draw_settings(rng), directory, monkeypatch)
        print(simulations.settings)
        try:
            result = simulations.start("undisturbed")
            if result.summary["rounds"] >= 3:
                return simulations, result
        except cellfed.CellfedError as error:
            was_rejected = not (directory / "undisturbed").exists()
            if not was_rejected and "radio.battery_j" not in str(error):
                raise
        shutil.rmtree(directory / "undisturbed", ignore_errors=True)
    raise AssertionError("200 combinations in a row were rejected")


def assert_same_result(actual, expected):
    for key in ("rounds", "stopped_by"):
        assert actual.summary[key] == expected.summary[key]
    actual_subnodes, expected_subnodes = dict(actual.summary["subnodes"]), dict(expected.summary["subnodes"])
    actual_models = read_model_bytes(actual.path)
    # A subnode that left with the only copy of its model retains the file and metrics from a previous stop.
    for subnode, summary in expected_subnodes.items():
        if not summary["present"] and summary["model"] is None and subnode in actual_subnodes:
            model_fields = {key: summary[key] for key in ("model", "metric", "metrics", "type", "own_share")}
            actual_subnodes[subnode] = actual_subnodes[subnode] | model_fields
            actual_models.pop(actual.directory.get_model_path(subnode).name, None)
    assert actual_subnodes == expected_subnodes
    assert actual_models == read_model_bytes(expected.path)


def check_private_resume(simulations, expected):
    """Noise, and the weights in a replayed masked sum, are secret draws, so the models are not comparable."""
    resumed = simulations.resume("crashed")
    if epsilon := simulations.settings.get("privacy.epsilon"):
        assert resumed.summary["privacy"]["epsilon"] <= epsilon * (1 + 1e-9)
    assert resumed.summary["stopped_by"] in (expected.summary["stopped_by"], "budget")
    assert resumed.summary["subnodes"].keys() <= expected.summary["subnodes"].keys()
    assert all(np.isfinite(tensor).all() for tensor in load_file(resumed.directory.get_model_path()).values())


def check_warm_start(simulations, source):
    """With a negligible learning rate, a run must end with the models that it started from."""
    overrides = {"model.start_from": str(source.path), "training.learning_rate": 1e-9, "rounds": 1, "events": []}
    overrides |= {"downlink.compression": "none"}
    overrides |= {"tests.every": 0, "tests.configured": False, "lifecycle.enabled": False}
    overrides |= {"uplink.compression": "none"} | ({"radio.battery_j": 1e6} if source.scenario.radio else {})
    warm = simulations.start("warm", **overrides)
    subnodes = [] if source.summary["global_untrained"] else [None]
    if simulations.settings["federation.method"] in ("ditto", "fedper", "local"):  # Others mix or refit.
        subnodes += [subnode for subnode in warm.summary["subnodes"] if source.summary["subnodes"][subnode]["present"]]
    for subnode in subnodes:
        actual, expected = (
            load_file(warm.directory.get_model_path(subnode)),
            load_file(source.directory.get_model_path(subnode)),
        )
        for name in expected:
            np.testing.assert_allclose(actual[name], expected[name], atol=1e-3, err_msg=f"{subnode=} {name=}")
    assert warm.mean is not None


@pytest.mark.parametrize(
    "seed",
    [pytest.param(seed, marks=() if seed in DEFAULT_SEEDS else pytest.mark.slow) for seed in range(400)],
    ids="seed{}x".format,
)
def test_interruptions_do_not_change_the_result(seed, tmp_path, monkeypatch):
    rng = random.Random(seed)
    simulations, expected = run_valid_combination(rng, tmp_path, monkeypatch)
    round_count = expected.summary["rounds"]
    # Half of the interruptions directly follow an event, where state is most likely to be missing from a checkpoint.
    event_rounds = [event["round"] for event in simulations.settings["events"] if event["round"] < round_count]
    checkpoint_round = rng.choice(event_rounds if event_rounds and rng.random() < 0.5 else range(1, round_count))
    crash_round = rng.choice([checkpoint_round, rng.randint(checkpoint_round, round_count - 1)])
    print(f"{checkpoint_round=} {crash_round=}")

    simulations.settings["simulation.worker_count"] = 1 + seed % 2
    simulations.crash("crashed", checkpoint_round, crash_round)
    replays_masked_round = "privacy.secure_aggregation" in simulations.settings and crash_round > checkpoint_round
    if "privacy.epsilon" in simulations.settings or replays_masked_round:
        return check_private_resume(simulations, expected)
    shutil.copytree(tmp_path / "crashed", tmp_path / "stopped")
    assert_same_result(simulations.resume("crashed"), expected)

    finalize_interrupted_run(RunDirectory(tmp_path / "stopped"), Display())
    assert cellfed.Result(tmp_path / "stopped").summary["rounds"] == checkpoint_round
    assert_same_result(simulations.resume("stopped"), expected)

    short_round_count = max([checkpoint_round, *(event["round"] for event in simulations.settings["events"])])
    if short_round_count < round_count:
        simulations.start("extended", rounds=short_round_count)
        assert_same_result(simulations.resume("extended"), expected)

    if "lifecycle.enabled" not in simulations.settings:  # The active models may be from different rounds.
        check_warm_start(simulations, expected)


BUFFERED = {"federation.timing": "buffered", "federation.buffer": 2}
RADIO = {"radio.environment": "umi"}
CELLS = {"federation.central_nodes": 2}
ATTACH = {"round": 4, "subnode": "ue-006", "action": "attach"}
CATCH_UP = {"attach.threshold": 0.01, "events": [ATTACH]}
LEAVE_AND_RETURN = [{"round": 2, "subnode": "ue-002", "action": "leave"}, ATTACH | {"subnode": "ue-002"}]
MOVE = {"round": 4, "subnode": "ue-001", "action": "move", "surroundings": "b"}
EXTENSION_CASES = {
    "buffered-state": BUFFERED | RADIO | {"federation.method": "ditto", "events": LEAVE_AND_RETURN},
    "buffered-no-radio": BUFFERED | {"federation.method": "ditto", "uplink.compression": "topk"},
    "buffered-downlink": BUFFERED | RADIO | {"downlink.compression": "topk", "federation.buffer": 4},
    "buffered-configured": BUFFERED | RADIO | {"tests.every": 1, "tests.configured": True},
    "buffered-silent": BUFFERED | RADIO | {"tests.every": 1, "tests.result": "silent"},
    "catch-up": CATCH_UP,
    "catch-up-from-initial": CATCH_UP | RADIO | {"attach.start_from": "initial"},
    "catch-up-buffered": CATCH_UP | BUFFERED | RADIO | {"downlink.compression": "topk"},
    "catch-up-buffered-no-radio": CATCH_UP | BUFFERED,
    "catch-up-cells": CATCH_UP | CELLS | RADIO,
    "pooled-cells": CELLS | RADIO | {"federation.method": "pooled", "seed": 841},
    "return-cells": CELLS | {"events": LEAVE_AND_RETURN},
    "move-unselected": RADIO | {"radio.resource_blocks": 2, "tests.every": 0, "events": [MOVE]},
}


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, marks=() if case in ("buffered-state", "catch-up") else pytest.mark.thorough)
        for case in EXTENSION_CASES
    ],
)
def test_extension_equals_a_long_run(case, tmp_path, monkeypatch):
    simulations = Simulations(BASE_SETTINGS | EXTENSION_CASES[case], tmp_path, monkeypatch)
    simulations.start("extended", rounds=4)
    extended, expected = simulations.resume("extended"), simulations.start("undisturbed")
    assert_same_result(extended, expected)
    if "federation.timing" in simulations.settings:
        tolerance = 1e-3 if "tests.configured" in simulations.settings else 1e-9  # A resume signals the period again.
        assert extended.summary["emulated_s"] == pytest.approx(expected.summary["emulated_s"], rel=tolerance)


@pytest.mark.parametrize("case", ["buffered-configured", "buffered-silent"])
def test_piggybacked_result_is_used_when_its_stale_upload_arrives(case, tmp_path):
    result = cellfed.simulate(
        "clusters", set=BASE_SETTINGS | EXTENSION_CASES[case] | {"rounds": 12}, out=tmp_path / "run"
    )
    stale_uploads = {
        (record["round"], subnode)
        for record in read_trace(result.directory, Filter(messages=("Aggregation",)))
        for subnode, staleness in zip(record["destinations"], record["fields"].get("staleness", ()), strict=False)
        if staleness
    }
    decisions = {
        (record["round"], record["destinations"][0])
        for record in read_trace(result.directory, Filter(messages=("TypeDecision",)))
        if record["fields"]["trigger"] in ("configured", "periodic")
    }
    assert decisions & stale_uploads
