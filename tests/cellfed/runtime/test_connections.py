"""Tests of client connections to a real in-process gRPC server."""

import asyncio
import datetime
import urllib.request
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from cellfed.runtime.services.metrics import expose_metrics
from cellfed_core.errors import CellfedError
from cellfed_core.protocol import pb
from cellfed_core.protocol.framing import FramedMessage
from cellfed_core.security import keys as key_files
from cellfed_core.security.keys import Keys, generate_keys
from cellfed_core.tracing.writer import CENTRAL_NODE_NAME
from cellfed_core.transport.addresses import require_free_port, split_address
from cellfed_core.transport.grpc_client import GrpcClient
from cellfed_core.transport.grpc_server import build_stream_handler, serve_grpc
from cellfed_core.transport.link import LinkClosedError
from cellfed_core.transport.methods import SESSION


async def echo_message(link):
    await link.send(await link.receive_message())


@asynccontextmanager
async def open_client(address, keys):
    client = GrpcClient(address, CENTRAL_NODE_NAME, keys["authority"], "right")
    try:
        yield client
    finally:
        await client.close()


async def exchange_message(client):
    link = await client.open_link(SESSION)
    await link.send(FramedMessage.from_body(pb.Completion(reason="heard")))
    return (await link.receive_message()).body.reason


def connect_and_exchange(listen_address, address, keys=None):
    async def main():
        async with (
            serve_grpc(listen_address, keys, {SESSION: ("right", build_stream_handler(echo_message))}) as bound_address,
            open_client(f"{address}:{split_address(bound_address)[1]}", keys) as client,
        ):
            return await exchange_message(client)

    keys = keys or Keys("central")
    return asyncio.run(main())


@pytest.mark.parametrize(
    ("listen_address", "address"),
    [
        ("127.0.0.1:0", "127.0.0.1"),
        ("tls://127.0.0.1:0", "tls://localhost"),
        ("0.0.0.0:0", "127.0.0.1"),
        ("0.0.0.0:0", "localhost"),
        ("0.0.0.0:0", "tls://127.0.0.2"),
    ],
)
def test_address_determines_whether_tls_is_used(listen_address, address):
    assert connect_and_exchange(listen_address, address) == "heard"


def test_tls_mismatch_raises_an_error_without_plaintext_fallback():
    with pytest.raises(LinkClosedError, match=r"no node responds at tls://127.0.0.1:\d+$"):
        connect_and_exchange("127.0.0.1:0", "tls://127.0.0.1")
    with pytest.raises(LinkClosedError, match=r"without TLS; try tls://127.0.0.1:\d+$"):
        connect_and_exchange("tls://127.0.0.1:0", "127.0.0.1")


@pytest.mark.parametrize(("offset_years", "expected_error"), [(1, "are not valid before"), (-11, "expired on")])
def test_certificate_validity_error_reports_the_system_clock(tmp_path, monkeypatch, offset_years, expected_error):
    issue_time = datetime.datetime.now(datetime.UTC) + datetime.timedelta(days=365 * offset_years)
    with monkeypatch.context() as patch:
        skewed_clock = SimpleNamespace(**vars(datetime) | {"datetime": SimpleNamespace(now=lambda _: issue_time)})
        patch.setattr(key_files, "datetime", skewed_clock)
        generate_keys(tmp_path)
    with pytest.raises(CellfedError, match=f"the keys {expected_error} .*clock reads"):
        connect_and_exchange("tls://127.0.0.1:0", "tls://127.0.0.1", Keys("central", tmp_path))


def test_metrics_are_served_on_an_ipv6_address():
    try:
        port = require_free_port("[::1]", 0)
    except CellfedError:
        pytest.skip("needs IPv6 on loopback")
    with expose_metrics(f"[::1]:{port}", lambda: {"members": ("Members", 3)}):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://[::1]:{port}/metrics") as response:
            assert b"cellfed_members 3.0" in response.read()
