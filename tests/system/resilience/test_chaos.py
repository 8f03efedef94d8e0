"""Seeded simulations with loss, delay, duplication, partitions, crashes and churn. Replay one with `-k seed123x`."""

import asyncio
import random
from collections import defaultdict

import pytest

from ai_mgmt_node.models.delivery import Deliveries
from cellfed_core.protocol import pb
from cellfed_core.transport.link import LinkClosedError
from subnode.learners.echo import EchoLearner
from tests.cluster import Cluster, read_model_bytes

ROUND_COUNT = 10
HEARTBEAT_S = 10
DEFAULT_SEED_COUNT, TOTAL_SEED_COUNT = 40, 1000


class UnreliableLink:
    def __init__(self, link, rng, are_faults_enabled):
        self._link, self._rng, self._are_faults_enabled = link, rng, are_faults_enabled
        self.limit_payload, self.close = link.limit_payload, link.close

    async def _inject_faults(self):
        await asyncio.sleep(self._rng.expovariate(200))
        if self._are_faults_enabled() and self._rng.random() < 0.01:
            # a connection reset, or a partition detected by the heartbeat
            await asyncio.sleep(self._rng.choice([0, HEARTBEAT_S]))
            self._link.close()
            raise LinkClosedError

    async def send(self, message):
        await self._inject_faults()
        for _ in range(1 + (isinstance(message.body, pb.LocalModelUpload) and self._rng.random() < 0.1)):
            await self._link.send(message)

    async def receive_message(self):
        message = await self._link.receive_message()
        await self._inject_faults()
        return message


def draw_radio_settings(rng):
    """Draw settings for packet errors and batteries under either timing, or for analog aggregation."""
    policies = ["all", "paoi", "efficiency", "deadline", "best_channel", "proportional_fair", "update_aware", "joint"]
    settings = {"selection.policy": rng.choice(policies), "radio.power_control": rng.random() < 0.3}
    if rng.random() < 0.25:
        methods = ["fedavg", "fedavgm"]
        return settings | {
            "uplink.access": "analog",
            "uplink.compression": "none",
            "federation.method": rng.choice(methods),
        }
    settings |= {"radio.packet_errors": rng.random() < 0.7, "radio.retransmissions": rng.choice([0, 2])}
    settings |= {"radio.waterfall_db": -5, "radio.cells": rng.choice([1, 3]), "radio.battery_j": rng.choice([3, 1e3])}
    if rng.random() < 0.6:
        settings |= {"federation.timing": "buffered", "federation.max_staleness": rng.choice([1, 50])}
    return settings


def draw_settings(rng):
    settings = {
        "rounds": ROUND_COUNT,
        "seed": rng.randrange(1000),
        "model.megabytes": 0.0004,
        "federation.subnodes": 4,
        "federation.quorum": rng.choice([1, 2]),
        "federation.method": rng.choice(["fedavg", "fedavgm", "individualized"]),
        "uplink.compression": rng.choice(["none", "topk"]),
        "downlink.compression": rng.choice(["none", "int8", "topk"]),
        "downlink.form": rng.choice(["weights", "difference"]),
        "selection.policy": rng.choice(["all", "paoi", "random"]),
        "radio": {"resource_blocks": 3, "broadcast_loss": 0.1, "samples_per_s": 100},
    }
    if (kind := rng.random()) < 0.1:
        return {key: value for key, value in settings.items() if key != "radio"} | {"federation.timing": "buffered"}
    return settings | draw_radio_settings(rng) if kind < 0.7 else settings


@pytest.fixture
def model_audit(monkeypatch):
    """Record the models that the management node published for each owner, and those that each subnode trained from."""
    published, used = defaultdict(set), []
    publish, train = Deliveries._get_or_encode_version, EchoLearner.train

    def record_publish(self, key, *arguments):
        delivered = publish(self, key, *arguments)
        published[key.owner].add(delivered.received.vector.tobytes())
        return delivered

    def record_training(jobs, thread_count):
        used.extend((job.learner._subnode_id, job.weights[pb.PART_WHOLE].tobytes()) for job in jobs)
        return train(jobs, thread_count)

    monkeypatch.setattr(Deliveries, "_get_or_encode_version", record_publish)
    monkeypatch.setattr(EchoLearner, "train", staticmethod(record_training))
    return published, used


