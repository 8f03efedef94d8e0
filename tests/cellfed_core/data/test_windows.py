from pathlib import Path

import numpy as np
import pytest

import cellfed
from cellfed_core.config.schema.data import Data
from cellfed_core.data.readers.files import open_table
from cellfed_core.data.readers.times import read_times
from cellfed_core.errors import CellfedError
from tests.cellfed_core.data.tables import (
    FAST_SETTINGS,
    generate_ar1_series,
    generate_timestamps,
    get_splits,
    load_shards,
    train_on_file,
    write_csv,
)

INDICES = np.arange(100)
NO_SPLIT_SETTINGS = {"test_share": 0, "validation_share": 0}


def sort_by_target(rows):
    order = np.argsort(rows.targets[:, 0])
    return rows.features[order], rows.targets[order, 0]


def test_window_contains_past_features_and_targets_within_one_split():
    write_csv("d/a.csv", time=generate_timestamps(100), x=-INDICES, y=INDICES)
    shard = load_shards("d", order_by="time", window=3, horizon=2)["a"]
    assert shard.feature_names == ("x", "y")
    for rows, first, end in zip(get_splits(shard), (0, 65, 80), (65, 80, 100), strict=True):
        windows, targets = sort_by_target(rows)
        assert targets.tolist() == list(range(first + 4, end))
        assert windows[0].tolist() == [[-first, first], [-first - 1, first + 1], [-first - 2, first + 2]]
        assert (rows.last == rows.targets - 2).all()


def test_log_adds_a_column_and_target_log_applies_only_to_forecasts():
    write_csv("d/a.csv", x=[-9, 0, 99], y=[0, 9, 1])
    features = {"features": ["log(x)", "log(y)"], "order_by": "row", **NO_SPLIT_SETTINGS}
    assert load_shards("d", **features)["a"].feature_names == ("x", "log(x)")
    windows, _ = sort_by_target(load_shards("d", window=2, **features)["a"].training)
    assert windows[0] == pytest.approx(np.array([[-9, 0, -np.log(10), 0], [0, 9, 0, np.log(10)]]))


def test_target_is_not_a_feature_at_horizon_zero():
    write_csv("d/a.csv", x=-INDICES, y=INDICES)
    shard = load_shards("d", window=2, horizon=0, **NO_SPLIT_SETTINGS)["a"]
    windows, targets = sort_by_target(shard.training)
    assert (windows[0].tolist(), targets[0], shard.training.last) == ([[0], [-1]], 1, None)


@pytest.mark.parametrize(("max_gap", "dropped_targets"), [(None, [50, 51]), (100, [])])
def test_no_window_spans_a_long_gap(max_gap, dropped_targets):
    write_csv("d/a.csv", time=INDICES + 60 * (INDICES >= 50), y=INDICES)
    _, targets = sort_by_target(load_shards("d", window=2, max_gap=max_gap, **NO_SPLIT_SETTINGS)["a"].training)
    assert sorted(set(range(2, 100)) - set(targets)) == dropped_targets


