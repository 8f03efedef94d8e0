"""The Helm chart against a real API server."""

import base64
import json
import shutil
from functools import partial

import pytest

from cellfed_core.security.keys import generate_keys
from tests.deploy.packaging.kubernetes import CHART_PATH, HelmRelease, start_kubernetes
from tests.requirements import skip_unless
from tests.system.hosts.machines import CELLFED_COMMAND, create_machine
from tests.system.hosts.waiting import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

POD_COUNTS = {"central-node": 1, "ai-mgmt-node": 1, "subnode": 6, "redis": 1, "viewer": 1}


@pytest.fixture(scope="module")
def control_plane(tmp_path_factory):
    with create_machine(tmp_path_factory.mktemp("kubernetes") / "home") as host:
        start_kubernetes(host)
        yield host


@pytest.fixture
def release(control_plane):
    return HelmRelease(control_plane)


def get_pod_spec(release, component):
    return release.get_resources("pods", component)[release.wait_for_pending_pods(component, POD_COUNTS[component])[0]][
        "spec"
    ]


def get_secrets(release):
    return {name: secret["data"] for name, secret in release.get_resources("secrets").items()}


def write_keys(release, directory):
    for name, files in get_secrets(release).items():
        (role := directory / name.split("-")[1]).mkdir(parents=True)
        for file, content in files.items():
            (role / file).write_bytes(base64.b64decode(content))


def test_chart_passes_helm_lint(release):
    assert "0 chart(s) failed" in release.run_helm("lint", "--strict", CHART_PATH).stdout


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (["subnode.replica=3"], "replica"),
        (["settings={federation.central_nodes=3}"], "centralNode.count"),
        (["centralNode.count=3", "centralNode.addresses={a.example.org:1}"], "one address for each"),
    ],
)
def test_invalid_value_is_rejected(release, values, cause):
    assert cause in release.install_chart(*values, check=False).stderr
    assert not release.get_resources("jobs")


def test_every_option_renders_valid_manifests(release):
    options = [
        "data.configMap.name=rows",
        "plugins={/data/mine.py}",
        "settings={rounds=5,federation.topology=direct}",
        "imagePullSecrets[0].name=login",
        "storage.className=fast",
        "storage.runsAccessMode=ReadWriteMany",
        "centralNode.serviceType=NodePort",
        "subnode.stateClaim=states",
        "viewer.allowHosts={fl.example.org}",
    ]
    cells = [*options[:2], "centralNode.count=2", "centralNode.addresses={a.example.org:1,b.example.org:2}"]
    for selected_options in ([], options, cells):
        manifests = release.machine.home / "manifests.yaml"
        manifests.write_text(
            release.run_helm("template", "fl", CHART_PATH, *(f"--set={option}" for option in selected_options)).stdout
        )
        accepted = release.run_kubectl("create", "--dry-run=server", "--validate=strict", "--filename", manifests)
        assert ("ai-mgmt-node" in accepted) == (
            selected_options != options
        )  # The direct topology has no management node.


def test_each_pod_is_admitted_and_mounts_only_its_role_keys(release):
    release.install_chart()
    mounted = {
        component: [
            volume["secret"]["secretName"]
            for volume in get_pod_spec(release, component)["volumes"]
            if "secret" in volume
        ]
        for component in POD_COUNTS
    }
    assert mounted == {
        "central-node": ["fl-central-keys"],
        "ai-mgmt-node": ["fl-manager-keys"],
        "subnode": ["fl-subnode-keys"],
        "redis": ["fl-redis-keys"],
        "viewer": [],
    }


