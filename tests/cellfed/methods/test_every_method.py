"""For every method, real processes produce the simulated models, even if all are killed and resumed mid-run."""

import asyncio
import shutil

import pytest

import cellfed
from tests.cellfed.runtime.commands import RunProcess, run_to_completion
from tests.cluster import Cluster, read_model_bytes
from tests.requirements import skip_unless

METHODS = [name for name in cellfed.method.entries if not cellfed.method[name].pools_rows]
DEFAULT_SUITE_METHODS = ("scaffold",)
SCENARIOS = dict.fromkeys(METHODS, "positioning") | {"fedproto": "los"}
SETTINGS = {
    "rounds": 8,
    "federation.subnodes": 5,
    "federation.server_momentum": 0.5,
    "data.generated.rows": 40,
    "model.structure": "mlp",
    "model.hidden": [8],
    "training.optimizer": "sgd",
    "training.learning_rate": 0.05,
    "training.iterations": 4,
    "training.momentum": 0.5,
    "tests.every": 2,
    "uplink.compression": "topk",
    "downlink.form": "difference",
    "radio.resource_blocks": 3,
    "radio.time_scale": 0,
}


@pytest.mark.parametrize(
    "method", [pytest.param(name, marks=[pytest.mark.slow] * (name not in DEFAULT_SUITE_METHODS)) for name in METHODS]
)
def test_a_killed_run_resumes_to_the_simulated_models(method, tmp_path):
    skip_unless(shutil.which("redis-server"), "needs redis-server")
    settings = SETTINGS | {"federation.method": method, "federation.min_round_s": 0.1}
    with RunProcess(tmp_path, settings, scenario=SCENARIOS[method]) as run:
        run.wait_for_round(3)
    assert not run.directory.summary.exists()
    run_to_completion(tmp_path, settings, "--resume", scenario=SCENARIOS[method])
    assert read_model_bytes(tmp_path) == read_model_bytes(cellfed.simulate(SCENARIOS[method], set=settings).path)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.thorough
def test_restart_on_the_virtual_clock_with_a_late_subnode_matches_the_simulation(method, tmp_path):
    attach_settings = {"events": [{"round": 3, "subnode": "ue-006", "action": "attach"}], "attach.threshold": 0.0}
    settings = SETTINGS | attach_settings | {"federation.method": method, "attach.catch_up_cap": 1}

    async def restart_all_nodes(cluster):
        await cluster.wait_for_round(6)
        for node in ("central", "manager"):
            await cluster.crash_node(node)
        for task in cluster.tasks.values():
            task.cancel()
        await asyncio.sleep(1)
        cluster.start_manager()
        cluster.start_central()
        for subnode in cluster.checked.started_ids:
            cluster.start_subnode(subnode)

    killed, baseline = (
        Cluster(tmp_path, SCENARIOS[method], settings).run(restart_all_nodes),
        cellfed.simulate(SCENARIOS[method], set=settings),
    )
    assert any(killed.trace("Resumed")) and not any(baseline.trace("Rejected"))
    assert baseline.summary["subnodes"]["ue-006"]["rounds_selected"]
    assert read_model_bytes(killed.directory.path) == read_model_bytes(baseline.path)
