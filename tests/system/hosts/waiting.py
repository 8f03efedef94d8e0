"""Polls for a condition that another process satisfies."""

import time

import pytest

TIMEOUT_S = 300


def wait_until(condition, description, poll_interval_s=1.0):
    deadline = time.monotonic() + TIMEOUT_S
    while not (result := condition()):
        if time.monotonic() > deadline:
            pytest.fail(f"timed out waiting for {description}")
        time.sleep(poll_interval_s)
    return result
