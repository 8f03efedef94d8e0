"""Progress output and trace descriptions of a run."""

import re

import pytest

from cellfed import Result
from cellfed.traces.describe import describe_record
from tests.cellfed.traces.commands import run_cli

SMALL_RUN_ARGUMENTS = ["clusters", "--set=rounds=4", "--set=federation.subnodes=3", "--set=training.iterations=2"]


@pytest.mark.parametrize("measure_interval", [1, 2])
def test_progress_line_matches_the_metric_of_its_round(tmp_path, measure_interval):
    stdout = run_cli(
        "simulate", *SMALL_RUN_ARGUMENTS, f"--set=federation.measure_every={measure_interval}", "--out", tmp_path
    ).stdout
    means = {row["round"]: row["mean"] for row in Result(tmp_path).rounds}
    printed_means = {
        int(round_number): float(mean) for mean, round_number in re.findall(r"rmse (\S+) .* after round (\d+)", stdout)
    }
    assert 4 in printed_means
    assert printed_means == pytest.approx(
        {round_number: means[round_number] for round_number in printed_means}, rel=1e-3
    )


def test_missing_test_rows_are_reported_unless_the_task_has_no_metric():
    assert "no subnode has test rows" in run_cli("simulate", *SMALL_RUN_ARGUMENTS, "--set=data.test_share=0").stdout
    assert "test rows" not in run_cli("simulate", "echo", "--set=rounds=1").stdout


def test_management_node_delivery_names_its_destination_subnode(tmp_path):
    run_cli("simulate", *SMALL_RUN_ARGUMENTS, "--set=tests.every=2", "--out", tmp_path)
    trials = [record for record in Result(tmp_path).trace("FederatedModelDelivery") if "for_test" in record["fields"]]
    fetched = [record for record in trials if record["step"] == "S23"]
    forwarded_ids = [record["destinations"][0] for record in trials if record["step"] != "S23"]
    assert sorted(record["owner"] for record in fetched) == sorted(forwarded_ids)
    assert re.match(r".*v\d for ue-001", describe_record(fetched[0]))
