"""A process that hosts subnodes."""

import asyncio
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from cellfed_core.common.portability import count_cores
from cellfed_core.security.keys import Keys
from cellfed_core.tracing.writer import CENTRAL_NODE_NAME
from cellfed_core.transport.addresses import split_address
from cellfed_core.transport.grpc_client import GrpcClient
from cellfed_core.transport.link import Link
from cellfed_core.transport.liveness import close_dead_server_connections
from cellfed_core.transport.methods import SESSION
from cellfed_core.transport.redis_broadcast import RedisReceiver
from subnode.client.host import Host
from subnode.client.node import Subnode
from subnode.client.subnode_group import run_subnode_group
from subnode.execution.cohort import InlineBackend
from subnode.execution.executor import CohortExecutor


async def serve_subnodes(
    central: str,
    subnodes: Sequence[tuple[str, Path | None]],
    keys_directory: Path | None = None,
    raise_on_rejection: bool = True,
    **host_settings: Any,
) -> None:
    """Run `subnodes` against the central node at `central`. `host_settings` are passed to `Host`.

    Each entry is an id, or "" for any free shard, and the path of a private data file or None.
    """
    keys = Keys("subnode", keys_directory)
    clients, receiver = dict[str, GrpcClient](), RedisReceiver(keys["authority"])
    ports, has_several_cells = set[int](), asyncio.Event()

    async def watch_central_nodes() -> None:
        await has_several_cells.wait()
        await close_dead_server_connections(ports)

    async def connect_to(address: str) -> Link:
        if address not in clients:
            ports.add(split_address(address)[1])
            clients[address] = GrpcClient(address, CENTRAL_NODE_NAME, keys["authority"], keys["join_token"])
        return await clients[address].open_link(SESSION)

    executor = CohortExecutor(InlineBackend(count_cores()), virtual_clock=False)
    host = Host(partial(connect_to, central), receiver, executor, connect_to=connect_to, **host_settings)
    host.on_multiple_cells, watch_task = has_several_cells.set, asyncio.create_task(watch_central_nodes())
    try:
        rejections = await run_subnode_group([Subnode(host, *arguments) for arguments in subnodes])
    finally:
        watch_task.cancel()
        await receiver.close()
        for client in clients.values():
            await client.close()
    if rejections and raise_on_rejection:
        raise rejections[0]