def test_no_window_spans_two_files_or_two_interleaved_series():
    write_csv("train/a.csv", t=INDICES // 2, cell=INDICES % 2, y=INDICES // 2 + 1000 * (INDICES % 2))
    write_csv("test/a.csv", t=INDICES[:4] + 50, cell=7, y=INDICES[:4] + 50)
    shard = load_shards("train", test_path="test", order_by="t", window=2, keep_together=["cell"], validation_share=0)[
        "a"
    ]
    assert (len(shard.training), shard.test.targets.tolist()) == (96, [[52], [53]])
    assert (np.diff(shard.training.features[:, :, 0]) == 1).all()


def test_interleaved_series_are_rejected_but_coarse_timestamps_are_accepted():
    write_csv("d/a.csv", t=INDICES // 2, y=INDICES // 2 + 1000 * (INDICES % 2))
    with pytest.raises(CellfedError, match="seem to be 2 series that a window would mix"):
        load_shards("d", window=2)
    write_csv("d/a.csv", t=INDICES // 2, y=INDICES + 0.5)
    assert len(load_shards("d", window=2, **NO_SPLIT_SETTINGS)["a"].training) == 98


def test_gaps_are_forward_filled_and_missing_targets_are_not_scored():
    Path("d").mkdir()
    Path("d/a.csv").write_text("t,x,y\n0,-,0\n1,5,1\n2,-,-\n3,,3\n4,8,4\n")
    windows, targets = sort_by_target(load_shards("d", order_by="t", window=1, **NO_SPLIT_SETTINGS)["a"].training)
    assert targets.tolist() == [1, 3, 4]
    assert np.array_equal(windows[:, 0], [[np.nan, 0], [5, 1], [5, 3]], equal_nan=True)


def test_series_shorter_than_the_window_is_rejected():
    write_csv("d/a.csv", x=INDICES[:8], y=INDICES[:8])
    with pytest.raises(CellfedError, match="a window takes 11 rows"):
        load_shards("d", window=10)


def test_forecast_reports_last_value_baseline_and_predicts_each_row(rng):
    for name in "ab":
        write_csv(
            f"d/{name}.csv",
            time=generate_timestamps(400),
            mode=rng.choice(["LTE", "5G"], 400),
            y=50 + 9 * np.sin(np.arange(400) + rng.normal()),
        )
    result = train_on_file("d", order_by="time", window=3)
    assert result.trivial == pytest.approx(9 * np.sqrt(1 - np.cos(1)), rel=0.02)
    assert result.mean < result.trivial / 5 and "repeating the last value gives 6" in str(result)
    write_csv("new.csv", time=generate_timestamps(6)[::-1], mode="3G", y=(50 + 9 * np.sin(np.arange(6)))[::-1])
    forecast = result.model("a").predict_file("new.csv")[::-1, 0]
    assert np.isnan(forecast[:2]).all() and forecast[2:] == pytest.approx(50 + 9 * np.sin(np.arange(3, 7)), abs=2)
    assert result.evaluate("d")["subnodes"]["a"]["test_rows"] == 397


def test_a_series_as_an_array_is_forecast_and_predicts_from_a_window():
    series = 900 + 50 * np.sin(np.arange(400) / 3)
    result = cellfed.simulate(data={"a": (series, series)}, set=FAST_SETTINGS | {"data.window": 4})
    assert result.model("a").predict(series[None, 10:14, None]).item() == pytest.approx(series[14], abs=2)


def test_labels_are_forecast_from_previous_labels(rng):
    write_csv("d/a.csv", x=generate_ar1_series(rng, 200), y=np.tile(["idle", "idle", "busy", "busy"], 50))
    result = train_on_file("d", task="classification", window=2)
    assert (result.mean, result.trivial) == (1, 0.5)


def parse_times(texts, **columns):
    write_csv("t.csv", time=texts, **columns)
    with open_table(Path("t.csv"), Data()) as table:
        return read_times(table, [*columns, "time"])


@pytest.mark.parametrize(
    "time_format",
    [
        *("%Y-%m-%dT%H:%M:%SZ", "%Y-%m-%d %H:%M:%S.%f+01:00", "%Y.%m.%d_%H.%M.%S", "%Y/%m/%d %H:%M:%S", "%Y%m%d%H%M%S"),
        *("%Y%m%d_%H%M%S", "%d.%m.%Y %H:%M:%S", "%d/%m/%Y %H:%M:%S", "%m-%d-%Y %H:%M:%S", "%m/%d/%y %I:%M:%S %p"),
        *("%d-%b-%Y %H:%M:%S", "%a %b %d %H:%M:%S %Y", "%d %B %Y %H:%M:%S", "%H:%M:%S", "%Y-%m-%d-%H-%M-%S", "%s"),
    ],
)
def test_common_time_formats_parse_across_midnight(time_format):
    assert (
        np.diff(parse_times(generate_timestamps(8, time_format, step_s=45, start="2024-03-31T23:57:00"))).tolist()
        == [45] * 7
    )


def test_separate_date_column_and_time_zone_change_are_parsed():
    assert np.diff(parse_times(["23:59:59", "0:00:01"], date=["2024-01-31", "2024-02-01"])).tolist() == [2]
    assert np.diff(parse_times(["2024-10-27T02:59:00+02:00", "2024-10-27T02:00:00+01:00"])).tolist() == [60]


@pytest.mark.parametrize(
    ("texts", "expected_message"),
    [
        (["01/02/2024", "02/02/2024"], "line 3, column 'time': 02/02/2024 can be read in two ways; set data.day_first"),
        (["2024-02-28", "2024-02-30"], "line 3, column 'time': '2024-02-30' is not a time"),
        (["1", "-", "3"], "line 3, column 'time'"),
    ],
)
def test_ambiguous_or_invalid_time_is_reported(texts, expected_message):
    with pytest.raises(CellfedError, match=expected_message):
        parse_times(texts)


@pytest.mark.parametrize(
    "texts",
    [
        ["2024-11-03T01:59:00-0400", "2024-11-03T01:00:00-0500"],
        ["2024-11-03 01:59:00-04", "2024-11-03 01:00:00-05"],
        ["2024-11-03T01:59-04:00", "2024-11-03T06:00Z"],
        ["20241103T015900-0400", "20241103T060000"],
        ["03 Nov 2024 07:59:00.0 +0200", "03 Nov 2024 06:00:00"],
    ],
)
def test_utc_offset_applies_only_to_its_row(texts):
    assert parse_times(texts).tolist() == [1730613540, 1730613600]
