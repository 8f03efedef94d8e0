"""A real API server and its controllers on a machine with only loopback. With no kubelet, pods stay pending."""

import json
import secrets
import shutil

from cellfed_core.security.keys import generate_keys
from tests.paths import ROOT
from tests.requirements import skip_unless
from tests.system.hosts.waiting import wait_until

CHART_PATH = ROOT / "deploy/helm/cellfed"
REQUIRED_PROGRAMS = ("helm", "kubectl", "etcd", "kube-apiserver", "kube-controller-manager")
API_SERVER_URL = "https://127.0.0.1:6443"


def start_kubernetes(machine):
    skip_unless(all(map(shutil.which, REQUIRED_PROGRAMS)), f"needs {', '.join(REQUIRED_PROGRAMS)}")
    home, token = machine.home, secrets.token_hex(16)
    (home / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    generate_keys(home / "signing")  # Any key pair can sign service account tokens.
    configuration = {
        "current-context": "test",
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
        "clusters": [
            {"name": "test", "cluster": {"server": API_SERVER_URL, "certificate-authority": "tls/apiserver.crt"}}
        ],
        "users": [{"name": "admin", "user": {"token": token}}],
    }
    (home / "config").write_text(json.dumps(configuration))
    machine.environment["KUBECONFIG"] = str(home / "config")

    machine.start("etcd", "--data-dir=etcd", "--unsafe-no-fsync")
    server = machine.start(
        "kube-apiserver",
        "--etcd-servers=http://127.0.0.1:2379",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        "--service-cluster-ip-range=10.96.0.0/24",
        "--cert-dir=tls",
        "--token-auth-file=tokens.csv",
        f"--service-account-issuer={API_SERVER_URL}",
        "--service-account-key-file=signing/redis/certificate.pem",
        "--service-account-signing-key-file=signing/redis/private_key.pem",
    )

    def is_ready():
        assert server.poll() is None, "the API server has exited"
        return machine.run("kubectl", "get", "--raw=/readyz", check=False).stdout == "ok"

    wait_until(is_ready, "the API server")
    controllers = "job,deployment,replicaset,serviceaccount,garbagecollector"
    options = ["--kubeconfig=config", "--leader-elect=false", "--secure-port=0", f"--controllers={controllers}"]
    machine.start("kube-controller-manager", *options)


class HelmRelease:
    """The chart in a dedicated namespace that admits only pods that meet the `restricted` standard."""

    def __init__(self, machine):
        self.machine, self.namespace = machine, f"test-{secrets.token_hex(3)}"
        self.run_kubectl("create", "namespace", self.namespace)
        self.run_kubectl("label", "namespace", self.namespace, "pod-security.kubernetes.io/enforce=restricted")

    def run_kubectl(self, *arguments):
        return self.machine.run("kubectl", "--namespace", self.namespace, *arguments).stdout

    def run_helm(self, *arguments, check=True):
        return self.machine.run("helm", "--namespace", self.namespace, *arguments, check=check)

    def install_chart(self, *settings, check=True):
        changes = [f"--set={setting}" for setting in settings]
        return self.run_helm("upgrade", "--install", "fl", CHART_PATH, "--reuse-values", *changes, check=check)

    def get_resources(self, kind, component=None):
        selector = "app.kubernetes.io/name=cellfed" + f",app.kubernetes.io/component={component}" * bool(component)
        items = json.loads(self.run_kubectl("get", kind, "--output=json", "--selector", selector))["items"]
        return {item["metadata"]["name"]: item for item in items}

    def wait_for_pending_pods(self, component, pod_count):
        def get_pods_if_count_matches():
            pods = [
                name
                for name, pod in self.get_resources("pods", component).items()
                if pod["status"]["phase"] == "Pending"
            ]
            return len(pods) == pod_count and pods

        return wait_until(get_pods_if_count_matches, f"{pod_count} pods of {component}")

    def set_pod_phase(self, pod, phase):
        """Set the status of `pod` to `phase`, as a kubelet would."""
        self.run_kubectl(
            "patch", "pod", pod, "--subresource=status", "--patch", json.dumps({"status": {"phase": phase}})
        )
