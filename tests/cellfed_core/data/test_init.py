"""`cellfed init` infers the data settings from common published file layouts without options."""

import tomllib
import zipfile
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from cellfed.cli import app
from cellfed_core.errors import CellfedError
from tests.cellfed_core.data.tables import generate_ar1_series, generate_timestamps, write_csv
from tests.requirements import get_measured_data_path

ROW_INDICES = np.arange(240)


def infer_data_settings(data, *options):
    for arguments in (["init", str(data), "--output", "mine.toml", *options], ["check", "mine.toml"]):
        assert CliRunner().invoke(app, arguments, catch_exceptions=False).exit_code == 0
    return tomllib.loads(Path("mine.toml").read_text(encoding="utf-8"))["data"]


@pytest.mark.parametrize(
    ("name", "minimum", "options", "role"),
    [
        ("Sample Weight", 0, [], "weights"),
        ("sample_weight", -1, [], "unused"),
        ("Weight", 0, [], "feature"),
        ("Weight", 0, ["--weight-column", "weight"], "weights"),
    ],
)
def test_sample_weight_column_is_a_feature_only_with_a_notice(tmp_path, monkeypatch, name, minimum, options, role):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    write_csv("a.csv", gain=rng.normal(size=240), target=rng.normal(size=240), **{name: rng.uniform(minimum, 2, 240)})
    output = CliRunner().invoke(app, ["init", "a.csv", *options], catch_exceptions=False).output
    settings = tomllib.loads(Path("a.toml").read_text(encoding="utf-8"))["data"]
    assert settings.get("weight_column") == (name if role == "weights" else None)
    assert (name in settings["features"]) == ("--weight-column" in output) == (role == "feature")
    assert (f"not used  {name}" in output) == (role == "unused")


def generate_power_columns(rng, names, missing_marker=None, count=240):
    columns = {name: rng.integers(-95, -40, count).astype(float) for name in names}
    return {
        name: values if missing_marker is None else np.where(rng.random(count) < 0.4, missing_marker, values)
        for name, values in columns.items()
    }


