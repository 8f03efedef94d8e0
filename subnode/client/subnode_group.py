"""Runs several subnodes in one process."""

import asyncio
from collections.abc import Sequence

from subnode.client.node import Subnode, SubnodeRejectedError


async def run_subnode_group(subnodes: Sequence[Subnode], joins_per_second: int = 0) -> list[SubnodeRejectedError]:
    """Run `subnodes` concurrently and return their rejections. Any other error cancels all of them.

    A nonzero `joins_per_second` limits the start rate to the central node's join limit, which avoids reconnects.
    """
    rejections = []

    async def run_subnode(subnode: Subnode) -> None:
        try:
            await subnode.run()
        except SubnodeRejectedError as rejection:
            rejections.append(rejection)

    tasks: list[asyncio.Task[None]] = []
    try:
        for subnode in subnodes:
            if tasks and joins_per_second and len(tasks) % joins_per_second == 0:
                await asyncio.sleep(1)
            tasks.append(asyncio.create_task(run_subnode(subnode)))
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
    return rejections
