"""The fading model and the analog scheme in docs/radio.md run unmodified, and runs with them resume exactly."""

import re

import pytest

import cellfed
from tests.cluster import read_model_bytes
from tests.paths import ROOT

SETTINGS = {"federation.subnodes": 4, "federation.method": "fedavg", "model.hidden": [8], "training.iterations": 2}
SETTINGS |= {"training.schedule": "constant", "radio.environment": "umi", "radio.mobility_m_per_s": 3}
ANALOG = {"uplink.access": "analog"}
BEST_CHANNEL = {"selection.policy": "best_channel", "radio.resource_blocks": 2, "radio.packet_errors": True}


@pytest.mark.thorough
@pytest.mark.parametrize(
    "overrides",
    [
        ANALOG | {"radio.fading_model": "blocked", "uplink.analog_scheme": "cophasing"},
        ANALOG | {"radio.fading_model": "jakes", "uplink.analog_scheme": "min_mse"},
        BEST_CHANNEL | {"radio.fading_model": "blocked"},
        BEST_CHANNEL | {"radio.fading_model": "jakes"},
    ],
)
def test_an_extended_run_equals_an_uninterrupted_one(tmp_path, overrides):
    snippets = re.findall(r"```python\n(.*?)```", (ROOT / "docs/radio.md").read_text(), re.DOTALL)
    (plugin_path := tmp_path / "physical_layer.py").write_text("".join(snippets))
    settings = SETTINGS | overrides | {"plugins": [str(plugin_path)]}
    expected = cellfed.simulate("clusters", set=settings | {"rounds": 4})
    cellfed.simulate("clusters", set=settings | {"rounds": 2}, out=tmp_path / "run")
    resumed = cellfed.simulate("clusters", set={"rounds": 4}, out=tmp_path / "run", resume=True)
    assert read_model_bytes(resumed.path) == read_model_bytes(expected.path)
    assert not any(expected.trace("RoundLost"))
