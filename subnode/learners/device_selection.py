"""Selects the device for `training.device = "auto"`: a GPU if the model gains from it, and runs on it."""

import logging
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from cellfed_core.errors import describe_error
from cellfed_core.models.devices import resolve_device

log = logging.getLogger("cellfed")

Instance = TypeVar("Instance")
# An estimate of what a CPU computes while a GPU launches one step's kernels, in about 2 ms. A timed trial would make
# the device, and so the results, differ between runs.
MIN_GPU_STEP_FLOPS = 2e8


def create_on_usable_device(
    device: str,
    create: Callable[[str], Instance],
    run_trial_step: Callable[[Instance], None],
    count_step_flops: Callable[[Instance], float] = lambda _: MIN_GPU_STEP_FLOPS,
) -> Instance:
    """Return `create(device)`. For "auto", prefer the CPU if a step is small, or if `run_trial_step` only passes there.

    Code that was written for the CPU often combines its inputs with constants that `Module.to` does not move.
    """

    def create_and_test(name: str) -> Instance:
        run_trial_step(instance := create(name))
        return instance

    if device == "auto" and resolve_device(device).type != "cpu":
        cpu_instance = None
        with suppress(Exception):  # an error on both devices is reported by the code that uses the instance
            if count_step_flops(cpu_instance := create_and_test("cpu")) < MIN_GPU_STEP_FLOPS:
                return cpu_instance
        try:
            return create_and_test(device)
        except Exception as error:
            if cpu_instance is not None:
                log.warning("training on the CPU, since the model or loss fails on the GPU: %s", describe_error(error))
                return cpu_instance
    return create(device)
