import asyncio

import pytest

from cellfed_core.transport.memory import VirtualTimeLoop
from central_node.link.deadline import SharedTimeout


def run_on_virtual_clock(main):
    with asyncio.Runner(loop_factory=VirtualTimeLoop) as runner:
        return runner.run(main())


async def sleep_with_deadline(deadlines, timeout_s, duration_s):
    loop = asyncio.get_running_loop()
    start_s = loop.time()
    try:
        with deadlines.limit_duration(timeout_s):
            await asyncio.sleep(duration_s)
    except TimeoutError:
        return "late", pytest.approx(loop.time() - start_s)
    return "done", pytest.approx(loop.time() - start_s)


def test_concurrent_waits_time_out_at_their_individual_deadlines():
    async def main():
        deadlines = SharedTimeout()
        return await asyncio.gather(
            *(sleep_with_deadline(deadlines, *durations) for durations in [(9, 20), (2, 20), (5, 4), (30, 20)])
        )

    assert run_on_virtual_clock(main) == [("late", 9), ("late", 2), ("done", 4), ("done", 20)]


def test_previous_deadline_does_not_shorten_the_next_wait():
    async def main():
        deadlines = SharedTimeout()
        return [await sleep_with_deadline(deadlines, 5, duration_s) for duration_s in (4, 4, 6, 4)]

    assert run_on_virtual_clock(main) == [("done", 4), ("done", 4), ("late", 5), ("done", 4)]


def test_cancellation_is_not_reported_as_a_timeout():
    async def main():
        task = asyncio.create_task(sleep_with_deadline(SharedTimeout(), 5, 20))
        await asyncio.sleep(1)
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled()

    assert run_on_virtual_clock(main)
