"""Payloads that are much larger than the transport buffers."""

import asyncio
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import redis
from safetensors import safe_open

from cellfed_core.protocol import pb
from cellfed_core.protocol.framing import FramedMessage
from cellfed_core.security.keys import Keys
from cellfed_core.transport.redis_broadcast import RedisReceiver, RedisTransmitter
from subnode.learners.echo import EchoLearner
from tests.cellfed.runtime.commands import TIMEOUT_S, RunProcess
from tests.cellfed.runtime.test_redis import run_redis_server
from tests.requirements import skip_unless

CHANNEL = "cellfed:test:broadcast"


@pytest.fixture
def redis_url():
    with run_redis_server() as url:
        yield url


@pytest.mark.thorough
def test_100_megabytes_reach_a_slow_subscriber_through_a_stock_redis(redis_url):
    keys = Keys("central")
    with redis.Redis.from_url(redis_url, password=keys["redis_password"]) as admin_client:
        assert "pubsub 33554432 8388608 60" in str(admin_client.config_get("client-output-buffer-limit"))
    message = FramedMessage.from_body(
        pb.FederatedModelDelivery(), memoryview(np.random.default_rng(0).bytes(100_000_000))
    )

    async def publish_message():
        transmitter = RedisTransmitter(redis_url, keys)
        try:
            return await transmitter.publish_message(CHANNEL, message)
        finally:
            await transmitter.close()

    async def block_event_loop():
        while True:
            time.sleep(0.005)  # a busy event loop reads at most one socket buffer per iteration
            await asyncio.sleep(0)

    async def receive_broadcast(thread):
        transmitter, receiver = RedisTransmitter(redis_url, keys), RedisReceiver(keys["authority"])
        await transmitter.connect_to_redis()
        await receiver.subscribe_to_channel(
            await transmitter.grant_access(CHANNEL.split(":")[1], "a"), CHANNEL, len(message.payload)
        )
        blocking_task = asyncio.create_task(block_event_loop())
        try:
            assert await asyncio.wrap_future(thread.submit(asyncio.run, publish_message()))
            return await receiver.receive_message(message.digest)
        finally:
            blocking_task.cancel()
            await receiver.close()
            await transmitter.close()

    with ThreadPoolExecutor(1) as thread:
        received = asyncio.run(asyncio.wait_for(receive_broadcast(thread), TIMEOUT_S))
    assert received is not None
    assert received.digest == message.digest


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_model_over_two_gibibytes_trains_when_the_limit_allows_it(tmp_path):
    skip_unless(psutil.virtual_memory().available > 18e9, "needs 18 GB of free memory")
    settings = {"rounds": 1, "federation.subnodes": 1, "model.megabytes": 2200, "limits.model_megabytes": 2300}
    try:
        with RunProcess(tmp_path, settings) as run:
            assert "is restarted" not in run.wait_for_exit(timeout_s=800)
        assert max(record["bytes"] for record in run.trace("LocalModelUpload")) > 2**31
        assert [*run.trace("Left"), *run.trace("Resumed")] == []
        initial = np.memmap(next(run.directory.checkpoint.glob("variants/*.weights")), np.float32, "r")
        with safe_open(run.directory.get_model_path(), "np") as file:
            last_layer = file.get_tensor("layer9")
        assert np.array_equal(last_layer, initial[-len(last_layer) :] + EchoLearner("ue-001").increment)
    finally:
        shutil.rmtree(tmp_path)
