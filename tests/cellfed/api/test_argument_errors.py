"""Argument errors that would otherwise produce a plausible but wrong result."""

import pytest
import torch
from torch import nn

import cellfed
from tests.cluster import make_linear_data

DATA = make_linear_data({"a": 1, "b": 1})


def test_an_optimizer_over_another_modules_parameters_is_rejected():
    module = nn.Linear(2, 1)
    with pytest.raises(cellfed.CellfedError, match="from the parameters that it is given"):
        cellfed.simulate(model=module, data=DATA, optimizer=lambda _: torch.optim.SGD(module.parameters(), lr=0.1))


def test_a_subnode_without_accepted_uploads_is_reported(tmp_path):
    (plugin := tmp_path / "faulty.py").write_text(
        "import cellfed\n\n@cellfed.method\nclass Faulty(cellfed.Method):\n"
        "    def train(self, local, received):\n"
        "        return {'model': local.fit(received['model']) * (1 / (local.id != 'b'))}\n"
    )
    result = cellfed.simulate(data=DATA, set={"rounds": 2, "plugins": [str(plugin)], "federation.method": "faulty"})
    assert "no upload of theirs counted; the trace says why: b" in str(result)


def test_an_unqualified_method_key_suggests_federation_method():
    with pytest.raises(cellfed.CellfedError, match=r"did you mean 'federation\.method'"):
        cellfed.simulate(data=DATA, set={"method": "fedavg"})
