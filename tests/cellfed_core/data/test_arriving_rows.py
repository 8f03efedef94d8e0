"""The splits, retention and drift tests of rows that arrive during a run."""

import numpy as np
import pytest

from cellfed_core.config.schema.data import Data
from cellfed_core.data.periods import select_current_rows
from cellfed_core.data.sources import load_private_shard
from cellfed_core.data.splitting.growth import restore_previous_parts
from subnode.data.drift import LOSS_Z_THRESHOLD, compute_rank_z_score, find_feature_shift


def write_rows(path, row_ids):
    path.write_text("t,month,x,y\n" + "".join(f"{row},{row // 40},{row},{row * 7 % 11}\n" for row in row_ids))


def load_shard(path, previous_hashes=None, period=0, **settings):
    data = Data(features=["x"], targets=["y"], split="random", growing=True, **settings)
    return restore_previous_parts(load_private_shard(data, 0, path, "a")[1], previous_hashes, data, True, period)


def list_row_ids(shard):
    return [sorted(rows.features[:, 0].astype(int).tolist()) for rows in shard.splits]


def test_new_file_of_a_time_series_adds_to_every_split(tmp_path):
    write_rows(tmp_path / "1.csv", range(100))
    _, hashes = load_shard(tmp_path, order_by="t")
    write_rows(tmp_path / "2.csv", range(100, 200))
    shard, _ = load_shard(tmp_path, hashes, 7, order_by="t")
    expected_ranges = ((0, 65), (65, 80), (80, 100))
    assert list_row_ids(shard) == [
        [*range(start, end), *range(100 + start, 100 + end)] for start, end in expected_ranges
    ]
    assert shard.test.periods.tolist() == [0] * 20 + [7] * 20


def test_rows_return_to_their_splits_after_a_file_was_truncated(tmp_path):
    write_rows(path := tmp_path / "rows.csv", range(100))
    first, hashes = load_shard(path)
    write_rows(path, range(10))
    _, hashes = load_shard(path, hashes, 1)
    write_rows(path, range(130))
    for first_ids, last_ids in zip(list_row_ids(first), list_row_ids(load_shard(path, hashes, 2)[0]), strict=True):
        assert set(first_ids) < set(last_ids)


def test_retention_keeps_the_newest_rows_of_each_split(tmp_path):
    write_rows(path := tmp_path / "rows.csv", range(200))
    shard, _ = load_shard(path)
    expected_ids = [ids[-count:] for ids, count in zip(list_row_ids(shard), (26, 6, 8), strict=True)]
    assert list_row_ids(select_current_rows(shard, 0, 0, 40)) == expected_ids


@pytest.mark.parametrize("order_by", ["t", "month"])
def test_replay_splits_each_period_in_time_order(tmp_path, order_by):
    write_rows(path := tmp_path / "rows.csv", range(120))
    shard, _ = load_shard(path, order_by=order_by, replay_by="month")
    assert list_row_ids(select_current_rows(shard, 0, 1, None))[2] == [*range(32, 40), *range(72, 80)]


def test_drift_tests_rarely_alarm_on_heavy_tails_and_detect_a_shift():
    rng = np.random.default_rng(0)
    z_scores = [compute_rank_z_score(rng.pareto(1.5, 16), rng.pareto(1.5, 30)) for _ in range(1000)]
    assert np.mean(np.array(z_scores) > LOSS_Z_THRESHOLD) < 0.005
    assert compute_rank_z_score(5 + rng.pareto(1.5, 16), rng.pareto(1.5, 30)) > LOSS_Z_THRESHOLD

    def draw_features(row_count):
        return np.c_[rng.pareto(2, (row_count, 5)), rng.random((row_count, 5)) < 0.02]

    assert sum(find_feature_shift(draw_features(20), draw_features(200)) is not None for _ in range(300)) <= 2
    assert find_feature_shift(draw_features(20) + 5 * np.eye(10)[3], draw_features(200))
