"""`cellfed subnode --serve` in a live run."""

import itertools

import numpy as np
import pytest
import tritonclient.http as triton

import cellfed
from cellfed_core.transport.addresses import require_free_port
from tests.cellfed.runtime.commands import CommandProcess
from tests.cellfed.serving.servers import send_request, write_scenario

ROWS = np.array([[0.5, 0.0, 1.0, 0.0], [-1.0, 1.0, 0.0, 1.0]])


@pytest.mark.thorough
def test_no_request_fails_across_50_switches_and_a_killed_central_node(tmp_path):
    scenario = write_scenario(tmp_path, '[federation]\nsubnodes = 1\ntopology = "direct"\nmin_round_s = 0.2\n')
    central_address, port = f"127.0.0.1:{require_free_port('127.0.0.1', 0)}", require_free_port("127.0.0.1", 0)
    central_options = "--set=rounds=100000", "--listen", central_address, "--out", tmp_path / "run"
    options = "--central", central_address, "--id", "a", "--models", tmp_path / "models", "--serve", f"127.0.0.1:{port}"
    run, tensor = cellfed.Result(tmp_path / "run"), triton.InferInput("features", ROWS.shape, "FP64")
    tensor.set_data_from_numpy(ROWS)

    def infer(client):
        response = client.infer("a", [tensor])
        return int(response.get_response()["model_version"]), response.as_numpy("predictions")

    def connect_when_ready(subnode):
        subnode.wait_until(lambda: "Serving predictions" in subnode.output, "the listener")
        subnode.wait_until(lambda: send_request(port, "/v2/health/ready")[0] == 200, "an active model", 0.2)
        return triton.InferenceServerClient(f"127.0.0.1:{port}")

    with CommandProcess("subnode", *options) as subnode:
        with CommandProcess("central-node", scenario, *central_options) as central:
            client, answers = connect_when_ready(subnode), {}

            def record_answer():
                version, answer = infer(client)
                if version not in answers:
                    central.wait_until(
                        lambda: run.list_versions() and run.open_models().version >= version, "a version"
                    )
                    answers[version] = run.model("a", version=version).predict(ROWS)
                assert np.array_equal(answer, answers[version])
                return len(answers) > 50

            central.wait_until(record_answer, "50 switches")
            assert all(not np.array_equal(*pair) for pair in itertools.pairwise(answers.values()))
            run.roll_back(pinned_version := max(answers) - 2)
            central.wait_until(lambda: infer(client)[0] == pinned_version, "the rollback")
            expected = run.model("a").predict(ROWS)
        subnode.wait_until(
            lambda: np.array_equal(infer(client)[1], expected) and "reconnects" in subnode.output, "loss"
        )
        assert all(np.array_equal(infer(client)[1], expected) for _ in range(100))
    assert np.array_equal(cellfed.load_model(tmp_path / "models" / "subnode-a.safetensors").predict(ROWS), expected)
    with CommandProcess("subnode", *options) as subnode:  # restarted while the central node is still down
        assert np.array_equal(infer(connect_when_ready(subnode))[1], expected)
