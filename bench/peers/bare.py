"""Lower bound: echo rounds on grpc.aio, Redis and NumPy alone, with no checks, trace or checkpoint.

bare.py server CLIENTS MEGABYTES ROUNDS | bare.py clients COUNT MEGABYTES ROUNDS. Redis listens on its default port.
"""

import asyncio
import sys
import time

import grpc
import numpy as np
import uvloop
from redis.asyncio import Connection

ADDRESS, METHOD = "127.0.0.1:8080", "/bare.Bare/Stream"
CHUNK_VALUE_COUNT = 1 << 18


async def run_server(client_count: int, value_count: int, rounds: int) -> None:
    model, streams, redis = np.zeros(value_count, np.float32), asyncio.Queue(), Connection(protocol=2)

    async def accept_stream(_, context):
        streams.put_nowait(context)
        await asyncio.Event().wait()

    async def add_upload(stream, model_sum):
        for offset in range(0, value_count, CHUNK_VALUE_COUNT):
            upload = np.frombuffer(await stream.read(), np.float32)
            model_sum[offset : offset + CHUNK_VALUE_COUNT] += upload

    handlers = {"Stream": grpc.stream_stream_rpc_method_handler(accept_stream)}
    service = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("bare.Bare", handlers)])
    service.add_insecure_port(ADDRESS)
    await service.start()
    members = [await streams.get() for _ in range(client_count)]
    for _ in range(rounds):
        for offset in range(0, value_count, CHUNK_VALUE_COUNT):
            await redis.send_command("PUBLISH", "model", model[offset : offset + CHUNK_VALUE_COUNT].tobytes())
            await redis.read_response()
        model = np.zeros(value_count, np.float32)
        await asyncio.gather(*(add_upload(stream, model) for stream in members))
        model /= client_count
        print("round", time.perf_counter(), flush=True)


async def run_clients(count: int, value_count: int, rounds: int) -> None:
    redis, channel = Connection(protocol=2, socket_read_size=1 << 20), grpc.aio.insecure_channel(ADDRESS)
    await redis.send_command("SUBSCRIBE", "model")
    await redis.read_response()
    calls = [channel.stream_stream(METHOD)() for _ in range(count)]

    async def upload_chunks(call, chunks):
        for chunk in chunks:
            await call.write((chunk + np.float32(0.001)).tobytes())

    for _ in range(rounds):
        chunks = [
            np.frombuffer((await redis.read_response(timeout=600))[2], np.float32)
            for _ in range(0, value_count, CHUNK_VALUE_COUNT)
        ]
        await asyncio.gather(*(upload_chunks(call, chunks) for call in calls))
    await asyncio.Event().wait()


if __name__ == "__main__":
    role, count, megabytes, rounds = sys.argv[1:]
    uvloop.run(
        {"server": run_server, "clients": run_clients}[role](int(count), int(float(megabytes) * 1e6 / 4), int(rounds))
    )