def generate_positions(rng, count=40):
    return np.repeat(rng.uniform(0, 50, (2, count)).round(2), 240 // count, axis=1)


def write_wifi_survey(rng):
    east, north = generate_positions(rng)
    columns = {
        "Pos_X [m]": east,
        "Pos_Y [m]": north,
        "Floor": ROW_INDICES // 120,
        "RoomID": ROW_INDICES // 30,
        "DeviceModel": np.tile(["S10", "Pixel"], 120),
    }
    write_csv(
        "a.csv",
        SampleNo=ROW_INDICES + 1,
        **generate_power_columns(rng, [f"WAP{n:03}" for n in range(6)], 100),
        **columns,
        Rep=ROW_INDICES % 6,
        Time=1.7e9 + ROW_INDICES,
    )
    return {
        "task": "position",
        "targets": ["Pos_X [m]", "Pos_Y [m]"],
        "features": ["WAP*"],
        "subnode_by": "DeviceModel",
        "keep_together": ["Pos_X [m]", "Pos_Y [m]", "Floor"],
        "order_by": None,
        "missing": {"marker": 100, "fill": -96},
    }


def write_scans_by_mac_address(rng):
    x, y = generate_positions(rng)
    write_csv(
        "a.csv",
        **generate_power_columns(rng, [f"{n:02x}:1b:2c:3d:4e:{n * 7:02x}" for n in range(8, 13)], np.nan),
        coordX=x,
        coordY=y,
    )
    return {"targets": ["coordX", "coordY"], "features": ["??:??:??:??:??:??*"], "missing": {"fill": -96}}


def write_ble_rooms(rng):
    dates = generate_timestamps(240, "%m-%d-%Y %H:%M:%S", start="2016-10-18T11:15:21")
    write_csv(
        "a.csv",
        location=np.repeat(list("ABCDEF"), 40),
        date=dates,
        **generate_power_columns(rng, [f"b300{n}" for n in range(5)], 0),
    )
    return {
        "task": "classification",
        "targets": ["location"],
        "features": ["b*"],
        "order_by": None,
        "missing": {"marker": 0, "fill": -96},
    }


def write_beam_measurements(rng):
    power = rng.uniform(0.01, 0.9, (240, 8))
    gps = {"unit2_lat": 33.42 + rng.uniform(0, 1e-3, 240), "unit2_lon": -111.9 + rng.uniform(0, 1e-3, 240)}
    write_csv(
        "a.csv",
        index=ROW_INDICES,
        unit1_lat=33.4,
        unit1_lon=-111.9,
        **gps,
        **{f"pwr_{n + 1}": power[:, n] for n in range(8)},
        unit1_beam_index=power.argmax(axis=1) + 1,
        seq_index=ROW_INDICES // 10,
        image=[f"./img/{n}.jpg" for n in ROW_INDICES],
    )
    return {
        "task": "beam",
        "targets": ["unit1_beam_index"],
        "beam_powers": ["pwr_*"],
        "features": list(gps),
        "keep_together": ["seq_index"],
    }


def write_drive_test(rng):
    radio_columns = {
        "Tech": rng.choice(["LTE", "NR"], 240),
        "SS-RSRP": (-90 + 9 * generate_ar1_series(rng, 240)).round(),
    }
    radio_columns["SINR"] = np.where(
        ROW_INDICES % 31 == 0, "-", np.where(ROW_INDICES == 77, 2147483647, ROW_INDICES % 23).astype(str)
    )
    write_csv(
        "a.csv",
        Date=generate_timestamps(240, "%d.%m.%Y"),
        Time=generate_timestamps(240, "%H:%M:%S"),
        Lat=52 + ROW_INDICES / 1e5,
        Lon=13 + ROW_INDICES / 1e5,
        Operator="A",
        CellId=ROW_INDICES // 50 % 3,
        PCI=ROW_INDICES // 50,
        **radio_columns,
        Ping="-",
        Throughput_DL=rng.uniform(0, 90, 240),
        Throughput_UL=rng.uniform(0, 9, 240),
    )
    return {
        "task": "regression",
        "targets": ["Throughput_DL"],
        "features": ["Lat", "Lon", *radio_columns, "Throughput_UL"],
        "categories": ["Tech"],
        "subnode_by": None,
        "order_by": ["Date", "Time"],
        "missing": {"marker": {"SINR": 2147483647}},
    }


def write_sensor_log(rng):
    readings = {
        "Temp": 20 + generate_ar1_series(rng, 240),
        "acc_x": rng.normal(size=240),
        "acc_y": rng.normal(size=240),
    }
    write_csv(
        "a.csv",
        ts=1_700_000_000_000 + ROW_INDICES // 4 * 500,
        mote_id=ROW_INDICES % 4,
        fCnt=ROW_INDICES // 4,
        **readings,
        is_fault=rng.random(240) < 0.1,
    )
    return {
        "task": "classification",
        "targets": ["is_fault"],
        "features": list(readings),
        "subnode_by": "mote_id",
        "order_by": "ts",
    }


def write_path_loss_campaign(rng):
    x, y = generate_positions(rng)
    write_csv(
        "a.csv",
        site=np.tile(["101", "102", "lab"], 80),
        k=ROW_INDICES // 3,
        rx_x=x,
        rx_y=y,
        freq_MHz=rng.choice([868, 2400], 240),
        **{"Path Loss (dB)": rng.uniform(60, 120, 240)},
        comment=rng.choice(["dry", "wet"], 240),
    )
    return {
        "targets": ["Path Loss (dB)"],
        "features": ["rx_x", "rx_y", "freq_MHz"],
        "subnode_by": "site",
        "keep_together": ["rx_x", "rx_y"],
    }


def write_impulse_responses(rng):
    label = ROW_INDICES // 10 % 2
    taps = {f"CIR{n}": rng.uniform(0, 900, 240) for n in range(4)}
    write_csv(
        "a.csv",
        NLOS=label,
        condition=np.array(["los", "nlos"])[label],
        link=ROW_INDICES // 10,
        FP_AMP=rng.uniform(size=240),
        **taps,
        subset=np.where(ROW_INDICES < 200, "train", "test"),
    )
    return {"targets": ["NLOS"], "features": ["FP_AMP", "CIR*"], "keep_together": ["link"], "split_by": "subset"}


def write_scans_by_network_name(rng):
    east, north = generate_positions(rng)
    write_csv(
        "a.csv",
        **generate_power_columns(rng, ["eduroam", "Guest", "lab-5G"], 100),
        ECoord=east,
        NCoord=north,
        is_test=(ROW_INDICES >= 210) * 1,
    )
    return {"targets": ["ECoord", "NCoord"], "split_by": "is_test", "missing": {"marker": 100, "fill": -96}}


def write_traffic_by_square(rng):
    write_csv(
        "a.csv",
        square_id=ROW_INDICES % 6,
        time=1_383_260_400 + ROW_INDICES // 6 * 600,
        calls=rng.uniform(size=240),
        dl_mbps=rng.uniform(size=240),
    )
    return {"targets": ["dl_mbps"], "features": ["calls"], "subnode_by": "square_id", "order_by": "time"}


FILE_WRITERS = (
    write_scans_by_network_name,
    write_traffic_by_square,
    write_wifi_survey,
    write_scans_by_mac_address,
    write_ble_rooms,
    write_beam_measurements,
    write_drive_test,
    write_sensor_log,
    write_path_loss_campaign,
    write_impulse_responses,
)


@pytest.mark.parametrize("write_file", FILE_WRITERS)
def test_settings_are_inferred_for_published_file_layouts(rng, write_file):
    expected = write_file(rng)
    data = infer_data_settings("a.csv")
    assert {key: data.get(key) for key in expected} == expected


@pytest.mark.parametrize(
    ("training", "test", "input_path"),
    [
        ("db/DB1_trn.csv", "db/DB1_tst.csv", "db"),
        ("db/TrainingData.csv", "db/ValidationData.csv", "db/TrainingData.csv"),
        ("db/train/a.csv", "db/test/a.csv", "db"),
    ],
)
def test_sibling_training_and_test_files_are_detected(rng, training, test, input_path):
    for path in (training, test):
        write_csv(path, a=rng.normal(size=30), label=ROW_INDICES[:30] % 2)
    data = infer_data_settings(input_path)
    assert (data["path"], data["test_path"]) == (training.removesuffix("/a.csv"), test.removesuffix("/a.csv"))


def test_access_point_pattern_is_inferred_for_a_directory_with_differing_columns(rng):
    for name, access_point_ids in {"a": range(5), "b": range(3, 9)}.items():
        x, y = generate_positions(rng)
        write_csv(f"d/{name}.csv", x=x, y=y, **generate_power_columns(rng, [f"AP{n}" for n in access_point_ids]))
    data = infer_data_settings("d")
    assert (data["features"], data["missing"]) == (["AP*"], {"fill": -96})


@pytest.mark.parametrize(
    ("names", "option"),
    [
        (["lat", "lon", "rssi", "snr"], "--target"),
        (["a", "b", "c"], "--target"),
        (["a", "dl_tput", "app_throughput"], "--target"),
    ],
)
def test_ambiguous_target_raises_and_writes_no_scenario(rng, names, option):
    write_csv("a.csv", **{name: rng.uniform(size=50) for name in names})
    with pytest.raises(CellfedError, match=f"cannot infer.*{option}"):
        infer_data_settings("a.csv")
    assert not Path("mine.toml").exists()
    assert infer_data_settings("a.csv", option, names[-1])["features"] == names[:-1]


@pytest.mark.parametrize(
    ("column", "cell", "expected_message"),
    [("time", "s", "'s' is not a time"), ("ue", "", "the value is missing"), ("a", "inf", "inf is not a finite")],
)
def test_single_invalid_cell_is_reported_without_changing_column_roles(rng, column, cell, expected_message):
    columns = {
        "time": generate_timestamps(240),
        "ue": ROW_INDICES % 3,
        "a": rng.normal(size=240),
        "target": rng.normal(size=240),
    }
    write_csv("a.csv", **{**columns, column: np.where(ROW_INDICES == 7, cell, np.asarray(columns[column]).astype(str))})
    with pytest.raises(CellfedError, match=f"line 9, column '{column}': {expected_message}"):
        infer_data_settings("a.csv")


def run_cli(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout


def generate_path_losses(rng):
    distance, site = 5 + 5 * (ROW_INDICES // 3 % 40), ROW_INDICES // 120
    loss = 40 + 28 * np.log10(distance) + rng.normal(0, 4, 240)
    return {"site": site, "Distance (m)": distance, "Path loss (dB)": loss.round(1)}, loss


@pytest.mark.parametrize(
    ("transform", "is_feature"),
    [
        (lambda loss: 23 - loss.round(1), False),
        (lambda loss: (loss / 8).round(2), False),
        (lambda loss: (23 + 7 * (ROW_INDICES // 120) - loss).round(), False),
        (lambda loss: np.where(ROW_INDICES % 9 == 0, -999, 23 - loss), False),
        (lambda loss: (23 - loss + np.sin(ROW_INDICES) / 2).round(1), True),
        (lambda loss: loss > 90, True),
    ],
)
def test_transformed_copy_of_the_target_is_not_a_feature(rng, transform, is_feature):
    columns, loss = generate_path_losses(rng)
    write_csv("a.csv", **columns, other=transform(loss))
    assert ("other (Path loss (dB) in another form)" in run_cli("init", "a.csv")) != is_feature
    data = infer_data_settings("a.csv")
    assert (data["features"], data["keep_together"]) == (["Distance (m)", *["other"] * is_feature], ["Distance (m)"])


def test_check_reports_a_target_copy_except_when_forecasting(rng):
    columns, loss = generate_path_losses(rng)
    write_csv("a.csv", **columns, rx=(23 - loss).round(1))
    infer_data_settings("a.csv")
    assert "rx gives Path loss (dB) exactly" in run_cli("check", "mine.toml", "--set", 'data.features=["rx"]')
    Path("mine.toml").unlink()
    assert "rx" in infer_data_settings("a.csv", "--order-by", "row", "--window", "3")["features"]
    assert "exactly" not in run_cli("check", "mine.toml")


@pytest.mark.parametrize("noise_columns", [[], ["u", "v"]])
def test_noiseless_data_retains_its_only_predictive_feature(rng, noise_columns):
    x = rng.normal(size=240)
    write_csv("a.csv", a=x, **{name: rng.normal(size=240) for name in noise_columns}, target=2 * x + 1)
    assert "a gives target exactly" in run_cli("init", "a.csv")
    assert infer_data_settings("a.csv")["features"] == ["a", *noise_columns]


@pytest.mark.parametrize("names", [["b3001", "b3002", "b3003"], ["eduroam", "Guest"], ["RSRP"]])
def test_value_far_below_the_readings_is_a_missing_marker(rng, names):
    write_csv("a.csv", **(power_columns := generate_power_columns(rng, names, -200)), target=rng.normal(size=240))
    min_power = min(values[values > -200].min() for values in power_columns.values())
    assert infer_data_settings("a.csv")["missing"] == {"marker": -200, "fill": min_power - 1}


@pytest.mark.parametrize("options", [[], ["--target", "x", "--target", "y"]])
@pytest.mark.parametrize(
    "transmitter_column", [{"mac": [f"aa:bb:cc:00:00:0{n % 6}" for n in ROW_INDICES]}, {"anchor_id": ROW_INDICES % 6}]
)
def test_a_row_for_each_transmitter_must_be_pivoted(rng, transmitter_column, options):
    x, y = generate_positions(rng)
    write_csv("a.csv", scan=ROW_INDICES // 6, x=x, y=y, **transmitter_column, **generate_power_columns(rng, ["rssi"]))
    with pytest.raises(CellfedError, match="pivot it to a row per scan"):
        infer_data_settings("a.csv", *options)
    assert infer_data_settings("a.csv", "--target", "rssi")["features"] == ["x", "y"]


@pytest.mark.parametrize("summary_labels", [["Average"], ["Mean:", "Min", "Max"]])
def test_rows_of_statistics_do_not_become_subnodes(rng, summary_labels):
    write_csv(
        "a.csv",
        site=[*"AB" * 10, *summary_labels],
        a=rng.normal(size=20 + len(summary_labels)),
        target=rng.normal(size=20 + len(summary_labels)),
    )
    with pytest.raises(CellfedError, match=r"line 22.*marks a row of statistics"):
        infer_data_settings("a.csv")


def test_check_lists_the_categories_of_all_subnodes(rng):
    write_csv(
        "a.csv",
        site=ROW_INDICES // 120,
        mode=np.where((ROW_INDICES >= 120) & (ROW_INDICES % 2 == 0), "NR", "LTE"),
        target=rng.normal(size=240),
    )
    infer_data_settings("a.csv")
    assert "features  mode == LTE, mode == NR\n" in run_cli("check", "mine.toml")


def test_ambiguous_date_format_requires_an_option(rng):
    write_csv(
        "a.csv", date=[f"0{day}/03/2024" for day in range(1, 10)], a=rng.normal(size=9), target=rng.normal(size=9)
    )
    with pytest.raises(CellfedError, match="give --day-first or --month-first"):
        infer_data_settings("a.csv")
    assert infer_data_settings("a.csv", "--day-first")["day_first"] is True


@pytest.mark.parametrize(
    ("get_label", "is_feature"),
    [
        (lambda distance: np.digitize(distance, [150, 300]), False),
        (lambda distance: np.where(abs(distance - 200) < 100, "near", "far"), False),
        (lambda distance: np.digitize(distance + 60 * np.sin(ROW_INDICES), [150, 300]), True),
    ],
)
def test_a_feature_that_determines_the_label_is_excluded(rng, get_label, is_feature):
    distance = rng.uniform(50, 600, 240)
    write_csv("a.csv", span=distance, rssi=rng.normal(-50 - distance / 20, 4), label=get_label(distance))
    assert infer_data_settings("a.csv")["features"] == [*["span"] * is_feature, "rssi"]


def test_a_category_that_determines_the_label_is_excluded(rng):
    kind = rng.integers(6, size=240)
    write_csv("a.csv", kind=np.array(list("abcdef"))[kind], a=rng.normal(kind % 2), label=kind % 2)
    assert infer_data_settings("a.csv")["features"] == ["a"]


@pytest.mark.parametrize(("name", "is_shuffled"), [("Time", True), ("Timestamp", True), ("Time", False)])
def test_time_of_day_sets_order_by_only_for_sorted_rows(rng, name, is_shuffled):
    times = generate_timestamps(240, "%H:%M", step_s=60)
    write_csv(
        "a.csv",
        **{name: rng.permutation(times) if is_shuffled else times},
        a=rng.normal(size=240),
        label=ROW_INDICES % 2,
    )
    assert infer_data_settings("a.csv").get("order_by") == (None if is_shuffled else name)


@pytest.mark.parametrize(
    ("marker", "outlier", "expected"), [(-200, -199, {f"b{n}": [-200, -199] for n in range(3)}), (0, -4, 0)]
)
def test_frequent_missing_marker_is_detected_despite_outliers(rng, marker, outlier, expected):
    columns = generate_power_columns(rng, ["b0", "b1", "b2"], marker)
    columns["b0"][:4] = [outlier, outlier, outlier, -95]
    write_csv("a.csv", **columns, label=ROW_INDICES % 2)
    assert infer_data_settings("a.csv")["missing"] == {"marker": expected, "fill": -96}


def test_frequent_sentinel_is_detected_despite_outliers(rng):
    write_csv(
        "a.csv",
        temp=np.select([ROW_INDICES < 2, ROW_INDICES < 140], [-998, -999], rng.normal(20, 3, 240)),
        label=ROW_INDICES % 2,
    )
    assert infer_data_settings("a.csv")["missing"]["marker"] == {"temp": [-999, -998]}


@pytest.mark.parametrize(("labels", "test_path"), [({}, None), ({"label": "?"}, None), ({}, "a_val.csv")])
def test_an_unlabelled_test_file_is_skipped(rng, labels, test_path):
    for path in filter(None, ["a_train.csv", test_path]):
        write_csv(path, a=rng.normal(size=60), label=np.tile(["on", "off"], 30))
    write_csv("a_test.csv", a=rng.normal(size=60), **labels)
    assert infer_data_settings("a_train.csv").get("test_path") == test_path


def test_a_log_of_the_serving_cell_needs_no_pivot(rng):
    x, y = generate_positions(rng)
    write_csv("a.csv", x=x, y=y, pci=rng.integers(3, size=240), **generate_power_columns(rng, ["rsrp"]))
    assert infer_data_settings("a.csv", "--target", "x", "--target", "y")["features"] == ["rsrp"]


def test_scans_that_are_sorted_by_transmitter_need_a_pivot(rng):
    x, y = np.tile(generate_positions(rng)[:, :80], 3)
    write_csv(
        "a.csv", scan=ROW_INDICES % 80, x=x, y=y, beacon=ROW_INDICES // 80, **generate_power_columns(rng, ["rssi"])
    )
    with pytest.raises(CellfedError, match="pivot it to a row per scan"):
        infer_data_settings("a.csv")


def test_init_writes_no_scenario_that_check_rejects(rng):
    write_csv("a.csv", mode=rng.choice(["LTE", "lte", "nr"], 240), target=rng.normal(size=240))
    with pytest.raises(CellfedError, match=r"differ only in letter case.*--exact-names"):
        run_cli("init", "a.csv")
    assert not Path("a.toml").exists()
    assert infer_data_settings("a.csv", "--exact-names")["exact_names"] is True


@pytest.mark.slow
def test_settings_are_inferred_for_the_ucc_download_traces():
    zipfile.ZipFile(get_measured_data_path("ucc-5g/5G-production-dataset.zip")).extractall()
    data = infer_data_settings("5G-production-dataset/Download")
    assert (data["targets"], data["order_by"], data["categories"]) == (
        ["DL_bitrate"],
        "Timestamp",
        ["NetworkMode", "State"],
    )
    assert not [name for name in data["features"] if name.startswith("PING") or name.endswith(("HEX", "ID"))]
