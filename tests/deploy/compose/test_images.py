"""The server image without torch, and the package index from which torch is installed."""

import json

import pytest

from tests.deploy.packaging.torch_index import VERSION, serve_torch_index

pytestmark = [pytest.mark.compose, pytest.mark.timeout(1800)]


def test_server_image_reports_missing_torch_for_a_plugin(project):
    script = "echo import torch > /tmp/mine.py; cellfed ai-mgmt-node --plugin /tmp/mine.py 2>&1"
    output = project.run_compose("run --rm --no-deps ai-mgmt-node sh -c", script, check=False)
    assert output.startswith("cellfed: plugin /tmp/mine.py needs torch")


def test_image_installs_torch_from_torch_index_url(project, tmp_path):
    image, host_network_override = "cellfed:test-index", tmp_path / "compose.json"
    host_network_override.write_text(json.dumps({"services": {"subnode": {"build": {"network": "host"}}}}))
    project.environment["COMPOSE_FILE"] += f":{host_network_override}"
    with serve_torch_index(tmp_path) as url:
        project.environment |= {"TORCH_INDEX_URL": url, "CELLFED_IMAGE": image}
        project.run_compose("build subnode")
    installed = project.run_docker("run", "--rm", "--network=none", image, "pip", "freeze")
    project.run_docker("image", "rm", image)
    assert f"torch=={VERSION}" in installed.split()
