"""Categorical columns, columns that differ between files, near-duplicate names and beam power columns."""

import numpy as np
import pytest

from cellfed_core.errors import CellfedError
from tests.cellfed_core.data.tables import load_shards, open_file_source, train_on_file, write_csv

ROW_INDICES = np.arange(120)


@pytest.mark.parametrize("method", ["fedavg", "pooled"])
def test_text_becomes_categories_that_federate_by_name(rng, method):
    offset_by_mode = {"LTE": 0, "NR": 10, "UMTS": -10}
    for name, modes in {"a": ["LTE", "NR"], "b": ["UMTS", "LTE"]}.items():
        mode = rng.choice(modes, 120)
        write_csv(
            f"d/{name}.csv", mode=mode, x=(x := rng.normal(size=120)), y=x + np.vectorize(offset_by_mode.get)(mode)
        )
    model = train_on_file("d", {"federation.method": method}).model("a")
    assert sorted(model.feature_names) == ["mode == LTE", "mode == NR", "mode == UMTS", "x"]
    write_csv("new.csv", x=0, mode=["UMTS", "NR", "GSM"])
    assert model.predict_file("new.csv")[:2, 0] == pytest.approx([-10, 10], abs=1)


def test_numeric_column_is_categorical_when_listed_in_categories():
    write_csv("d/a.csv", band=[3, 20, 3], y=0)
    assert load_shards("d", categories=["band"], test_share=0, validation_share=0)["a"].feature_names == (
        "band == 20",
        "band == 3",
    )


@pytest.mark.parametrize(
    ("values", "expected_message"),
    [
        ([f"-{n} dBm" for n in ROW_INDICES % 40], "line 2, column 'x': '-0 dBm' is not a number"),
        ([f"scan {n}" for n in ROW_INDICES], "too many for categories"),
    ],
)
def test_numbers_with_a_unit_and_free_text_are_rejected_as_categories(values, expected_message):
    write_csv("d/a.csv", x=values, y=ROW_INDICES)
    with pytest.raises(CellfedError, match=expected_message):
        open_file_source("d")


@pytest.mark.parametrize("missing", [None, {"fill": -100}])
def test_files_with_different_access_points_federate_by_name(rng, missing):
    for name, access_point_ids in {"a": [1, 2, 3], "b": [4, 3, 2], "late": [3, 9, 2]}.items():
        powers = {f"AP{access_point_id}": rng.uniform(-90, -40, 200) for access_point_id in access_point_ids}
        write_csv(f"d/{name}.csv", **powers, y=powers["AP2"] - 2 * powers["AP3"])
    result = train_on_file(
        "d",
        {"rounds": 20, "events": [{"round": 5, "subnode": "late", "action": "attach"}]},
        features=["AP*"],
        missing=missing,
    )
    assert result.model().feature_names == ["AP1", "AP2", "AP3", "AP4"]
    assert len(result.subnodes) == 3 and result.worst < result.trivial / 8


def test_file_missing_a_required_column_is_rejected(rng):
    for name, column in {"a": "speed", "b": "speed", "c": "sped"}.items():
        write_csv(f"d/{name}.csv", **{column: rng.normal(size=120)}, AP1=-ROW_INDICES, y=rng.normal(size=120))
    assert [subnode["id"] for subnode in train_on_file("d", {"rounds": 1}).subnodes] == ["a", "b"]


@pytest.mark.parametrize("variant", ["lab", "Lab.", "\uff2c\uff41\uff42", "Lab\u3002"])
@pytest.mark.parametrize("column", ["ue", "y", "mode"])
def test_near_duplicate_names_are_both_reported(column, variant):
    write_csv(
        "a.csv",
        **{"ue": "a", "y": "b", "mode": "c", "x": ROW_INDICES, column: np.where(ROW_INDICES < 100, "Lab", variant)},
    )
    settings = {"task": "classification", "subnode_by": "ue"}
    with pytest.raises(CellfedError, match="differ only in letter case") as error_info:
        open_file_source("a.csv", **settings)
    assert "Lab'" in str(error_info.value) and f"{variant}'" in str(error_info.value)
    assert open_file_source("a.csv", exact_names=True, **settings).list_shard_ids()


@pytest.mark.parametrize(("first_beam_index", "unit"), [(None, "dB"), (0, "linear"), (1, "dB")])
def test_power_gap_is_computed_from_beam_power_columns(rng, first_beam_index, unit):
    angle = rng.uniform(0, 3, 200)
    gains_db = -60 - 6 * np.abs(angle[:, None] - np.arange(4))
    powers = {f"p{beam}": column for beam, column in enumerate((gains_db if unit == "dB" else 10 ** (gains_db / 10)).T)}
    write_csv(
        "d/a.csv",
        angle=angle,
        **powers,
        **({} if first_beam_index is None else {"y": gains_db.argmax(axis=1) + first_beam_index}),
    )
    result = train_on_file(
        "d",
        {"rounds": 1, "training.iterations": 3},
        task="beam",
        beam_powers=["p*"],
        targets=[] if first_beam_index is None else ["y"],
    )
    predicted_beams = result.model("a").predict(angle[:, None]).astype(int) - (first_beam_index or 0)
    gap_db = np.mean(gains_db.max(axis=1) - gains_db[np.arange(200), predicted_beams])
    assert result.evaluate("d")["all_rows"]["power_gap_db"] == pytest.approx(gap_db) and gap_db > 0
    assert "power_gap_db" in result.summary["metric"]["others"]