async def restart_node(cluster, node, pause_s):
    if not cluster.directory.summary.exists():
        await cluster.crash_node(node)
        await asyncio.sleep(pause_s)
        getattr(cluster, f"start_{node}")()


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(seed, id=f"seed{seed}x", marks=[pytest.mark.slow] * (seed >= DEFAULT_SEED_COUNT))
        for seed in range(TOTAL_SEED_COUNT)
    ],
)
def test_run_with_injected_faults_ends_and_trains_only_from_published_models(seed, tmp_path, model_audit):
    rng, faults_enabled = random.Random(seed), [True]
    cluster = Cluster(tmp_path, "echo", draw_settings(rng))
    publish = cluster.broadcast_bus.publish_message

    async def publish_unreliably(channel, message):
        for _ in range(rng.choice([0, 1, 1, 1, 2])):
            await publish(channel, message)
        return True

    def start_unreliable_subnode(subnode):
        return cluster.start_subnode(subnode, lambda link: UnreliableLink(link, rng, lambda: faults_enabled[0]))

    async def inject_faults(_):
        running = [start_unreliable_subnode("") for _ in range(4)]
        for _ in range(8):
            await asyncio.sleep(rng.expovariate(2))
            fault = rng.choice(["central", "manager", "leave", "join"])
            if fault in ("central", "manager"):
                await restart_node(cluster, fault, rng.random())
            elif fault == "leave" and running:
                running.pop(rng.randrange(len(running))).cancel()
            else:
                running.append(start_unreliable_subnode(""))
        faults_enabled[0] = False
        while not cluster.training.done():  # restart terminated subnodes, as Compose does
            running = [task for task in running if not task.done()]
            running += [start_unreliable_subnode("") for _ in range(4 - len(running))]
            await asyncio.sleep(1)

    cluster.broadcast_bus.publish_message = publish_unreliably
    result = cluster.run(inject_faults, start=[])

    published, used = model_audit
    initial = next((cluster.directory.checkpoint / "variants").glob("*.weights")).read_bytes()
    assert used and all(model in published[""] | published[subnode] | {initial} for subnode, model in used)
    expected_round_count = result.summary["rounds"] if result.summary["stopped_by"] == "battery" else ROUND_COUNT
    assert [row["round"] for row in result.rounds] == list(range(1, expected_round_count + 1))


STATEFUL_SETTINGS = {
    "adaptive": {"tests.every": 2, "downlink.compression": "topk", "uplink.compression": "topk"},
    "ditto": {"training.optimizer": "adam", "training.learning_rate": 0.01},
    "fedper": {"training.momentum": 0.5},
}


@pytest.mark.parametrize("method", STATEFUL_SETTINGS)
def test_restarts_of_the_central_and_management_nodes_leave_the_models_unchanged(method, tmp_path):
    settings = {"rounds": 8, "federation.method": method, "federation.subnodes": 5, "model.hidden": [8]}
    settings |= {
        "radio.resource_blocks": 3,
        "training.iterations": 3,
        "data.generated.rows": 40,
        **STATEFUL_SETTINGS[method],
    }
    undisturbed = Cluster(tmp_path / "calm", "positioning", settings).run()
    rng = random.Random(0)

    async def crash_nodes(cluster):
        for _ in range(10):
            await asyncio.sleep(rng.uniform(0, undisturbed.summary["emulated_s"] / 4))
            await restart_node(cluster, rng.choice(["central", "manager"]), 0.3)

    disturbed = Cluster(tmp_path / "disturbed", "positioning", settings).run(crash_nodes)

    assert len(list(disturbed.trace("Resumed"))) >= 3
    assert read_model_bytes(disturbed.directory.path) == read_model_bytes(undisturbed.directory.path)
    assert [row["mean"] for row in disturbed.rounds] == [row["mean"] for row in undisturbed.rounds]
