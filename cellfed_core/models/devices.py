"""Selection of the torch device on which a module trains."""

import warnings
from functools import cache

import torch

from cellfed_core.errors import CellfedError


@cache
def resolve_device(name: str) -> torch.device:
    """Return the torch device for `name`; "auto" selects the first usable GPU, or else the CPU."""
    if name == "auto":
        gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
        return torch.device(next((gpu for gpu in gpus if not _probe_device(gpu)), "cpu"))
    if error_message := _probe_device(name):
        raise CellfedError(f"training.device is {name!r}, which torch cannot compute on here: {error_message}")
    return torch.empty(0, device=name).device


def _probe_device(name: str) -> str:
    """Run a kernel on device `name`, and return the error message, or "" on success.

    A probe is needed because torch also lists GPUs for which it has no compiled kernels.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.ones(2, device=name).sum().item()
    except (RuntimeError, AssertionError, ImportError) as error:
        return str(error).partition("\n")[0] or type(error).__name__
    return ""
