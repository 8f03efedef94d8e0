"""Subnodes behind a router whose links are slow, deeply queued and lossy."""

import json
import shutil
import time
from contextlib import ExitStack

import pytest

from cellfed.api.results import Result
from tests.requirements import skip_unless
from tests.system.hosts.machines import CELLFED_COMMAND, create_machine, run_ip_command
from tests.system.hosts.waiting import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]

CENTRAL_NETWORK, SITE_NETWORK = "10.9.1", "10.9.2"  # the router is .1 on both
CENTRAL_ADDRESS = f"{CENTRAL_NETWORK}.2"


@pytest.fixture
def cell(tmp_path):
    skip_unless(all(map(shutil.which, ("tc", "iptables", "redis-server"))), "needs tc, iptables and redis-server")
    with ExitStack() as stack:
        yield ShapedCell(
            *(stack.enter_context(create_machine(tmp_path / name)) for name in ("centre", "router", "site"))
        )


class ShapedCell:
    def __init__(self, central_machine, router, site):
        self.central_machine, self.router, self.site = central_machine, router, site
        self.interfaces = [router.connect_to(central_machine, CENTRAL_NETWORK), router.connect_to(site, SITE_NETWORK)]
        self.result = Result(central_machine.home / "run")
        router.run("sh", "-c", "echo 1 > /proc/sys/net/ipv4/ip_forward")
        for endpoint, interface, network in zip(
            (central_machine, site), self.interfaces, (CENTRAL_NETWORK, SITE_NETWORK), strict=True
        ):
            # CUBIC fills the queue, and disabling segmentation offload makes the loss apply per packet.
            run_ip_command(f"-n {endpoint.namespace} route add 10.9.0.0/16 via {network}.1 congctl cubic")
            run_ip_command(f"-n {endpoint.namespace} link set {interface} gso_max_segs 1")

    def shape_traffic(self, megabits, queue_s=2, loss=0.02):
        for interface in self.interfaces:
            self.router.run(
                *f"tc qdisc add dev {interface} root tbf rate {megabits}mbit burst 4k latency {queue_s}s".split()
            )
        if loss:
            self.router.run(*f"iptables -A FORWARD -m statistic --mode random --probability {loss} -j DROP".split())

    def start(self, subnodes, megabytes, rounds):
        """Start the nodes. Each subnode is a separate process with separate connections."""
        central_machine, keys = self.central_machine, self.central_machine.home / "state/keys/redis"
        central_machine.run(*CELLFED_COMMAND, "invite", "--output", self.site.home / "invitation")
        tls = ["--tls-cert-file", keys / "certificate.pem", "--tls-key-file", keys / "private_key.pem"]
        central_machine.start(
            "redis-server", keys / "redis.conf", "--port", 0, "--tls-port", 6379, "--tls-auth-clients", "no", *tls
        )
        settings = {"rounds": rounds, "federation.subnodes": subnodes, "model.megabytes": megabytes}
        overrides = [f"--set={key}={value}" for key, value in (settings | {"federation.topology": "direct"}).items()]
        addresses = ["--listen=0.0.0.0:50051", f"--redis=rediss://{CENTRAL_ADDRESS}:6379"]
        join = [*CELLFED_COMMAND, "subnode", f"--central={CENTRAL_ADDRESS}:50051", "--keys=invitation", "--wait=120"]
        central = central_machine.start(*CELLFED_COMMAND, "central-node", "echo", "--out=run", *addresses, *overrides)
        return [central, *(self.site.start(*join) for _ in range(subnodes))]

    def count_present_subnodes(self):
        status = self.central_machine.home / "run/status.json"
        return status.exists() and sum(
            entry["present"] for entry in json.loads(status.read_text())["subnodes"].values()
        )


@pytest.mark.parametrize(
    ("megabits", "loss", "subnodes", "megabytes"),
    [(0.25, 0.02, 1, 1.2), (0.25, 0.02, 4, 0.3), (1, 0, 1, 1.65), (2, 0.02, 4, 2), (2, 0, 4, 2)],
)
def test_slow_link_causes_no_disconnect_and_no_broadcast_repair(cell, megabits, loss, subnodes, megabytes):
    cell.shape_traffic(megabits, loss=loss)
    nodes = cell.start(subnodes, megabytes, rounds=2)
    assert [node.wait() for node in nodes] == [0] * len(nodes)
    assert [entry["rounds_selected"] for entry in cell.result.summary["subnodes"].values()] == [2] * subnodes
    assert len(list(cell.result.trace("JoinRequest"))) == subnodes
    assert not any(record.get("repair") for record in cell.result.trace())


@pytest.mark.parametrize("megabytes", [0.001, 1.2], ids=["idle", "loaded"])
def test_link_failure_is_detected_within_15_seconds(cell, megabytes):
    cell.shape_traffic(0.5)
    cell.start(1, megabytes, rounds=10**6)
    wait_until(cell.count_present_subnodes, "the subnode")
    time.sleep(5)
    run_ip_command(f"-n {cell.router.namespace} link set {cell.interfaces[1]} down")
    link_down_time = time.monotonic()
    wait_until(lambda: not cell.count_present_subnodes(), "the central node to notice", poll_interval_s=0.1)
    print(f"noticed after {(elapsed_s := time.monotonic() - link_down_time):.1f} s")
    assert elapsed_s < 15


def test_subnode_stays_connected_through_consecutive_packet_losses(cell):
    """For 16 s only the subnode's empty ACK packets are forwarded, as during TCP backoff."""
    cell.shape_traffic(0.25, loss=0)
    nodes = cell.start(1, 1.2, rounds=1)
    wait_until(lambda: cell.count_present_subnodes() and any(cell.result.trace("TrainingInstruction")), "the upload")
    time.sleep(15)
    rule = f"FORWARD -s {SITE_NETWORK}.2 -m length --length 65:65535 -j DROP".split()
    cell.router.run("iptables", "-I", *rule)
    time.sleep(16)
    cell.router.run("iptables", "-D", *rule)
    assert [node.wait() for node in nodes] == [0, 0]
    assert len(list(cell.result.trace("JoinRequest"))) == 1
