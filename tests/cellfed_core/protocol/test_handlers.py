"""Each node receives the messages of a real run, one of which Hypothesis has mutated."""

import asyncio
import os
from contextlib import suppress
from dataclasses import dataclass, field

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ai_mgmt_node.service.node import ManagementNode
from cellfed_core.errors import CellfedError
from cellfed_core.protocol import pb
from tests.cellfed_core.protocol.messages import (
    assert_bounded_memory,
    build_replacement_strategy,
    build_seeded_settings,
)
from tests.cluster import LINEAR, Cluster, InterceptedLink, make_linear_data

pytestmark = pytest.mark.thorough

EXAMPLE_COUNT = int(os.environ.get("CELLFED_TEST_EXAMPLES", "60"))  # raise it for a deeper search
DATA = make_linear_data({"a": 1, "b": 1, "c": -1}, row_count=30)
# Every message type occurs: tests, both model types, differences, repairs, and the catch-up of a late subnode.
SETTINGS = {
    "rounds": 4,
    "federation.subnodes": 2,
    "federation.measure_every": 1,
    "federation.deadline_s": 5,
    "training.iterations": 1,
    "tests.every": 2,
    "attach": {"threshold": 0.0, "catch_up_cap": 1},
    "uplink.compression": "topk",
    "radio": {"broadcast_loss": 0.3, "samples_per_s": 100},
    "events": [{"round": 2, "subnode": "c", "action": "attach"}],
}


@dataclass
class TrafficInterceptor:
    """Records the messages at one point, and optionally substitutes `replacements` for the message at `index`."""

    index: int = -1
    replacements: list = field(default_factory=list)
    messages: list = field(default_factory=list)

    def __call__(self, message):
        self.messages.append(message)
        return self.replacements if len(self.messages) - 1 == self.index else [message]

    def draw_mutation(self, data):
        body_type = data.draw(st.sampled_from(sorted({type(message.body).__name__ for message in self.messages})))
        index = data.draw(
            st.sampled_from(
                [
                    position
                    for position, recorded_message in enumerate(self.messages)
                    if type(recorded_message.body).__name__ == body_type
                ]
            )
        )
        return TrafficInterceptor(index, data.draw(build_replacement_strategy(self.messages[index])))


def build_linear_cluster(path):
    return Cluster(path, LINEAR, SETTINGS, DATA)


def build_echo_cluster(path):
    """Use the echo learner, since a real one would build and train any model that a mutated message specifies."""
    events = [{"round": 2, "subnode": "ue-003", "action": "attach"}]
    overrides = {"federation.method": "individualized", "model.megabytes": 0.0002, "downlink.compression": "topk"}
    return Cluster(path, "echo", SETTINGS | overrides | {"events": events})


def run_cluster(cluster, subnode, uplink=None, downlink=None, to_manager=None):
    """Run `cluster` and restart rejected subnodes, so that only a crash or a hang can prevent completion."""
    link_factory = cluster.create_connector

    def build_tampered_link_factory(node):
        async def open_link():
            return InterceptedLink(await link_factory(node)(), to_manager)

        return open_link if node == "manager" and to_manager else link_factory(node)

    def wrap_link(link):
        if downlink:
            deliver = link.enqueue_message
            link.enqueue_message = lambda message: [deliver(item) for item in downlink(message)]
        return InterceptedLink(link, uplink) if uplink else link

    async def keep_running(name):
        with suppress(CellfedError, OSError):  # the two that `cellfed` reports in one line
            await cluster.start_subnode(name, wrap_link if name == subnode else lambda link: link)
        while not cluster.training.done():
            await asyncio.sleep(1)
            with suppress(CellfedError):
                await cluster.start_subnode(name)

    async def start_subnodes(_):
        running = asyncio.gather(*map(keep_running, cluster.checked.started_ids))
        await asyncio.wait([running, cluster.training], return_when=asyncio.FIRST_COMPLETED)
        if running.done():
            running.result()

    cluster.create_connector = build_tampered_link_factory
    return cluster.run(start_subnodes, start=[], timeout_s=100)


def record_traffic(cluster, subnode, point):
    run_cluster(cluster, subnode, **{point: (traffic := TrafficInterceptor())})
    return traffic


@pytest.mark.parametrize("subnode", ["a", "c"], ids=["founder", "newcomer"])
def test_run_completes_for_any_subnode_message(tmp_path_factory, subnode):
    traffic = record_traffic(build_linear_cluster(tmp_path_factory.mktemp("recorded")), subnode, "uplink")
    assert {pb.TestResult, pb.LocalModelUpload, pb.Measurement} <= {type(item.body) for item in traffic.messages}

    @build_seeded_settings(EXAMPLE_COUNT // 2)
    @given(st.data())
    def check_example(data):
        cluster, uplink = build_linear_cluster(tmp_path_factory.mktemp("central")), traffic.draw_mutation(data)
        try:
            with assert_bounded_memory():
                assert run_cluster(cluster, subnode, uplink=uplink).summary["rounds"] == 4
        except CellfedError:  # an invalid initial model may fail the run, but only before round 1
            assert isinstance(uplink.replacements[0].body, pb.InitialModel)
            assert not cluster.central.get_status()["round"]

    check_example()


def test_management_node_answers_or_rejects_any_message(tmp_path_factory):
    traffic = record_traffic(build_linear_cluster(tmp_path_factory.mktemp("recorded")), "", "to_manager")

    @build_seeded_settings(EXAMPLE_COUNT)
    @given(st.data())
    def check_example(data):
        directory, interceptor = tmp_path_factory.mktemp("manager"), traffic.draw_mutation(data)
        node = ManagementNode(lambda run: directory / run)
        with assert_bounded_memory():
            for message in (item for original in traffic.messages for item in interceptor(original)):
                responses = list(node.handle_message(message))
                assert responses or isinstance(message.body, pb.LocalModelRelay)

    check_example()


def test_subnode_continues_or_exits_with_a_reason_for_any_message(tmp_path_factory):
    traffic = record_traffic(build_echo_cluster(tmp_path_factory.mktemp("recorded")), "ue-003", "downlink")

    @build_seeded_settings(EXAMPLE_COUNT // 2)
    @given(st.data())
    def check_example(data):
        cluster, downlink = build_echo_cluster(tmp_path_factory.mktemp("subnode")), traffic.draw_mutation(data)
        with assert_bounded_memory():
            result = run_cluster(cluster, "ue-003", downlink=downlink)
        assert result.summary["rounds"] == 4

    check_example()
