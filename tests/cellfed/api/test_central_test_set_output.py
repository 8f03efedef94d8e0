"""The output of a run with a central test set, and `evaluate` on data frames."""

import numpy as np
import pandas as pd
import pytest

import cellfed

FRAME = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 3)), columns=["a", "b", "y"]).assign(site="north")
ROWS = FRAME[["a", "b"]], FRAME["y"]


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    test_data = {"server": (ROWS[0] + 1, ROWS[1])}
    return cellfed.simulate(
        data={"north": ROWS}, test_data=test_data, set={"rounds": 1}, out=tmp_path_factory.mktemp("run")
    )


def test_members_without_test_rows_cause_no_warning(result):
    assert result.summary["metric"]["left_out"] == ["north"]
    assert "Excluded" not in str(result)


def test_evaluate_ignores_extra_data_frame_columns(result):
    expected = np.sqrt(np.mean((result.model().predict(ROWS[0]) - ROWS[1]) ** 2))
    assert result.evaluate((FRAME[["site", "b", "a"]], ROWS[1]))["metric"]["mean"] == pytest.approx(expected)
    with pytest.raises(cellfed.CellfedError, match="is a single data frame"):
        result.evaluate(FRAME)
