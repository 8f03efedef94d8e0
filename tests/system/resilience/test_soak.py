"""Resource usage must not grow with the number of rounds or with subnode churn."""

import asyncio
import random
import time
from contextlib import suppress

import pytest

from cellfed.runtime.services.subnodes import serve_subnodes
from tests.cellfed.runtime.commands import RunProcess

SETTINGS = {
    "rounds": 10**6,
    "federation.subnodes": 4,
    "federation.method": "individualized",
    "uplink.compression": "topk",
}
WARMUP_ROUND_COUNT, ROUND_COUNT = 500, 2000
NODES = ["central-node", "ai-mgmt-node", "subnode", "redis-server"]


async def generate_churn(run, until_round, rng):
    """Until `until_round`, keep two extra subnodes on separate connections that disconnect after a few rounds."""

    async def cycle_subnodes(ids):
        while run.finished_rounds < until_round:
            leave_round = run.finished_rounds + rng.randint(1, 20)
            subnode, state_directory = f"ue-{rng.choice(ids):03}", run.directory.path / "guests"
            subnode_task = asyncio.create_task(
                serve_subnodes(run.address, [(subnode, None)], state_directory=state_directory)
            )
            while run.finished_rounds < leave_round:
                assert run.process.poll() is None
                await asyncio.sleep(0.01)
            subnode_task.cancel()
            with suppress(asyncio.CancelledError):
                await subnode_task

    await asyncio.gather(cycle_subnodes([5, 6, 7]), cycle_subnodes([8, 9, 10]))


def measure_resource_usage(run):
    """Return each node's minimum (RSS in MB, open files) over several samples, since a checkpoint write inflates
    one.
    """
    samples = []
    for _ in range(10):
        time.sleep(0.1)
        samples.append(
            [(process.memory_info().rss / 1e6, process.num_fds()) for process in map(run.wait_for_child, NODES)]
        )
    return {
        node: tuple(map(min, zip(*(sample[index] for sample in samples), strict=True)))
        for index, node in enumerate(NODES)
    }


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_memory_open_files_and_checkpoints_stay_flat_over_2000_rounds_with_churn(tmp_path):
    rng = random.Random(0)
    with RunProcess(tmp_path, SETTINGS) as run:
        run.wait_for_round(1)
        asyncio.run(generate_churn(run, WARMUP_ROUND_COUNT, rng))
        before = measure_resource_usage(run)
        asyncio.run(generate_churn(run, run.finished_rounds + ROUND_COUNT, rng))
        after = measure_resource_usage(run)
        assert "is restarted" not in run.output
    departure_count = len(list(run.trace("Left")))
    print(f"{run.finished_rounds} rounds, {departure_count} departures; (MB, open files) from {before} to {after}")
    assert departure_count > 100
    for node in NODES:
        assert after[node][0] < before[node][0] + 10, node
        assert after[node][1] <= before[node][1], node
    for directory in {path.parent for path in run.directory.checkpoint.rglob("round.*")}:
        assert len(list(directory.glob("round.*"))) <= 6  # three latest, two durable, and one being written