@pytest.mark.parametrize(
    ("values", "without_torch"),
    [
        ([], set()),
        (["serverImage=small"], {"central-node", "ai-mgmt-node", "viewer"}),
        (["serverImage=small", "data.configMap.name=code"], {"viewer"}),
        (["serverImage=small", "settings={personalization.similarity_of=outputs}"], {"viewer"}),
    ],
)
def test_servers_use_server_image_unless_torch_may_be_required(release, values, without_torch):
    release.install_chart(*values)
    images = {
        component: get_pod_spec(release, component)["containers"][0]["image"]
        for component in POD_COUNTS.keys() - {"redis"}
    }
    assert images == {component: "small" if component in without_torch else "cellfed:local" for component in images}


@pytest.mark.parametrize(
    ("values", "claim", "has_affinity"),
    [
        ([], "fl-subnode-state", True),
        (["storage.subnodeAccessMode=ReadWriteMany"], "fl-subnode-state", False),
        (["subnode.stateClaim=mine"], "mine", False),
    ],
)
def test_subnode_state_uses_a_persistent_volume(release, values, claim, has_affinity):
    release.install_chart(*values)
    pod = get_pod_spec(release, "subnode")
    (state,) = (volume for volume in pod["volumes"] if volume["name"] == "state")
    assert (state["persistentVolumeClaim"]["claimName"], "affinity" in pod) == (claim, has_affinity)
    assert ("fl-subnode-state" in release.get_resources("persistentvolumeclaims")) == (claim != "mine")


def test_revocations_use_a_persistent_volume(release):
    release.install_chart()
    pod = get_pod_spec(release, "central-node")
    (mount,) = (mount for mount in pod["containers"][0]["volumeMounts"] if mount["mountPath"] == "/state")
    (volume,) = (volume for volume in pod["volumes"] if volume["name"] == mount["name"])
    assert (volume["persistentVolumeClaim"]["claimName"], mount["subPath"]) == ("fl-runs", ".central-state")


