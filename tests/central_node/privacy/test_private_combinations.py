"""`[privacy]` combined with several cells, cell rounds, buffered rounds and quantization."""

import asyncio
import itertools

import numpy as np
import pytest

import cellfed
from cellfed_core.aggregation.sum_decoder import SumDecoder
from cellfed_core.privacy import secure_random
from cellfed_core.protocol import pb
from tests.cellfed.runtime.commands import run_to_completion
from tests.central_node.privacy.audit import CanaryMethod, estimate_epsilon_lower_bound
from tests.central_node.privacy.runs import MASKED, SMALL_ECHO, RecordingCluster, load_global_vector, zero_subnode_terms
from tests.central_node.privacy.test_differential_privacy import (
    PRIVATE,
    SAMPLED,
    compute_reference_epsilon,
    list_noise_records,
)
from tests.cluster import LINEAR, InterceptedLink, make_linear_data
from tests.system.cells.network import MultiCellCluster, list_handovers

CELLS = {"federation.central_nodes": 2}
CELL_ROUNDS = CELLS | {"federation.cell_rounds": 2}
BUFFERED = {"federation.timing": "buffered"}
INT8 = {"uplink.compression": "int8"}
TOPOLOGIES = {"one_cell": {}, "cells": CELLS, "cell_rounds": CELL_ROUNDS}
# Masks need a fixed cohort, so they exclude buffered rounds.
SUMS = {"plain": {}, "masks": MASKED, "buffered": BUFFERED}
ENCODINGS = {"float": {}, "int8": INT8}
MOVING = {
    "radio.mobility": "straight",
    "radio.mobility_m_per_s": 500,
    "radio.samples_per_s": 50,
    "radio.speed_spread": 2,
    "radio.resource_blocks": 3,
}


class RecordingMultiCellCluster(RecordingCluster, MultiCellCluster):
    pass


def list_combinations(*dimensions, default_ids=()):
    """Return a parameter for each product of `dimensions`. Those not in `default_ids` are marked `thorough`."""
    parameters = []
    for entries in itertools.product(*(dimension.items() for dimension in dimensions)):
        name = "-".join(name for name, _ in entries)
        settings = {key: value for _, overrides in entries for key, value in overrides.items()}
        parameters.append(pytest.param(settings, id=name, marks=[pytest.mark.thorough] * (name not in default_ids)))
    return parameters


def assert_epsilon_matches_reference(result):
    spent = result.summary["privacy"]["epsilon"]
    assert spent == pytest.approx(compute_reference_epsilon(list_noise_records(result)), abs=0.02)
    assert spent <= result.summary["privacy"]["budget"]
    return spent


@pytest.fixture
def decoded_sums(monkeypatch):
    """Record each decoded mean in units of its largest possible term, with the ids of its contributors."""
    sums, decode_sum = [], SumDecoder.decode_sum

    async def record_sum(self, aggregate, contributors, min_staleness):
        if (decoded := await decode_sum(self, aggregate, contributors, min_staleness)).mean is not None:
            sensitivity = self._plan.term.clip_norms[0] / np.sqrt(1 + min_staleness)
            sums.append((decoded.mean / sensitivity, [member.id for member in contributors]))
        return decoded

    monkeypatch.setattr(SumDecoder, "decode_sum", record_sum)
    return sums


