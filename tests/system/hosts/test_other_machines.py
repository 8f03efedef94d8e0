"""Each node runs on a separate machine that has only the keys of its role."""

import json
import shutil
from contextlib import ExitStack

import pytest

from tests.requirements import skip_unless
from tests.system.hosts.machines import CELLFED_COMMAND, create_machine, run_ip_command
from tests.system.hosts.waiting import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

# The central node's machine has host number 1 in each network.
CORE_NETWORK, SITE_NETWORK, REMOTE_NETWORK = "10.9.1", "10.9.2", "10.9.3"
INITIAL_SUBNODE_COUNT = 3


@pytest.fixture
def machine_factory(tmp_path):
    with ExitStack() as stack:
        yield lambda name: stack.enter_context(create_machine(tmp_path / name))


def start_services(machine_factory, *settings):
    """Start the services. Redis listens only on the network of the initial subnodes."""
    skip_unless(shutil.which("redis-server"), "needs redis-server")
    central, core, site = machine_factory("centre"), machine_factory("core"), machine_factory("site")
    central.connect_to(core, CORE_NETWORK)
    central.connect_to(site, SITE_NETWORK)
    central.run(*CELLFED_COMMAND, "keys")
    keys = central.home / "state/keys"
    shutil.move(keys / "manager", core.home / "state/keys/manager")
    shutil.move(keys / "subnode", site.home / "state/keys/subnode")

    redis = f"--bind {SITE_NETWORK}.1 --port 0 --tls-port 6379 --tls-auth-clients no".split()
    files = ["--tls-cert-file", keys / "redis/certificate.pem", "--tls-key-file", keys / "redis/private_key.pem"]
    central.start("redis-server", keys / "redis/redis.conf", *redis, *files)
    addresses = [
        "--listen=0.0.0.0:50051",
        f"--manager={CORE_NETWORK}.2:50052",
        f"--redis=rediss://{SITE_NETWORK}.1:6379",
    ]
    overrides = [f"--set={setting}" for setting in (f"federation.subnodes={INITIAL_SUBNODE_COUNT}", *settings)]
    nodes = [
        core.start(*CELLFED_COMMAND, "ai-mgmt-node", f"--listen={CORE_NETWORK}.2:50052"),
        central.start(*CELLFED_COMMAND, "central-node", "positioning", "--out=run", *addresses, *overrides),
    ]
    wait_until(
        lambda: not central.run(*CELLFED_COMMAND, "health", "127.0.0.1:50051", check=False).returncode, "the start"
    )
    return central, site, nodes


def read_present_members(central):
    status = central.home / "run/status.json"
    subnodes = json.loads(status.read_text())["subnodes"] if status.exists() else {}
    return {subnode for subnode, entry in subnodes.items() if entry["present"]}


def test_invited_remote_subnode_attaches_and_reconnects_after_link_failure(machine_factory):
    central, site, nodes = start_services(machine_factory, "rounds=60", "federation.min_round_s=1")
    nodes.append(
        site.start(*CELLFED_COMMAND, "subnode", f"--central={SITE_NETWORK}.1:50051", f"--count={INITIAL_SUBNODE_COUNT}")
    )
    initial_subnodes = wait_until(lambda: read_present_members(central), "the initial subnodes")

    remote = machine_factory("far")
    interface = central.connect_to(remote, REMOTE_NETWORK)
    central.run(*CELLFED_COMMAND, "invite", "--output", remote.home / "lab.invitation")
    nodes.append(
        remote.start(*CELLFED_COMMAND, "subnode", f"--central={REMOTE_NETWORK}.1:50051", "--keys=lab.invitation")
    )
    (invited_subnode,) = wait_until(lambda: read_present_members(central) - initial_subnodes, "the invited subnode")

    run_ip_command(f"-n {remote.namespace} link set {interface} down")
    wait_until(lambda: read_present_members(central) == initial_subnodes, "the heartbeat timeout", poll_interval_s=0.2)
    run_ip_command(f"-n {remote.namespace} link set {interface} up")

    assert [node.wait() for node in nodes] == [0] * 4
    summary = json.loads((central.home / "run/summary.json").read_text())
    assert summary["subnodes"].keys() == {invited_subnode, *initial_subnodes}
    assert summary["subnodes"][invited_subnode]["present"]
    trace = [json.loads(line) for line in (central.home / "run/trace.jsonl").read_text().splitlines()]
    presence_events = [
        (line["message"], *line["destinations"]) for line in trace if line["message"] in ("Left", "Returned")
    ]
    assert presence_events == [("Left", invited_subnode), ("Returned", invited_subnode)]
    # The invited subnode cannot reach Redis, so it receives the broadcasts as gRPC repairs.
    assert {line["destinations"][0] for line in trace if line.get("repair")} == {invited_subnode}


def test_joining_requires_an_invitation_from_this_cluster_and_tls(machine_factory):
    central, _, _ = start_services(machine_factory)
    remote, address = machine_factory("far"), f"{REMOTE_NETWORK}.1:50051"

    def run_failing_command(*arguments):
        completed = remote.run(*CELLFED_COMMAND, *arguments, check=False)
        assert completed.returncode == 1
        (line,) = completed.stderr.splitlines()
        return line

    invitation = json.loads(central.run(*CELLFED_COMMAND, "invite").stdout)
    (remote.home / "good").write_text(json.dumps(invitation))
    (remote.home / "mistyped").write_text(json.dumps(invitation | {"join_token": "x"}))
    assert "cannot reach" in run_failing_command("subnode", "--central", address, "--keys=good", "--wait=0")

    central.connect_to(remote, REMOTE_NETWORK)
    assert "uses different keys" in run_failing_command("subnode", "--central", address)
    assert "token is wrong" in run_failing_command("subnode", "--central", address, "--keys=mistyped")
    assert "no operator_token" in run_failing_command("status", "--central", address, "--keys=good")
    handshake = f"""
import json, socket, ssl
context = ssl.create_default_context(cadata=json.load(open("good"))["authority"])
context.set_alpn_protocols(["h2"])
print(context.wrap_socket(socket.create_connection(("{REMOTE_NETWORK}.1", 50051)), \
server_hostname="central-node").version())
"""
    assert remote.run(CELLFED_COMMAND[0], "-c", handshake).stdout == "TLSv1.3\n"
