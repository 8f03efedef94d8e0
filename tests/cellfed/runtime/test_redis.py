"""Tests of Redis broadcast server selection, certificate verification and failure handling."""

import asyncio
import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
import redis

from cellfed.runtime.launcher.redis_server import RedisServer
from cellfed_core.security.keys import Keys, generate_keys
from cellfed_core.transport.addresses import require_free_port
from cellfed_core.transport.redis_broadcast import RedisTransmitter
from tests.cellfed.runtime.commands import run_to_completion
from tests.cluster import read_trace_records
from tests.requirements import skip_unless

# Directories that each contain a redis-server or valkey-server executable.
EXTRA_SERVER_DIRECTORIES = [
    directory for directory in os.environ.get("CELLFED_TEST_REDIS", "").split(os.pathsep) if directory
]


@contextmanager
def run_redis_server(tls=False):
    skip_unless(shutil.which("redis-server"), "needs redis-server")
    Keys("central")
    server = RedisServer(require_free_port("127.0.0.1", 0), tls, print)
    try:
        yield server.url
    finally:
        server.kill()


def can_connect(url, keys):
    async def try_connect():
        transmitter = RedisTransmitter(url, keys)
        try:
            return await transmitter.connect_to_redis()
        finally:
            await transmitter.close()

    return asyncio.run(try_connect())


def test_password_is_not_sent_to_a_server_trusted_only_by_the_system_ca_store(tmp_path, monkeypatch):
    generate_keys(tmp_path)
    with run_redis_server(tls=True) as url:
        authority = Keys("central").path.parents[1] / "redis/authority.pem"
        monkeypatch.setenv("SSL_CERT_FILE", str(authority))
        assert not can_connect(url, Keys("central", tmp_path))
        admin_client = redis.Redis.from_url(url, password=Keys("central")["redis_password"], ssl_check_hostname=False)
        with admin_client:
            assert admin_client.acl_log() == []  # a wrong password would be logged
        assert can_connect(url, Keys("central"))


def test_redis_server_with_another_roles_certificate_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setenv("CELLFED_KEYS", str(tmp_path))
    for name in ("certificate", "private_key"):
        pem = Keys("manager")[name]
        (tmp_path / f"redis/{name}.pem").write_text(pem)
    with run_redis_server(tls=True) as url:
        assert not can_connect(url, Keys("central"))


def test_redis_startup_failure_is_logged_and_falls_back_to_grpc(tmp_path, monkeypatch):
    skip_unless(shutil.which("redis-server"), "needs redis-server")
    monkeypatch.setenv("CELLFED_KEYS", str(tmp_path))
    generate_keys(tmp_path)
    (tmp_path / "redis/redis.conf").write_text("maxmemory plenty\n")
    log_messages = []
    assert RedisServer(require_free_port("127.0.0.1", 0), False, log_messages.append).url is None
    assert log_messages == [
        "redis-server failed (argument must be a memory value), so broadcasts go to each subnode over gRPC."
    ]


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [[], ["--tls"]], ids=["plain", "tls"])
@pytest.mark.parametrize("directory", ["", *EXTRA_SERVER_DIRECTORIES])
def test_every_broadcast_is_delivered_with_an_invalid_locale(tmp_path, directory, arguments):
    skip_unless(directory or shutil.which("redis-server"), "needs redis-server")
    (bin_directory := tmp_path / "bin").mkdir()
    servers = Path(directory).glob("*-server") if directory else [shutil.which("redis-server")]
    for program in map(Path, (*servers, shutil.which("sh"), shutil.which("env"))):
        (bin_directory / program.name).symlink_to(program)
    environment = {**os.environ, "PATH": str(bin_directory), "LC_ALL": "xx_XX.UTF-8"}
    run_to_completion(tmp_path / "run", {"rounds": 3, "model.megabytes": 5}, *arguments, env=environment)
    deliveries = [
        record for record in read_trace_records(tmp_path / "run") if record["message"] == "FederatedModelDelivery"
    ]
    assert {record["mode"] for record in deliveries if record["source"] == "central-node"} == {"multicast"}
