"""`docker compose up -d` with no setting but the number of rounds."""

import json
import re

import pytest

from tests.system.hosts.waiting import wait_until

pytestmark = [pytest.mark.compose, pytest.mark.timeout(1800)]

ATTACH_STEPS = [f"S110{step_number}" for step_number in range(1, 8)]


def test_only_the_viewer_is_published_and_only_on_loopback(default_cluster):
    published = {
        (container["Config"]["Labels"]["com.docker.compose.service"], binding["HostIp"])
        for container in default_cluster.inspect_containers()
        for bindings in (container["HostConfig"]["PortBindings"] or {}).values()
        for binding in bindings
    }
    assert published == {("viewer", "127.0.0.1")}


@pytest.mark.parametrize(
    ("service", "roles"),
    [
        ("subnode", {"subnode"}),
        ("ai-mgmt-node", {"manager"}),
        ("central-node", {"central"}),
        ("redis", {"redis"}),
        ("viewer", set()),
    ],
)
def test_container_is_not_root_and_has_only_its_role_keys(default_cluster, service, roles):
    user, *files = default_cluster.run_compose(f"exec {service} sh -c", "id -u; find /keys -type f").split()
    assert user != "0"
    assert {file.split("/")[2] for file in files} == roles


@pytest.mark.parametrize("service", ["central-node", "ai-mgmt-node", "viewer"])
def test_a_server_has_no_torch(default_cluster, service):
    script = "from importlib.util import find_spec; print(find_spec('torch'))"
    assert default_cluster.run_compose(f"exec {service} python -c", script) == "None\n"


def test_command_reports_missing_torch(default_cluster):
    output = default_cluster.run_compose(
        "exec viewer sh -c", "cellfed simulate clusters --out /tmp/run 2>&1", check=False
    )
    assert "needs torch" in output and "Traceback" not in output


def test_subnode_has_only_join_credentials(default_cluster):
    keys = json.loads(default_cluster.run_compose("exec subnode cat /keys/subnode/keys.json"))
    assert keys.keys() == {"format_version", "authority", "join_token"}
    assert json.loads(default_cluster.run_compose("exec central-node cellfed invite")) == keys
    assert default_cluster.run_compose("exec subnode ls -A /runs") == ""


def test_grpc_and_redis_use_tls_with_the_generated_ca(default_cluster):
    handshakes = """
import json, socket, ssl
context = ssl.create_default_context(cadata=json.load(open("/keys/central/keys.json"))["authority"])
context.set_alpn_protocols(["h2"])
for host, port in ("central-node", 50051), ("ai-mgmt-node", 50052), ("redis", 6379):
    print(context.wrap_socket(socket.create_connection((host, port)), server_hostname=host).version())
"""
    assert default_cluster.run_compose("exec central-node python -c", handshakes).split() == ["TLSv1.3"] * 3


def test_redis_requires_a_password(default_cluster):
    output = default_cluster.run_compose(
        "exec redis redis-cli --tls --cacert /keys/redis/authority.pem ping", check=False
    )
    assert "NOAUTH" in output


@pytest.mark.parametrize(("service", "name"), [("central-node", "rounds_total"), ("ai-mgmt-node", "uploads_total")])
def test_metrics_are_served_inside_the_network(default_cluster, service, name):
    request_script = (
        f"import http.client as web; c = web.HTTPConnection('{service}', 9464); c.request('GET', '/metrics')"
    )
    text = default_cluster.run_compose(
        "exec central-node python -c", f"{request_script}; print(c.getresponse().read().decode())"
    )
    assert float(re.search(rf"^cellfed_{name} (\S+)$", text, re.MULTILINE)[1]) >= 1


def test_operator_commands_need_no_arguments(default_cluster):
    for service in ("central-node", "viewer"):
        assert "method adaptive" in default_cluster.run_compose(f"exec {service} cellfed status")
    assert default_cluster.run_compose("exec central-node cellfed test").startswith("To be tested: ")


def test_scaling_up_attaches_subnodes_to_the_running_job(default_cluster):
    initial_subnodes = default_cluster.get_status()["subnodes"].keys()
    (run,) = default_cluster.list_runs()

    default_cluster.run_compose("up -d --no-recreate --scale subnode=12")
    status = default_cluster.wait_for_round(member_count=12)
    newcomers = status["subnodes"].keys() - initial_subnodes
    wait_until(
        lambda: newcomers <= {record["source"] for record in default_cluster.read_trace("--step", "S1107")}, "uploads"
    )

    def has_planned_delivery(mode):
        records = default_cluster.read_trace("--message", "FederatedModelDelivery", "--step", "S24")
        return ("central-node", mode) in {
            (record["source"], record["mode"]) for record in records if not record.get("repair")
        }

    wait_until(lambda: has_planned_delivery("multicast"), "a global model")
    wait_until(lambda: has_planned_delivery("unicast"), "an individualized model")

    assert default_cluster.list_runs() == [run]
    assert len(newcomers) == 6
    ladder = default_cluster.run_compose("exec central-node cellfed trace --format ladder")
    assert set(ATTACH_STEPS) <= set(re.findall(r"S\d+", ladder))
    assert re.search(r"S1102.* broadcast .*GroupNumber", ladder)
    assert re.search(r"S24.* multicast group .*FederatedModelDelivery", ladder)
    assert re.search(r"S24.* unicast .*FederatedModelDelivery", ladder)
    for subnode in newcomers:
        subnode_ladder = default_cluster.run_compose("exec central-node cellfed trace --format ladder --node", subnode)
        assert list(dict.fromkeys(re.findall(r"S110\d", subnode_ladder))) == ATTACH_STEPS, subnode_ladder

    group_broadcasts = default_cluster.read_trace("--message", "GroupNumber", "--mode", "broadcast")
    assert newcomers <= {subnode for record in group_broadcasts for subnode in record["destinations"]}
    deliveries = default_cluster.read_trace("--message", "FederatedModelDelivery")
    multicast_receiver_count = sum(
        len(record["destinations"]) for record in deliveries if record["mode"] == "multicast"
    )
    assert sum(record.get("repair", False) for record in deliveries) < multicast_receiver_count, (
        "Redis delivered nothing"
    )
