import numpy as np
import pytest

import cellfed
from cellfed_core.errors import CellfedError
from cellfed_core.radio.propagation.gain_map import GainMap

X_M, Y_M = np.linspace(-100, 100, 21), np.array([50.0, 0, -50])
# Cell 0 falls by 0.1 dB per metre eastwards and cell 1 westwards. Both fall by 0.01 dB per metre northwards.
GAIN_DB = -90 + np.array([-0.1, 0.1])[:, None, None] * X_M - 0.01 * Y_M[:, None]
ARRAYS = {"gain_db": GAIN_DB, "x_m": X_M, "y_m": Y_M, "sites_m": [[-100, 0], [100, 0]]}


def write_map(directory, **changes):
    np.savez(directory / "map.npz", **{name: value for name, value in (ARRAYS | changes).items() if value is not None})
    return directory / "map.npz"


def compute_loss_db(path, *points):
    return GainMap(path, 2).compute_typical_loss_db(np.array(points, complex), np.array([[0, 1]]))


def test_gains_are_interpolated_and_constant_beyond_the_edge(tmp_path):
    assert compute_loss_db(write_map(tmp_path), 25 + 20j, -900 - 900j) == pytest.approx(
        np.array([[92.7, 87.7], [79.5, 99.5]])
    )


def test_unreached_points_are_filled(tmp_path):
    gain_db = GAIN_DB.copy()
    gain_db[:, :, 0], gain_db[1, :, 10] = -np.inf, np.nan
    assert compute_loss_db(write_map(tmp_path, gain_db=gain_db), -100, 0) == pytest.approx(
        np.array([[81, 99], [90, 130]])
    )


def test_moving_subnodes_are_handed_over_and_the_map_is_traced(tmp_path):
    radio = {"gain_map": str(write_map(tmp_path)), "cells": 2, "mobility": "waypoints", "mobility_m_per_s": 300}
    settings = {"model.megabytes": 0.1, "federation.subnodes": 4, "rounds": 8, "radio": radio}
    result = cellfed.simulate("echo", set=settings)
    first, *later = (record["fields"] for record in result.trace("Positions"))
    assert first["sites"] == ARRAYS["sites_m"] and first["coverage"]["cell"][0][::20] == [0, 1]
    assert later and not any("coverage" in fields for fields in later)
    x_m, y_m = np.clip(first["x_m"], -100, 100), np.clip(first["y_m"], -50, 50)
    assert first["received_dbm"] == pytest.approx(33 - 90 + 0.1 * abs(x_m) - 0.01 * y_m, abs=0.1)
    handovers = [record["fields"] for record in result.trace("Handover")]
    assert handovers and all(fields["target_dbm"] > fields["serving_dbm"] + 3 for fields in handovers)


@pytest.mark.parametrize(
    ("changes", "expected_message"),
    [
        ({"x_m": None}, "no array 'x_m'"),
        ({"x_m": np.zeros(21)}, "x_m must be a vector"),
        ({"gain_db": GAIN_DB.transpose(0, 2, 1)}, r"not \(cells, 3, 21\)"),
        ({"gain_db": GAIN_DB[:1]}, "1 cells, but radio.cells is 2"),
        ({"gain_db": -GAIN_DB}, "not a loss or a ratio"),
        ({"gain_db": GAIN_DB * np.nan}, "no value above"),
        ({"gain_db": GAIN_DB * 1j}, "numeric arrays"),
        ({"gain_db": GAIN_DB.astype(object)}, "numeric arrays"),
        ({"sites_m": [[0, 0]]}, "sites_m must have"),
        ({"sites_m": [[0, 0], [500_100, 0]]}, r"sites_m\[1\] is 500000 m outside the grid"),
    ],
)
def test_invalid_map_is_rejected_with_the_cause(tmp_path, changes, expected_message):
    with pytest.raises(CellfedError, match=f"radio.gain_map: .*{expected_message}"):
        GainMap(write_map(tmp_path, **changes), 2)


def test_missing_or_truncated_file_is_rejected(tmp_path):
    with pytest.raises(CellfedError, match="No such file"):
        GainMap(tmp_path / "map.npz", 2)
    path = write_map(tmp_path)
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(CellfedError, match=r"expected an \.npz file"):
        GainMap(path, 2)


def test_site_near_the_grid_is_accepted(tmp_path):
    assert GainMap(write_map(tmp_path, sites_m=[[0, 0], [200, 100]]), 2).sites.tolist() == [0, 200 + 100j]
