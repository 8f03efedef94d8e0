"""Shard leases and radio interference after a central node is lost."""

import asyncio

import numpy as np
import pytest

from cellfed_core.config.schema.radio import Radio
from cellfed_core.protocol import pb
from cellfed_core.radio.network import RadioNetwork
from tests.cluster import Cluster
from tests.system.cells.network import MultiCellCluster

SETTINGS = {"rounds": 2, "federation.subnodes": 4, "model.megabytes": 0.0004}
NOISE_DBM = -174 + 60 + 9


class PausableLink:
    """Delays every send until `is_running` is set, as a suspended process does."""

    def __init__(self, link, is_running):
        self._link, self._is_running = link, is_running
        self.receive_message, self.limit_payload, self.close = link.receive_message, link.limit_payload, link.close

    async def send(self, message):
        await self._is_running.wait()
        await self._link.send(message)


@pytest.mark.parametrize("cell_count, crashed_node", [(2, "cell"), (2, "manager"), (1, "central")])
def test_a_subnode_whose_shard_was_leased_again_gets_a_free_one(tmp_path, cell_count, crashed_node):
    cluster_type = MultiCellCluster if cell_count > 1 else Cluster
    cluster = cluster_type(tmp_path, "echo", SETTINGS | {"federation.central_nodes": cell_count})
    tasks = []

    async def restart_before_the_start(cluster):
        is_running = asyncio.Event()
        is_running.set()
        tasks.extend(cluster.start_subnode(wrap_link=lambda link: PausableLink(link, is_running)) for _ in range(2))
        await asyncio.sleep(5)
        is_running.clear()
        if crashed_node == "cell":
            cluster.crash_cell(1)
            cluster.start_cell(1)
        elif crashed_node == "manager":
            await cluster.crash_manager()
            cluster.start_manager()
        else:
            await cluster.crash_node("central")
            cluster.start_central()
        await asyncio.sleep(5)
        tasks.extend(cluster.start_subnode() for _ in range(2))
        await asyncio.sleep(60)
        assert cluster.central.get_status()["waiting_for"].startswith("2 of the 4")
        is_running.set()
        await asyncio.gather(*tasks)

    result = cluster.run(restart_before_the_start, start=[], timeout_s=500)
    assert [subnode["present"] for subnode in result.summary["subnodes"].values()] == [True] * 4


def test_the_shard_of_a_member_in_handover_is_not_leased_to_a_newcomer(tmp_path):
    radio = {"environment": "umi", "radius_m": 60, "mobility_m_per_s": 30, "samples_per_s": 20}
    cluster = MultiCellCluster(
        tmp_path, "echo", SETTINGS | {"rounds": 12, "federation.central_nodes": 2, "radio": radio}
    )
    new_subnode_ids = []

    class RecordingLink(PausableLink):
        async def send(self, message):
            if isinstance(message.body, pb.JoinRequest):
                new_subnode_ids.append(message.body.subnode)
            await self._link.send(message)

    class SlowHandoverLink:
        def __init__(self, link):
            self._link, self.send, self.limit_payload, self.close = link, link.send, link.limit_payload, link.close

        async def receive_message(self):
            message = await self._link.receive_message()
            if isinstance(message.body, pb.HandoverCommand) and "" not in cluster.tasks:
                self._link.close()
                await asyncio.sleep(0.2)
                cluster.start_subnode(wrap_link=lambda link: RecordingLink(link, None))
                await asyncio.sleep(0.5)
            return message

    async def start_members(cluster):
        for subnode in cluster.checked.started_ids:
            cluster.start_subnode(subnode, SlowHandoverLink)
        await asyncio.gather(*cluster.tasks.values())

    cluster.run(start_members, start=[], timeout_s=1000)
    assert new_subnode_ids and not set(new_subnode_ids) & set(cluster.checked.started_ids)


def test_a_cell_interferes_only_while_its_central_node_is_up(tmp_path):
    radio = {"environment": "umi", "radius_m": 60, "mobility_m_per_s": 30, "samples_per_s": 20}
    cluster = MultiCellCluster(
        tmp_path, "echo", SETTINGS | {"rounds": 12, "federation.central_nodes": 2, "radio": radio}
    )

    async def wait_for_round(round_number):
        while not cluster.central.last_status or cluster.central.get_status()["round"] < round_number:
            await asyncio.sleep(0.05)

    async def restart_cell(cluster):
        await wait_for_round(2)
        cluster.crash_cell(1)
        await wait_for_round(6)
        cluster.start_cell(1)

    result = cluster.run(restart_cell)
    noise_rise_db = {}
    for record in result.trace("Positions"):
        fields = record["fields"]
        rises_db = np.subtract(fields["received_dbm"], fields["sinr_db"]) - NOISE_DBM
        noise_rise_db.setdefault(record["round"], []).extend(rises_db)
    assert noise_rise_db[5] == pytest.approx([0] * 4, abs=0.15)
    assert min(noise_rise_db[1]) > 3 and min(noise_rise_db[12]) > 3


def test_rates_with_one_active_cell_are_limited_by_noise_alone():
    settings = Radio(cells=3, fading=False)
    network, ids = RadioNetwork(settings, 0).restrict_to_cell(0), ["a", "b", "c"]
    initial = network.compute_channels(ids, 1, 0)
    network.links.set_active_cells([0])
    gains = network.compute_gains(ids, 0)
    assert not gains[:, 1:].any() and not network.links.estimate_interference_w(np.array([0])).any()
    isolated = network.compute_channels(ids, 1, 0)
    assert (isolated.uplink_bps >= initial.uplink_bps).all() and isolated.uplink_bps.sum() > initial.uplink_bps.sum()
    assert isolated.downlink_bps.sum() > initial.downlink_bps.sum()
    network.links.set_active_cells([0, 1, 2])
    np.testing.assert_array_equal(network.compute_channels(ids, 1, 0), initial)
