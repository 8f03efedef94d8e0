"""Tests of metric timestamps after fine-tuning, and of run warnings in study output."""

import csv
import json

import pytest

import cellfed
from cellfed.studies import sweep
from cellfed.studies.run_metrics import find_time_to_target_s, get_last_round_end_s
from tests.cluster import LINEAR, make_linear_data

SMALL_SETTINGS = {"rounds": 2, "federation.subnodes": 3, "radio.environment": "umi"}
REJECTING_PLUGIN = """
import logging
import cellfed

@cellfed.method
class Rejecting(cellfed.Method):
    rejected_id: str = ""

    def aggregate(self, server, uploads):
        for upload in uploads:
            if upload.subnode.id == self.rejected_id:
                logging.getLogger("cellfed").warning("an invalid upload in round %d", server.round)
                upload.reject("invalid")
        super().aggregate(server, uploads)
"""


@pytest.mark.parametrize("central_node_count", [1, 2])
def test_fine_tuned_metric_timestamp_includes_fine_tuning_time(central_node_count):
    settings = SMALL_SETTINGS | {"federation.central_nodes": central_node_count, "backhaul.sums": False}
    baseline_result, fine_tuned_result = (
        cellfed.simulate("clusters", set=settings | {"federation.method": method}) for method in ("fedavgm", "finetune")
    )
    end_s = pytest.approx(fine_tuned_result.summary["emulated_s"])
    assert (
        find_time_to_target_s(
            fine_tuned_result.rounds,
            fine_tuned_result.rounds[-1]["mean"],
            fine_tuned_result.summary["metric"]["higher_is_better"],
        )
        == end_s
    )
    assert get_last_round_end_s(fine_tuned_result) == pytest.approx(baseline_result.rounds[-1]["emulated_s"], rel=0.01)
    assert baseline_result.summary["fine_tuning_s"] == 0 < fine_tuned_result.summary["fine_tuning_s"]
    assert sum(row["energy_j"] for row in fine_tuned_result.rounds) == pytest.approx(
        fine_tuned_result.summary["totals"]["energy_j"]
    )

    first_measurement, last_measurement = map(
        json.loads, fine_tuned_result.directory.measurements.read_text().splitlines()
    )
    assert (
        first_measurement["round"],
        first_measurement["measured_in_round"],
        last_measurement["measured_in_round"],
    ) == (1, 2, None)
    assert (
        first_measurement["measured_by_s"] == pytest.approx(get_last_round_end_s(fine_tuned_result))
        and last_measurement["measured_by_s"] == end_s
    )


@pytest.mark.thorough
def test_a_study_shows_the_warnings_of_new_and_reused_runs(tmp_path):

    (plugin_path := tmp_path / "rejecting_method.py").write_text(REJECTING_PLUGIN)
    grid = {"methods.rejecting.rejected_id": ["none", "b"]}
    settings = {"rounds": 3, "federation.method": "rejecting", "plugins": [str(plugin_path)]}
    options = {"data": make_linear_data({"a": 1, "b": 1}), "set": settings, "out": tmp_path / "study"}
    progress_messages = []
    new_study, reused_study = (sweep(LINEAR, grid, note=progress_messages.append, jobs=1, **options) for _ in range(2))
    assert progress_messages[-1] == "2 of 2 runs are already done" and str(new_study) == str(reused_study)
    assert [row["rejected_uploads"] for row in reused_study.table] == [0, 3]
    assert "rejected" in str(reused_study).splitlines()[0].split()
    assert "rejected_id=b: 3 uploads were rejected" in str(reused_study)
    assert str(reused_study).count("rejected_id=b: an invalid upload in round") == 1
    with (reused_study.path / "table.csv").open() as table_file:
        assert ["an invalid upload" in row["warnings"] for row in csv.DictReader(table_file)] == [False, True]