@pytest.mark.parametrize(
    "settings", list_combinations(TOPOLOGIES, SUMS, ENCODINGS, default_ids=["cell_rounds-buffered-int8"])
)
def test_epsilon_matches_an_independent_accountant_and_the_audit_holds(monkeypatch, decoded_sums, settings):
    monkeypatch.setitem(cellfed.method.entries, "canaries", CanaryMethod)
    count, rounds = 24, 4
    scenario = {"federation.method": "canaries", "federation.subnodes": count, "rounds": rounds, "privacy.epsilon": 60}
    result = cellfed.simulate("echo", set=SMALL_ECHO | scenario | {"model.megabytes": 0.02} | settings)
    spent, releases = assert_epsilon_matches_reference(result), list_noise_records(result)
    assert len(releases) == rounds and spent > 59
    canary_scores = np.array([mean[int(id[3:]) - 1] * len(ids) for mean, ids in decoded_sums for id in ids])
    noise_scores = np.array([mean[count:] * len(ids) for mean, ids in decoded_sums])
    deviation = releases[0]["noise_multiplier"] / np.sqrt(0.98)
    assert noise_scores.std(axis=1) == pytest.approx(deviation, rel=0.07)
    assert 0.2 < canary_scores.mean() < 1 + 5 * deviation / np.sqrt(len(canary_scores))
    assert estimate_epsilon_lower_bound(canary_scores, noise_scores, 0.5, rounds, 1e-5) <= spent


@pytest.mark.parametrize("settings", list_combinations({"cells": CELLS, "cell_rounds": CELL_ROUNDS}))
def test_empty_poisson_samples_are_released_and_the_rate_counts_every_cells_blocks(settings):
    scenario = {"federation.subnodes": 4, "rounds": 20, "selection.fraction": 0.3, "radio.resource_blocks": 1}
    result = cellfed.simulate("echo", set=SMALL_ECHO | PRIVATE | SAMPLED | scenario | settings)
    assert [release["sampling_rate"] for release in list_noise_records(result)] == [0.3] * 20
    assert assert_epsilon_matches_reference(result) > 7.9
    assert not [record for record in result.trace("Waiting") if "repeated" in record["fields"]["reason"]]


@pytest.mark.parametrize(
    "settings",
    list_combinations(
        {"small_cells": {"federation.central_nodes": 3, "federation.subnodes": 5}, "cell_rounds": CELL_ROUNDS},
        default_ids=["small_cells"],
    ),
)
def test_the_masked_sum_over_several_cells_equals_the_plain_one(fixed_update_settings, settings):
    scenario = SMALL_ECHO | fixed_update_settings | settings | {"rounds": 3}
    plain, masked = (cellfed.simulate("echo", set=scenario | overrides) for overrides in ({}, MASKED))
    assert list(masked.trace("Unmasking"))
    assert np.allclose(load_global_vector(masked), load_global_vector(plain), rtol=0, atol=1e-6)


@pytest.mark.thorough
def test_a_cell_with_two_subnodes_unmasks_nothing_under_cell_rounds():
    result = cellfed.simulate("echo", set=SMALL_ECHO | CELL_ROUNDS | MASKED | {"federation.subnodes": 5, "rounds": 2})
    assert [record["fields"]["terms"] for record in result.trace("Unmasking") if record["step"] == "S22"] == [3, 3]
    assert not list(result.trace("Rejected"))


@pytest.mark.parametrize(
    "settings",
    list_combinations(
        TOPOLOGIES, {"synchronous": {}, "buffered": BUFFERED}, {"no_radio": {}, "moving": MOVING}, default_ids=[]
    ),
)
def test_other_subnodes_messages_do_not_depend_on_one_subnodes_rows(tmp_path, monkeypatch, settings):
    monkeypatch.setattr(secure_random, "draw_normal", np.zeros)
    zero_subnode_terms(monkeypatch, "z")
    data = make_linear_data(dict.fromkeys("abcdefg", 1))
    scenario = {"privacy.epsilon": 400, "rounds": 8, "tests.every": 1, "training.epochs": 1} | settings
    scenario |= {"federation.buffer": 2, "rounds": 14} if "federation.timing" in settings else {}
    cluster_class = RecordingMultiCellCluster if "federation.central_nodes" in settings else RecordingCluster

    def record_other_subnodes_view(name, rows):
        cluster = cluster_class(tmp_path / name, LINEAR, scenario, data | {"z": rows})
        result = cluster.run()
        assert result.summary["subnodes"]["z"]["rounds_selected"]
        messages = [
            (id, message.header, bytes(message.payload))
            for id, message in cluster.sent
            if id != "z" and not isinstance(message.body, pb.ResourceConfiguration)
        ]
        return sorted(messages), load_global_vector(result).tolist(), list_handovers(result)

    large_rows = make_linear_data({"z": -5}, row_count=900)["z"]
    assert record_other_subnodes_view("small", data["a"]) == record_other_subnodes_view("large", large_rows)


