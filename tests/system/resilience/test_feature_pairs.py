"""Every pair of features in docs/combinations.md runs, or is rejected with the documented message."""

import re

import numpy as np
import pytest
from safetensors.numpy import load_file

import cellfed
from cellfed_core.data.datasets import generators
from scripts.combinations_reference import COMBINATIONS_PAGE, ROWS, find_conflict, format_page, list_pairs

ROUND_COUNT = 4
SUBNODE_COUNT = 6
BASE_SETTINGS = {
    "rounds": ROUND_COUNT,
    "federation.subnodes": SUBNODE_COUNT,
    "model.hidden": [4],
    "training.iterations": 2,
    "tests.every": 2,
    "radio.environment": "umi",
}


def format_pair_id(label):
    return re.sub(r"\W+", "_", re.sub(r"\(.*\)", "", label)).strip("_")


def test_page_matches_the_declarations():
    assert COMBINATIONS_PAGE.read_text(encoding="utf-8") == format_page()


@pytest.mark.thorough
@pytest.mark.parametrize(("column", "row"), list_pairs(), ids=format_pair_id)
def test_pair_runs_or_is_rejected_as_documented(column, row, tmp_path, monkeypatch):
    monkeypatch.setattr(generators, "MAX_SHARDS", 16)  # Each start validates the id of every shard.
    monkeypatch.chdir(tmp_path)
    settings = BASE_SETTINGS | ROWS[column] | ROWS[row]
    if conflict := find_conflict(settings):
        with pytest.raises(cellfed.CellfedError, match=re.escape(conflict)):
            cellfed.simulate("clusters", set=settings, out="run")
        assert not (tmp_path / "run").exists()
        return
    if rate_table := settings.get("radio.rate_table"):
        rates = "".join(f"ue-{index:03},{index},10\n" for index in range(1, SUBNODE_COUNT + 1))
        (tmp_path / rate_table).write_text(f"subnode,uplink_mbps,downlink_mbps\n{rates}")
    if previous_directory := settings.get("model.start_from"):
        cellfed.simulate("clusters", set=BASE_SETTINGS | ROWS[column], out=previous_directory)
        settings |= {"privacy.epsilon": 200} if "privacy.epsilon" in settings else {}  # The budget of both runs.
    result = cellfed.simulate("clusters", set=settings, out="run")
    assert result.summary["rounds"] == ROUND_COUNT or result.summary["stopped_by"] == "target"
    assert len(result.summary["subnodes"]) == SUBNODE_COUNT
    assert np.isfinite(result.mean)
    assert all(np.isfinite(tensor).all() for tensor in load_file(result.directory.get_model_path()).values())