def test_each_cell_service_selects_its_central_node(release):
    release.install_chart("centralNode.count=3")
    release.wait_for_pending_pods("central-node", 3)
    pods = release.get_resources("pods", "central-node").values()
    advertised_by_service = {
        f"--advertise={name}:50051": [
            argument
            for pod in pods
            for argument in pod["spec"]["containers"][0]["args"]
            if argument.startswith("--advertise")
            and service["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
        ]
        for name, service in release.get_resources("services", "central-node").items()
    }
    assert len(advertised_by_service.pop("--advertise=fl-central-node:50051")) == len(advertised_by_service) == 3
    assert advertised_by_service == {address: [address] for address in advertised_by_service}

    def mounts_runs(pod):
        return any(volume["name"] == "runs" for volume in pod["volumes"])

    assert mounts_runs(get_pod_spec(release, "ai-mgmt-node")) and "affinity" in get_pod_spec(release, "ai-mgmt-node")
    assert not any(mounts_runs(pod["spec"]) or "affinity" in pod["spec"] for pod in pods)


def test_scaling_adds_subnodes_to_the_same_run_and_none_is_replaced_once_training_has_ended(release):
    release.install_chart("subnode.replicas=2")
    jobs, initial_pods = release.get_resources("jobs").keys(), release.wait_for_pending_pods("subnode", 2)
    release.install_chart("subnode.replicas=3")
    assert release.get_resources("jobs").keys() == jobs
    assert set(initial_pods) < set(release.wait_for_pending_pods("subnode", 3))

    release.set_pod_phase(initial_pods[0], "Failed")
    first, second, straggler = release.wait_for_pending_pods("subnode", 3)
    release.set_pod_phase(first, "Succeeded")
    release.set_pod_phase(straggler, "Failed")
    for pod in (
        second,
        *release.wait_for_pending_pods("central-node", 1),
        *release.wait_for_pending_pods("ai-mgmt-node", 1),
    ):
        release.set_pod_phase(pod, "Succeeded")
    release.run_kubectl("wait", "--for=condition=Complete", "--timeout=5m", "jobs", "--all")
    assert len(release.get_resources("pods", "subnode")) == 4


def test_an_upgrade_replaces_the_jobs_but_keeps_the_keys_and_an_uninstall_keeps_the_results(release):
    release.install_chart()
    jobs, keys = release.get_resources("jobs").keys(), get_secrets(release)
    release.install_chart("settings={rounds=5}")
    assert len(release.get_resources("jobs").keys() - jobs) == len(release.get_resources("jobs")) == 3
    assert get_secrets(release) == keys

    release.run_kubectl("delete", "secret", "fl-subnode-keys")
    assert "only some of the key Secrets exist" in release.install_chart(check=False).stderr

    release.run_helm("uninstall", "fl")
    claims = release.get_resources("persistentvolumeclaims")
    assert {name for name in claims if "deletionTimestamp" not in claims[name]["metadata"]} == {
        "fl-runs",
        "fl-manager-state",
        "fl-subnode-state",
    }
    release.install_chart()
    assert not any(files == keys[name] for name, files in get_secrets(release).items())


def test_secrets_match_the_layout_of_cellfed_keys(release, tmp_path):
    def describe_key_files(directory):
        files = [path for path in directory.rglob("*") if path.is_file()]
        return {
            path.relative_to(directory): path.suffix == ".json" and set(json.loads(path.read_text())) for path in files
        }

    release.install_chart()
    write_keys(release, tmp_path / "chart")
    generate_keys(tmp_path / "command")
    assert describe_key_files(tmp_path / "chart") == describe_key_files(tmp_path / "command")


@pytest.mark.parametrize("cells", [1, 2])
def test_pod_commands_train_with_chart_secrets_and_pass_probes(release, tmp_path, cells):
    """Run the pods' commands as local processes; a second central node needs a different port."""
    skip_unless(shutil.which("redis-server"), "needs redis-server")
    release.install_chart(f"founders={cells}", "minRoundSeconds=0", "settings={rounds=3}", f"centralNode.count={cells}")
    write_keys(release, tmp_path / "keys")
    release.wait_for_pending_pods("central-node", cells)
    containers = [get_pod_spec(release, component)["containers"][0] for component in ("redis", "ai-mgmt-node")]
    containers += [pod["spec"]["containers"][0] for pod in release.get_resources("pods", "central-node").values()]
    containers += [get_pod_spec(release, "subnode")["containers"][0]] * cells
    hosts = dict.fromkeys((f"fl-{name}" for name in ("central-node-0", "central-node-1", *POD_COUNTS)), "127.0.0.1")

    def localize_arguments(container, arguments):
        port = ":50053" if "--cell=1" in container["args"] else ":50051"
        for name, replacement in ({"/keys": str(tmp_path / "keys"), ":9464": ":0", ":50051": port} | hosts).items():
            arguments = [argument.replace(name, replacement) for argument in arguments]
        return [*CELLFED_COMMAND, *arguments[1:]] if arguments[0] == "cellfed" else arguments

    def passes_liveness_probe(container):
        return not host.run(
            *localize_arguments(container, container["livenessProbe"]["exec"]["command"]), check=False
        ).returncode

    with create_machine(tmp_path / "pods") as host:
        host.environment["CELLFED_KEYS"] = str(tmp_path / "keys")
        processes = []
        for container in containers:
            is_probed = "livenessProbe" in container
            assert not (is_probed and passes_liveness_probe(container))
            processes.append(host.start(*localize_arguments(container, container["command"] + container["args"])))
            if is_probed:
                wait_until(partial(passes_liveness_probe, container), f"the probe of {container['name']}")
        assert {node.wait() for node in processes[1:]} == {0}

        status = json.loads(host.run(*CELLFED_COMMAND, "status", "--json").stdout)
        assert (status["state"], status["round"]) == ("finished", 3)
        trace = list(map(json.loads, host.run(*CELLFED_COMMAND, "trace", "--format=jsonl").stdout.splitlines()))
        assert len({record["source"] for record in trace if record["message"] == "TrainingInstruction"}) == cells
        assert not any(record.get("repair") for record in trace), "Redis did not deliver"