@pytest.mark.parametrize("settings", list_combinations(TOPOLOGIES, {"buffered": BUFFERED}, ENCODINGS))
def test_buffered_private_rounds_learn_the_slope(settings):
    data = make_linear_data({f"s{index}": 1 for index in range(24)})
    scenario = {"privacy.epsilon": 200, "rounds": 24, "federation.method": "fedavg", "data.scaling": "none"}
    scenario |= {"training.iterations": 1, "training.learning_rate": 0.1}
    result = cellfed.simulate(LINEAR, data=data, set=scenario | settings)
    assert np.allclose(np.sort(load_global_vector(result)), [0, 0, 1], atol=0.15)


@pytest.mark.parametrize("crashed_node", ["manager", "cell"])
@pytest.mark.parametrize("settings", list_combinations({"cells": CELLS, "cell_rounds": CELL_ROUNDS}, SUMS))
def test_a_crash_during_a_sum_leaves_no_release_unaccounted(tmp_path, settings, crashed_node):
    cluster = MultiCellCluster(tmp_path, "echo", SMALL_ECHO | PRIVATE | settings | {"rounds": 6})
    has_summed = asyncio.Event()

    def intercept_reports(cell, link):
        def drop_third_collection(message):
            if has_summed.is_set() or cell != 1 or not isinstance(body := message.body, pb.CellReport):
                return [message]
            if body.selected and cluster.nodes[1].connection.steps.progress.round >= 3:
                has_summed.set()
                return []
            return [message]

        return InterceptedLink(link, drop_third_collection)

    async def crash_and_restart(cluster):
        await has_summed.wait()
        if crashed_node == "cell":
            cluster.crash_cell(1)
            cluster.start_cell(1)
        else:
            await cluster.crash_manager()
            cluster.start_manager()

    cluster.wrap_manager_link = intercept_reports
    result = cluster.run(crash_and_restart, timeout_s=1e4)
    assert_epsilon_matches_reference(result)
    assert len(list_noise_records(result)) >= result.summary["rounds"] >= 5


@pytest.mark.parametrize("settings", list_combinations(TOPOLOGIES, {"synchronous": {}, "buffered": BUFFERED}))
def test_a_resume_restores_clip_norms_and_pending_terms(tmp_path, monkeypatch, fixed_update_settings, settings):
    monkeypatch.setattr(secure_random, "draw_normal", np.zeros)
    scenario = SMALL_ECHO | fixed_update_settings | settings | {"privacy.epsilon": 400, "rounds": 6}
    has_cells = "federation.central_nodes" in settings
    cluster_class = MultiCellCluster if has_cells else RecordingCluster

    async def crash_and_restart(cluster):
        await cluster.wait_for_round(4)
        await (cluster.crash_manager() if has_cells else cluster.crash_node("central"))
        cluster.start_manager() if has_cells else cluster.start_central()

    expected = cluster_class(tmp_path / "uninterrupted", "echo", scenario).run()
    resumed = cluster_class(tmp_path / "resumed", "echo", scenario).run(crash_and_restart)
    assert np.allclose(load_global_vector(resumed), load_global_vector(expected), rtol=0, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [CELLS | BUFFERED, CELL_ROUNDS | MASKED], ids=["buffered", "masks"])
def test_a_live_run_spends_the_reported_epsilon(tmp_path, settings):
    run_to_completion(tmp_path / "run", SMALL_ECHO | PRIVATE | settings | {"federation.subnodes": 6, "rounds": 4})
    assert assert_epsilon_matches_reference(cellfed.Result(tmp_path / "run")) > 7.9
