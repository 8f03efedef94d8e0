"""The examples of docs/modules.md."""

import re
import runpy

import pytest
import torch

import cellfed
from tests.paths import ROOT


def test_documented_snippet_predicts_the_floor_of_a_cell(capsys):
    (snippet,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/modules.md").read_text(), re.DOTALL)
    exec(snippet, {})
    assert capsys.readouterr().out == "[1 2]\n"


def test_csi_feedback_has_an_encoder_for_each_cell_and_one_decoder(request):
    request.addfinalizer(lambda: cellfed.task.entries.pop("csi", None))
    result = runpy.run_path(str(ROOT / "examples/csi_feedback.py"))["result"]
    assert result.worst < -18 and all(row["metrics"]["sgcs"] > 0.98 for row in result.subnodes)
    north, east = (result.model(cell).module for cell in ("north", "east"))
    assert torch.equal(north.decoder.weight, east.decoder.weight)
    assert not torch.equal(north.encoder.weight, east.encoder.weight)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_lora_sends_only_its_adapters_after_the_start(capsys):
    pytest.importorskip("peft")
    result = runpy.run_path(str(ROOT / "examples/lora.py"))["result"]
    assert result.worst > 0.9 and "a matter of coverage" in capsys.readouterr().out
    # Two matrices of rank 4 for the query and the value of 6 layers of width 384, and a head for 3 classes.
    adapter_bytes = 4 * (2 * 4 * 384 * 2 * 6 + 3 * 385)
    message_sizes = [record["bytes"] for record in result.trace() if record["round"] > 0 and "bytes" in record]
    assert adapter_bytes < max(message_sizes) < 1.05 * adapter_bytes
    assert max(record["bytes"] for record in result.trace("InitialModel")) > 400 * adapter_bytes
