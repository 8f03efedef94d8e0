"""The versions of a run directory: listing, prediction, rollback, and the HTTP server."""

import http.client
import shutil
import ssl

import numpy as np
import pytest
import tritonclient.http as triton
from typer.testing import CliRunner

import cellfed
from cellfed.cli import app
from cellfed.serving import repository
from cellfed.serving.application import MAX_REQUEST_BYTES
from cellfed.serving.sources import RunSource
from cellfed_core.coordination.versions import VersionPublisher
from cellfed_core.errors import CellfedError
from cellfed_core.storage.versions import MAX_VERSIONS
from tests.cellfed.serving.servers import build_request, send_request, serve_in_thread, write_scenario

ROUNDS = 13


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("serving")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(VersionPublisher, "_is_due", lambda _: True)
        settings = {"rounds": ROUNDS, "federation.method": "ditto"}
        return cellfed.simulate(write_scenario(directory), set=settings, out=directory / "run")


@pytest.fixture(scope="module")
def port(run):
    with serve_in_thread(RunSource(run.directory.path)) as port:
        yield port


@pytest.fixture(scope="module")
def rows(run):
    return np.random.default_rng(1).integers(0, 2, (3, len(run.model().feature_names))).astype(float)


def invoke_command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def test_the_history_is_bounded_and_each_version_has_the_metrics_of_its_models(run):
    versions = {row["version"]: row for row in run.list_versions()}
    assert list(versions) == list(range(ROUNDS - MAX_VERSIONS + 1, ROUNDS + 1))
    means = {row["round"]: row["mean"] for row in run.rounds}
    assert [row["mean"] for row in versions.values()] == pytest.approx([means[version] for version in versions])
    last_line = invoke_command("models", run.path).splitlines()[-1]
    assert last_line.split()[:2] == [str(ROUNDS), f"{run.mean:.4g}"] and last_line.endswith("active")
    with pytest.raises(CellfedError, match="has no version 1; the retained versions are: 4, 5"):
        run.model(version=1)


def test_a_version_equals_the_end_of_a_shorter_run_and_publishing_changes_no_result(run, rows, tmp_path):
    settings = {"rounds": 6, "federation.method": "ditto"}
    shorter = cellfed.simulate(run.directory.path.parent / "scenario.toml", set=settings, out=tmp_path / "run")
    for subnode in (None, "b"):
        assert np.array_equal(run.model(subnode, version=6).predict(rows), shorter.model(subnode).predict(rows))
    table = run.directory.path.parent / "rows.csv"
    assert run.evaluate(table, version=6) == shorter.evaluate(table) != run.evaluate(table)
    assert invoke_command("predict", run.path, table, "--version", 6) == invoke_command("predict", shorter.path, table)
    assert [row["uplink_bytes"] for row in shorter.rounds[:5]] == [row["uplink_bytes"] for row in run.rounds[:5]]


def test_an_unfinished_run_predicts_with_its_newest_version_and_a_rollback_pins_another(
    run, rows, tmp_path, monkeypatch
):
    monkeypatch.setattr(repository, "REFRESH_INTERVAL_S", 0)
    copy = cellfed.Result(shutil.copytree(run.path, tmp_path / "run"))
    copy.directory.summary.unlink()
    shutil.rmtree(copy.directory.models)
    with serve_in_thread(RunSource(copy.directory.path)) as port:
        for options, version in ((("--version", 5), 5), (("--release",), ROUNDS)):
            invoke_command("rollback", copy.path, *options)
            expected = run.model("a", version=version).predict(rows)
            assert np.array_equal(copy.model("a").predict(rows), expected)
            _, response = send_request(port, "/v2/models/a/infer", build_request(rows))
            assert (response["model_version"], response["outputs"][0]["data"]) == (
                str(version),
                expected.ravel().tolist(),
            )


@pytest.mark.parametrize("is_binary", [True, False])
def test_tritonclient_gets_the_answers_of_predict(run, port, rows, is_binary):
    client = triton.InferenceServerClient(f"127.0.0.1:{port}")
    assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("a")
    assert [entry["name"] for entry in client.get_model_repository_index()] == ["global", "a", "b", "c"]
    (metadata,) = client.get_model_metadata("global")["inputs"]
    assert metadata["shape"] == [-1, rows.shape[1]]
    tensor = triton.InferInput(metadata["name"], rows.shape, "FP64").set_data_from_numpy(rows, is_binary)
    outputs = [triton.InferRequestedOutput("predictions", is_binary)]
    for name, subnode, version in (("global", None, None), ("c", "c", 7)):
        answer = client.infer(name, [tensor], str(version or ""), outputs).as_numpy("predictions")
        assert np.array_equal(answer, run.model(subnode, version=version).predict(rows))
        assert (abs(answer - 1000) < 200).all()

    columns = {"band": np.array(["high", "low"], object), "z": np.array([0.0, 1.0]), "x": np.array([0.5, -1.0])}
    tensors = [
        triton.InferInput(name, [2], "BYTES" if name == "band" else "FP64").set_data_from_numpy(values, is_binary)
        for name, values in columns.items()
    ]
    (path := run.directory.path.parent / "columns.csv").write_text("x,z,band\n0.5,0,high\n-1,1,low\n")
    assert np.array_equal(client.infer("a", tensors).as_numpy("predictions"), run.model("a").predict_file(path))
    client.close()


def build_input(**fields):
    return {"inputs": [{"name": "features", "datatype": "FP64", "shape": [1, 4], "data": [0, 0, 0, 1]} | fields]}


@pytest.mark.parametrize(
    ("path", "document", "headers", "status", "message"),
    [
        ("d/infer", build_input(), {}, 404, "there is no model 'd'"),
        ("a/versions/1/infer", build_input(), {}, 404, "has no version 1"),
        ("a/infer", b"{", {}, 400, "not a valid inference request"),
        ("a/infer", {}, {}, 400, "lacks the key 'inputs'"),
        ("a/infer", build_input(shape=[10**9, 4]), {}, 400, "has 4 values"),
        ("a/infer", build_input(shape=[2, 2]), {}, 400, "takes rows of shape"),
        ("a/infer", build_input(data=[0, None, 0, 1]), {}, 400, "'z'"),
        ("a/infer", build_input(datatype="INT32", data=[0.5, 0, 0, 1]), {}, 400, "not INT32"),
        ("a/infer", build_input() | {"outputs": [{"name": "scores"}]}, {}, 400, "has no output 'scores'"),
        ("a/infer", b"", {"content-length": str(MAX_REQUEST_BYTES + 1)}, 413, "limited to 16 MiB"),
        ("a/infer", build_input(), {"host": "example.org"}, 403, "loopback"),
    ],
)
def test_a_bad_request_gets_its_cause(port, path, document, headers, status, message):
    actual_status, response = send_request(port, f"/v2/models/{path}", document, headers)
    assert actual_status == status and message in response["error"]


def test_an_address_with_tls_needs_the_token(run, rows, tmp_path, monkeypatch):
    monkeypatch.setenv("CELLFED_STATE", str(tmp_path))
    with serve_in_thread(RunSource(run.directory.path), "tls://127.0.0.1:0") as port:
        context = ssl.create_default_context(cafile=tmp_path / "serving" / "certificate.pem")
        for token, status in (("", 401), ("0" * 48, 401), ((tmp_path / "serving" / "token").read_text(), 200)):
            connection = http.client.HTTPSConnection("localhost", port, context=context)
            headers = {"Authorization": f"Bearer {token}"}
            assert send_request(port, "/v2/models/a/infer", build_request(rows), headers, connection)[0] == status
