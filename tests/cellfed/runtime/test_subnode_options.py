"""`cellfed subnode` with several `--central` addresses, and with `--models` in a run without `[privacy]`."""

import numpy as np
import pytest

import cellfed
from cellfed_core.transport.addresses import require_free_port
from tests.cellfed.runtime.commands import CommandProcess, format_set_options

pytestmark = pytest.mark.thorough


def test_subnode_uses_any_reachable_address_and_saves_its_model(tmp_path):
    settings = {"rounds": 2, "federation.subnodes": 2, "federation.topology": "direct", "federation.method": "fedrep"}
    models_directory = tmp_path / "models"
    reference = cellfed.simulate("beam", set=settings)
    models_directory.mkdir()
    previous_model = reference.directory.get_model_path("ue-001").read_bytes()
    (models_directory / "subnode-ue-001.safetensors").write_bytes(previous_model)

    address, *unused_addresses = (f"127.0.0.1:{require_free_port('127.0.0.1', 0)}" for _ in range(3))
    addresses = [f"--central={candidate}" for candidate in (unused_addresses[0], address, unused_addresses[1])]
    with (
        CommandProcess(
            "central-node", "beam", *format_set_options(settings), "--listen", address, "--out", tmp_path / "run"
        ) as central,
        CommandProcess("subnode", *addresses, "--count", 2, "--wait", 200, "--models", models_directory) as subnodes,
    ):
        subnodes.wait_for_exit()
        central.wait_for_exit()

    assert (models_directory / "subnode-ue-001.safetensors").read_bytes() == previous_model
    features = np.random.default_rng(0).normal(size=(50, 8))
    for subnode, pattern in (("ue-002", "subnode-ue-002.safetensors"), ("ue-001", "run-*/subnode-ue-001.safetensors")):
        (path,) = models_directory.glob(pattern)
        expected = cellfed.Result(tmp_path / "run").model(subnode).predict(features)
        np.testing.assert_array_equal(cellfed.load_model(path).predict(features), expected)
