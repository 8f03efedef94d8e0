import runpy

import pytest

import cellfed
from tests.paths import ROOT

SMALL_SETTINGS = {"rounds": 5, "federation.subnodes": 2}


@pytest.mark.parametrize("start", [cellfed.simulate, pytest.param(cellfed.run, marks=pytest.mark.slow)])
def test_each_round_is_reported_once_and_in_order(start):
    rows = []
    assert start("echo", set=SMALL_SETTINGS, on_round=rows.append).rounds == rows != []


def test_callback_exception_aborts_the_run(tmp_path):
    def raise_key_error(row):
        raise KeyError(row["round"])

    with pytest.raises(KeyError, match="1"):
        cellfed.simulate("echo", set=SMALL_SETTINGS | {"rounds": 10**6}, on_round=raise_key_error, out=tmp_path)
    assert not (tmp_path / "summary.json").exists()


@pytest.mark.slow
def test_the_example_logs_to_tensorboard(tmp_path, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    monkeypatch.chdir(tmp_path)
    result = runpy.run_path(ROOT / "examples/log_to_tensorboard.py")["result"]
    logged = EventAccumulator("tensorboard/positioning").Reload().Scalars("mean")
    assert {event.step: event.value for event in logged} == pytest.approx(
        {row["round"]: row["mean"] for row in result.rounds}
    )
