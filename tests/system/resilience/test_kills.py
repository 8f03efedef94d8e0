"""Sends SIGKILL to real processes. The kill times are seeded, within the accuracy of the wall clock."""

import asyncio
import ctypes
import random
import shutil
import statistics
import time
from contextlib import suppress

import psutil
import pytest

import cellfed
from cellfed.runtime.services.subnodes import serve_subnodes
from tests.cellfed.runtime.commands import LONG_RUN_SETTINGS, CommandProcess, RunProcess
from tests.cluster import read_model_bytes
from tests.requirements import skip_unless

pytestmark = pytest.mark.thorough

KILL_TARGETS = ["central-node", "ai-mgmt-node", "redis-server"]
# Server momentum and error feedback in both directions, so that an incorrect rollback changes the models.
STATEFUL_SETTINGS = {"federation.subnodes": 4, "uplink.compression": "topk", "downlink.compression": "topk"}
ECHO_SETTINGS = STATEFUL_SETTINGS | {"rounds": 80, "federation.method": "fedavgm", "federation.min_round_s": 0.015}
POSITIONING_SETTINGS = STATEFUL_SETTINGS | {
    "rounds": 300,
    "data.generated.rows": 60,
    "model.hidden": [16],
    "training.iterations": 5,
}


@pytest.fixture(autouse=True)
def require_redis():
    skip_unless(shutil.which("redis-server"), "needs redis-server")


def run_with_kills(path, scenario, settings, target, kill_count):
    """Kill `target` `kill_count` times. Return the seconds from each kill until two more rounds have finished.

    Two rounds are awaited because the first may have been nearly complete.
    """
    rng, recovery_times_s = random.Random(target), []
    with RunProcess(path, settings, scenario=scenario) as run:
        for _ in range(kill_count):
            run.wait_for_round(run.finished_rounds + rng.randint(1, 4))
            process = run.wait_for_child(target)
            time.sleep(rng.uniform(0, 0.03))
            process.kill()
            killed_at = time.monotonic()
            run.wait_for_round(run.finished_rounds + 2)
            recovery_times_s.append(time.monotonic() - killed_at)
            run.wait_until(lambda: not process.is_running(), "the launcher noticed")  # noqa: B023
        assert run.wait_for_exit().count("is restarted") == kill_count
    undisturbed, disturbed = cellfed.simulate(scenario, set=settings), cellfed.Result(path)
    assert read_model_bytes(path) == read_model_bytes(undisturbed.directory.path)
    assert [(row["round"], row["mean"]) for row in disturbed.rounds] == [
        (expected_row["round"], expected_row["mean"]) for expected_row in undisturbed.rounds
    ]
    return recovery_times_s


@pytest.mark.parametrize("target", [*KILL_TARGETS, "subnode"])
def test_a_kill_leaves_the_models_unchanged(tmp_path, target):
    run_with_kills(tmp_path, "echo", ECHO_SETTINGS, target, kill_count=1)


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("target", KILL_TARGETS)
def test_twenty_kills_leave_the_models_unchanged_and_training_resumes_within_five_seconds(tmp_path, target):
    recovery_times_s = run_with_kills(tmp_path, "positioning", POSITIONING_SETTINGS, target, kill_count=20)
    print(f"{target}: median {statistics.median(recovery_times_s):.2f} s, longest {max(recovery_times_s):.2f} s")
    assert max(recovery_times_s) < 5


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("phase", ["founding", "closing"])
@pytest.mark.parametrize("target", KILL_TARGETS[:2])
def test_a_kill_before_the_first_round_or_after_the_last_leaves_the_models_unchanged(tmp_path, target, phase, seed):
    settings = STATEFUL_SETTINGS | {"rounds": 2, "federation.method": "individualized", "model.megabytes": 4}
    with RunProcess(tmp_path, settings) as run:
        process = run.wait_for_child(target)
        run.wait_until(
            run.directory.address.exists, "it listened", 0.005
        ) if phase == "founding" else run.wait_for_round(2)
        time.sleep(random.Random(seed).uniform(0, 0.3))
        with suppress(psutil.NoSuchProcess):  # it may have finished
            process.kill()
        run.wait_for_exit()
    assert read_model_bytes(tmp_path) == read_model_bytes(cellfed.simulate("echo", set=settings).directory.path)
    assert [row["round"] for row in cellfed.Result(tmp_path).rounds] == [1, 2]


@pytest.mark.slow
@pytest.mark.parametrize("after_round", [0, 1, 5, 6])
@pytest.mark.parametrize("method", ["local", "ditto", "fedper"])
def test_a_killed_subnode_host_loses_no_model(tmp_path, method, after_round):
    settings = POSITIONING_SETTINGS | {"rounds": 6, "federation.method": method, "training.iterations": 100}
    with RunProcess(tmp_path, settings, "--hosts", 2, scenario="positioning") as run:
        process = run.wait_for_child("subnode")
        run.wait_until(lambda: any(run.directory.checkpoint.glob(f"central/round.{after_round}.*")), "the round", 0.002)
        with suppress(psutil.NoSuchProcess):  # it may have finished
            process.kill()
        run.wait_for_exit()
    assert read_model_bytes(tmp_path) == read_model_bytes(cellfed.simulate("positioning", set=settings).directory.path)


def test_multicast_resumes_after_redis_restarts(tmp_path):
    def is_multicast_restored():
        deliveries = [record for record in run.trace("FederatedModelDelivery") if record["source"] == "central-node"]
        unicast_rounds = {record["round"] for record in deliveries if record["mode"] == "unicast"}
        return unicast_rounds and deliveries[-1]["round"] > max(unicast_rounds) + 2

    with RunProcess(tmp_path, LONG_RUN_SETTINGS) as run:
        run.wait_for_round(2)
        run.wait_for_child("redis-server").kill()
        run.wait_until(is_multicast_restored, "rounds needed no repair", poll_interval_s=0.3)
        assert not any(run.trace("Left"))


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "limit_s"), [("kill", 2), ("suspend", 15)])
def test_killed_or_suspended_subnode_is_detected_within_the_limit(tmp_path, fault, limit_s):
    with (
        RunProcess(tmp_path, LONG_RUN_SETTINGS) as run,
        CommandProcess("subnode", "--central", run.address, "--id", "ue-005") as external_subnode,
    ):
        external_subnode.wait_until(
            lambda: run.directory.trace.exists() and any(run.trace("Aggregation", node="ue-005")), "its upload", 0.2
        )
        getattr(external_subnode.process, fault)()
        fault_time = time.monotonic()
        run.wait_until(lambda: any(run.trace("Left")), "it was missed", poll_interval_s=0.1)
        print(f"{fault}: noticed after {(elapsed_s := time.monotonic() - fault_time):.2f} s")
        run.wait_for_round(run.finished_rounds + 2)
    assert elapsed_s < limit_s


@pytest.mark.slow
def test_a_subnode_that_computes_for_many_heartbeats_stays_connected(tmp_path):
    async def join_and_compute():
        subnode = asyncio.create_task(serve_subnodes(run.address, [("ue-004", None)]))
        await asyncio.to_thread(
            run.wait_until, lambda: any(run.trace("Aggregation", node="ue-004")), "it took part", 0.2
        )
        ctypes.PyDLL(None).sleep(45)  # holds the GIL, which blocks all Python threads
        await asyncio.to_thread(run.wait_for_round, run.finished_rounds + 3)
        assert not any(run.trace("Left"))
        subnode.cancel()

    with RunProcess(tmp_path, LONG_RUN_SETTINGS) as run:
        run.wait_for_round(1)
        asyncio.run(join_and_compute())
