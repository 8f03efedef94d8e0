"""Compares traced byte counts with the bytes that a TCP relay forwards between the processes."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from cellfed_core.storage.run_directory import RunDirectory
from cellfed_core.tracing.writer import CENTRAL_NODE_NAME
from tests.cellfed.traces.commands import read_trace_records, spawn_cli, wait_for_address


def forward_and_count_bytes(source, sink):
    byte_count = 0
    with suppress(ConnectionError):
        while chunk := source.recv(1 << 16):
            sink.sendall(chunk)
            byte_count += len(chunk)
    return byte_count


@pytest.mark.thorough
def test_traced_bytes_equal_wire_bytes_minus_http2_framing(tmp_path, monkeypatch):
    monkeypatch.setenv("CELLFED_STATE", str(tmp_path / "state"))
    run_directory = RunDirectory(tmp_path / "run")
    settings = ["rounds=5", "model.megabytes=1.5", "federation.subnodes=1", "federation.topology=direct"]
    options = ["--out", run_directory.path, "--listen", "127.0.0.1:0", *(f"--set={setting}" for setting in settings)]
    with (
        spawn_cli("central-node", "echo", *options) as central_process,
        socket.create_server(("127.0.0.1", 0)) as relay,
    ):
        host, port = wait_for_address(run_directory, central_process).split(":")
        with (
            spawn_cli("subnode", "--central", f"127.0.0.1:{relay.getsockname()[1]}"),
            relay.accept()[0] as subnode_socket,
            socket.create_connection((host, int(port))) as central_socket,
            ThreadPoolExecutor() as pool,
        ):
            sent_uplink_bytes, sent_downlink_bytes = pool.map(
                forward_and_count_bytes, (subnode_socket, central_socket), (central_socket, subnode_socket)
            )
        assert central_process.wait() == 0

    records = read_trace_records(run_directory)
    traced_downlink_bytes = sum(record["bytes"] for record in records if record["source"] == CENTRAL_NODE_NAME)
    traced_uplink_bytes = sum(record["bytes"] for record in records) - traced_downlink_bytes
    for traced_bytes, sent_bytes in (
        (traced_uplink_bytes, sent_uplink_bytes),
        (traced_downlink_bytes, sent_downlink_bytes),
    ):
        assert 5 * 1.5e6 <= traced_bytes <= sent_bytes
        assert traced_bytes == pytest.approx(sent_bytes, rel=0.001)
