"""HTTP tests of the `cellfed view` server."""

import json
import socket
import subprocess
import sys
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest

from tests.cellfed.traces.commands import read_trace_records
from tests.cellfed.traces.scripted import create_scripted_run
from tests.cellfed.viewer.serving import start_viewer


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return create_scripted_run(tmp_path_factory.mktemp("run"), round_count=20)


@pytest.fixture(scope="module")
def port(run):
    with start_viewer(run.path, "--host", "0.0.0.0", "--allow-host", "viewer") as (url, _):
        yield urlsplit(url).port


def send_request(port, path, method="GET", host="localhost"):
    connection = HTTPConnection("127.0.0.1", port)
    connection.request(method, path, headers={"Host": host})
    response = connection.getresponse()
    status_and_body = response.status, response.read()
    connection.close()
    return status_and_body


@pytest.mark.parametrize("path", ["/", "/api/overview", "/healthz"])
def test_only_allowed_host_headers_are_accepted_on_wildcard_address(port, path):
    for host in ("127.0.0.1:8080", "localhost:8080", "[::1]:8080", "viewer"):
        assert send_request(port, path, host=host)[0] == 200
    for host in ("evil.example", "localhost.evil.example:8080", "0.0.0.0"):
        assert send_request(port, path, host=host)[0] == 400


def test_server_rejects_post_and_path_traversal(port):
    assert {send_request(port, path, "POST")[0] for path in ("/", "/api/lines")} == {405}
    assert {send_request(port, path)[0] for path in ("/../server.py", "/%2e%2e/server.py", "/trace.jsonl")} == {404}


def test_pages_in_either_direction_cover_the_trace_once(port, run):
    trace_size = run.trace.stat().st_size
    forward_rows, backward_rows, end_offset, start_offset = [], [], 0, trace_size
    while end_offset < trace_size:
        page = json.loads(send_request(port, f"/api/lines?after={end_offset}")[1])
        forward_rows, end_offset = forward_rows + page["rows"], page["end"]
    while start_offset > 0:
        page = json.loads(send_request(port, f"/api/lines?before={start_offset}")[1])
        backward_rows, start_offset = page["rows"] + backward_rows, page["start"]
    assert forward_rows == backward_rows
    assert all(line.items() <= row.items() for line, row in zip(read_trace_records(run), forward_rows, strict=True))


@pytest.mark.parametrize(
    ("path", "expected_error"),
    [
        ("lines?round=x", "a round is a number"),
        ("lines?after=-1", "after must be an integer"),
        ("round?n=99", "there is no round 99"),
        ("explain?subnode=nobody", "no subnode 'nobody'"),
    ],
)
def test_invalid_query_returns_400_with_cause(port, path, expected_error):
    status, body = send_request(port, f"/api/{path}")
    assert status == 400
    assert expected_error in json.loads(body)["error"]


def test_stalled_client_does_not_block_other_clients(port):
    with socket.create_connection(("127.0.0.1", port)) as stalled_connection:
        stalled_connection.sendall(b"GET /api/lines HTTP/1.1\r\nHost: localhost\r\n\r\n" * 200)
        assert json.loads(send_request(port, "/api/overview")[1])["round"] == 20


def test_port_in_use_prints_one_line_error(port, run):
    command = [sys.executable, "-m", "cellfed", "view", str(run.path), "--port", str(port)]
    result = subprocess.run(command, capture_output=True, text=True)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert line.startswith(f"cellfed: cannot listen on 127.0.0.1:{port}")
