"""Gets a prediction from the `drift` scenario with curl, as docs/serving.md describes."""

import json
import subprocess

import pytest

from tests.system.hosts.waiting import wait_until

pytestmark = [pytest.mark.compose, pytest.mark.timeout(1800)]


def test_curl_gets_a_prediction_from_the_drift_scenario(project, tmp_path):
    project.environment |= {"CELLFED_SCENARIO": "drift", "CELLFED_SUBNODES": "2", "CELLFED_SERVING_PORT": "0"}
    project.environment |= {"CELLFED_SET": "federation.min_round_s=1", "COMPOSE_PROFILES": "serve"}
    project.run_compose("up -d")

    def read_file(name):
        return wait_until(
            lambda: project.run_compose(f"exec model-server cat /state/serving/{name}", check=False), name
        )

    (certificate := tmp_path / "certificate.pem").write_text(read_file("certificate.pem"))
    authorization, address = (
        f"Authorization: Bearer {read_file('token')}",
        project.run_compose("port model-server 8000"),
    )

    def run_curl(path, *options):
        command = ["curl", "-s", "--noproxy", "*", "--cacert", certificate, f"https://{address.strip()}/v2/{path}"]
        return json.loads(subprocess.run([*command, *options], capture_output=True).stdout or "{}")

    (metadata,) = wait_until(lambda: run_curl("models/global", "-H", authorization).get("inputs"), "a version")
    width = metadata["shape"][1]
    request = json.dumps({"inputs": [metadata | {"shape": [1, width], "data": [-70.0] * width}]})
    (output,) = run_curl("models/global/infer", "-H", authorization, "-d", request)["outputs"]
    assert output["shape"] == [1, 2] and all(abs(coordinate) < 200 for coordinate in output["data"])
    assert "Authorization" in run_curl("models/global/infer", "-d", request)["error"]
