"""Tests of the `cellfed init` and `cellfed check` commands."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from cellfed.cli import app
from cellfed.scenarios import BUILT_IN_SCENARIOS
from cellfed_core.errors import CellfedError
from tests.requirements import get_measured_data_path

DOWNLOADING_SCENARIOS = ("ujiindoorloc", "fashion-mnist", "throughput")
SCANS_CSV = "Survey\nAP1;AP2;AP3;x;y;Phone ID;note\n" + "".join(
    f"-{50 + row},5;100;-70;{row};1;{'ab'[row % 2]};dry\n" for row in range(40)
)


@pytest.fixture(autouse=True)
def use_empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_cellfed(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def infer_data_settings(data_path, *options):
    run_cellfed("init", data_path, "--output", "mine.toml", *options)
    return tomllib.loads(Path("mine.toml").read_text(encoding="utf-8"))["data"]


def count_rows_per_subnode(*arguments):
    _, *lines, _ = run_cellfed("check", *arguments).split("\n\n")[1].splitlines()
    return {line.split()[0]: sum(map(int, line.split()[1:4])) for line in lines}


@pytest.mark.parametrize("name", [name for name in BUILT_IN_SCENARIOS if name not in DOWNLOADING_SCENARIOS])
def test_every_generated_scenario_passes(name):
    assert "60 rounds" in run_cellfed("check", name, "--set", "rounds=60")


def test_init_infers_positions_subnodes_and_missing_value_marker():
    Path("scans.csv").write_text(SCANS_CSV)
    data = infer_data_settings("scans.csv")
    assert (data["task"], data["features"], data["targets"]) == ("position", ["AP*"], ["x", "y"])
    assert data["missing"] == {"marker": 100, "fill": -90.5}
    assert "# Not used (constant): note." in Path("mine.toml").read_text()
    assert count_rows_per_subnode("mine.toml") == {"a": 20, "b": 20}


def test_options_override_inferred_settings():
    Path("scans.csv").write_text(SCANS_CSV)
    data = infer_data_settings("scans.csv", "--target", "phone id", "--subnode-by", "NOTE")
    assert (data["task"], data["targets"], data["subnode_by"]) == ("classification", ["Phone ID"], "note")


def write_csv(header, *columns):
    """Write `header` and `columns` to a.csv, with NaN as an empty cell, and return the file name."""
    rows = (",".join(map(str, row)).replace("nan", "") for row in zip(*columns, strict=True))
    Path("a.csv").write_text("\n".join([header, *rows]))
    return "a.csv"


SUBNODE_COLUMN, (RANDOM_A, RANDOM_B, RANDOM_C) = np.arange(120) % 3, np.random.default_rng(0).uniform(size=(3, 120))


def test_numbered_columns_with_different_ranges_scale_separately_and_check_warns_on_pattern():
    assert infer_data_settings(
        write_csv("ue,f1,f2,f3,target", SUBNODE_COLUMN, 1e4 * RANDOM_A, RANDOM_B, RANDOM_C / 100, RANDOM_B + RANDOM_C)
    )["features"] == ["f1", "f2", "f3"]
    assert "share a scale" not in run_cellfed("check", "mine.toml")
    warning = run_cellfed("check", "mine.toml", "--set", "data.features=['f*']").splitlines()[-1]
    assert re.search(r"'f\*' share a scale, under which f1 .* dominates f3", warning)


def test_sparse_access_point_columns_remain_in_feature_pattern():
    rssi_columns = [
        np.where(detection_fraction > RANDOM_A, -90 + 40 * RANDOM_B, 100)
        for detection_fraction in (1, 0.5, 0.1, 0.02, 0)
    ]
    data = infer_data_settings(
        write_csv("ue,ap1,ap2,ap3,ap4,ap5,speed,target", SUBNODE_COLUMN, *rssi_columns, 3 * RANDOM_C, RANDOM_A)
    )
    assert data["features"] == ["ap*", "speed"]
    assert data["missing"] == {"marker": 100, "fill": {f"ap{n}": rssi_columns[0].min() - 1 for n in range(1, 6)}}
    assert "share a scale" not in run_cellfed("check", "mine.toml")


def test_missing_values_are_filled_with_column_median():
    data = infer_data_settings(write_csv("hz,speed,target", [3e9, np.nan, 4e9, 5e9], [1, 2, 3, np.nan], RANDOM_A[:4]))
    assert data["missing"] == {"fill": {"hz": 4e9, "speed": 2}}
    assert sum(count_rows_per_subnode("mine.toml").values()) == 4


@pytest.mark.parametrize(
    ("name", "min_value", "task"),
    [("level", -85, "regression"), ("SINR (dB)", 0, "regression"), ("floor", -1, "classification")],
)
def test_integer_decibel_targets_are_inferred_as_regression(name, min_value, task):
    assert (
        infer_data_settings(
            write_csv(f"ue,a,{name}", SUBNODE_COLUMN, RANDOM_A, min_value + (15 * RANDOM_A).astype(int))
        )["task"]
        == task
    )


@pytest.mark.parametrize("subnode_column_name", ["gNB", "enb_id", "BS", "ap", "IMSI"])
def test_init_prints_inferred_settings(subnode_column_name):
    output = run_cellfed(
        "init", write_csv(f"{subnode_column_name},note,x,y", SUBNODE_COLUMN, ["dry"] * 120, RANDOM_A, RANDOM_B)
    )
    assert output.splitlines()[:5] == [
        "task      regression",
        "targets   y",
        "features  x",
        f"subnodes  by {subnode_column_name}",
        "not used  note (constant)",
    ]


@pytest.mark.parametrize(("base_latitude", "in_degrees"), [(48.2, True), (4_864_900, False)])
def test_check_reports_positions_in_degrees(base_latitude, in_degrees):
    run_cellfed(
        "init",
        write_csv(
            "ue,rss1,rss2,lat,lon",
            SUBNODE_COLUMN,
            RANDOM_C,
            -RANDOM_C,
            base_latitude + RANDOM_A / 500,
            16 + RANDOM_B / 500,
        ),
    )
    assert ("Errors are in metres" in run_cellfed("check", "a.toml")) == in_degrees


def test_init_rejects_misspelled_task_and_check_warns_on_one_class_per_row():
    with pytest.raises(CellfedError, match="did you mean 'classification'"):
        run_cellfed("init", write_csv("ue,a,b", SUBNODE_COLUMN, RANDOM_A, RANDOM_B), "--task", "classificaton")
    run_cellfed("init", "a.csv", "--task", "classification")
    assert "78 classes in 78 training rows" in run_cellfed("check", "a.toml")


def test_init_accepts_directory_of_arrays():
    Path("anchors").mkdir()
    for name, row_count in {"north": 10, "south": 1}.items():
        np.savez(f"anchors/{name}.npz", cir=np.ones((row_count, 8, 2)), label=np.arange(row_count) % 2)
    assert infer_data_settings("anchors")["features"] == ["cir"]
    assert count_rows_per_subnode("mine.toml") == {"north": 10, "south": 1}
    assert "no test rows, so excluded from the metric" in run_cellfed("check", "mine.toml")


def test_rows_without_subnode_column_are_partitioned_and_special_characters_escaped():
    Path("a.csv").write_text(
        "\n".join(["rss[0],a\\b'c,\x1b[2Jloss", *(f"{row % 7},{row % 3},{row}.5" for row in range(16))])
    )
    assert infer_data_settings("a.csv", "--target", "*loss")["features"] == ["rss[0]", "a\\b'c"]
    assert list(count_rows_per_subnode("mine.toml").values()) == [2] * 8
    assert "\\x1b[2Jloss" in run_cellfed("check", "mine.toml")


@pytest.mark.parametrize(
    ("name", "subnode_count", "row_count", "features"),
    [("ujiindoorloc/validationData.csv.gz", 11, 1111, "WAP*"), ("uwb-warsaw/cir_windows.npz", 8, 10_864, "cir")],
)
def test_init_and_check_handle_measured_data_without_options(name, subnode_count, row_count, features):
    data = infer_data_settings(get_measured_data_path(name))
    row_counts = count_rows_per_subnode("mine.toml")
    assert (len(row_counts), sum(row_counts.values())) == (subnode_count, row_count)
    assert data["features"] == [features]


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        ("1,2,3.5\n4,5,6.5\n", "seems to have no header"),
        ("a,y\n1,1\n2,2\n3o,3\n", "line 4, column 'a': '3o' is not a number"),
        ("note,y\ndry,1\n", "no column of numbers left to be a feature, with y to predict; --target"),
        ("blank,y\n,1\n", "no column of numbers left"),
        ("a,y\n", "no rows"),
    ],
)
def test_init_writes_nothing_for_a_file_that_it_cannot_use(text, expected_error):
    Path("a.csv").write_text(text)
    with pytest.raises(CellfedError, match=expected_error):
        run_cellfed("init", "a.csv")
    assert not Path("a.toml").exists()


def test_init_never_overwrites():
    Path("scans.csv").write_text(SCANS_CSV)
    Path("scans.toml").write_text("# mine")
    with pytest.raises(CellfedError, match="exists already"):
        run_cellfed("init", "scans.csv")
    assert Path("scans.toml").read_text() == "# mine"


@pytest.mark.parametrize(
    ("assignment", "expected_error"),
    [
        ("data.task=Position", "did you mean 'position'"),
        ("data.source=positoning", "did you mean 'positioning'"),
        ("data.partition.alpha=1", "is generated, so data.partition does not apply"),
        ("selection.policy=paoy", "did you mean 'paoi'"),
        ("federation.aggregator=medain", "did you mean 'median'"),
        ("model.structure=transfomer", "did you mean 'transformer'"),
        ("federation.subnodes=20001", "20001 initial subnodes exceed"),
        ("events=[{round=2, subnode='ue-001', action='move', surroundings='rack'}]", "did you mean 'racks'"),
        ("radio.rate_table=rates.csv", "radio.rate_table.*lacks subnode 'ue-002'"),
    ],
)
def test_check_rejects_invalid_settings(assignment, expected_error):
    Path("rates.csv").write_text("subnode,uplink_mbps,downlink_mbps\nue-001,1,1\n")
    with pytest.raises(CellfedError, match=expected_error):
        run_cellfed("check", "positioning", "--set", assignment)


def test_check_lists_late_joining_subnodes_and_accepts_mode_specific_scenarios():
    late_attach_options = [
        "--set",
        "events=[{round=2, subnode='ue-001', action='attach'}]",
        "--set",
        "federation.subnodes=2",
    ]
    assert list(count_rows_per_subnode("positioning", *late_attach_options)) == ["ue-002", "ue-003", "ue-001"]
    assert "pooled" in run_cellfed("check", "clusters", "--set", "federation.method=pooled")
    Path("private.toml").write_text("data.targets = ['y']\nfederation.subnodes = 2")
    assert "each subnode provides a private file" in run_cellfed("check", "private.toml")


@pytest.mark.thorough
def test_check_accepts_plugin_policy():
    Path("mine.py").write_text("from central_node.selection import policies\npolicies.named('first')(lambda _: [0])\n")
    options = ["--set", "plugins=['mine.py']", "--set", "selection.policy=first"]
    output = subprocess.check_output([sys.executable, "-m", "cellfed", "check", "positioning", *options], text=True)
    assert "16 subnodes" in output


def test_invalid_setting_prints_one_line_error_and_exits_with_status_1():
    command = [sys.executable, "-m", "cellfed", "check", "positioning", "--set", "radio.resource_block=4"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 1
    assert result.stderr == "cellfed: unknown setting 'radio.resource_block'; did you mean 'radio.resource_blocks'?\n"
