"""Decides what stays in a GPU's memory, and how large its stacks are."""

import weakref
from collections import Counter
from typing import NamedTuple

import torch
from torch import Tensor

# Rows and optimizer states stay on the device up to this fraction of its memory. Stacks may use as much again.
RESIDENT_FRACTION = 0.4
# The float32 values that a stack needs per weight (with its gradient, two moments and method terms), and per
# activation of its widest layer (with those of the other layers and their gradients).
VALUES_PER_WEIGHT, VALUES_PER_ACTIVATION = 8, 32


class StackLimits(NamedTuple):
    """Bounds on a stack's subnodes, its weights, and its activations in one layer."""

    size: int
    weights: int
    activations: int


# Such a stack fits in the CPU cache.
CPU_STACK_LIMITS = StackLimits(256, 1 << 20, 1 << 19)

_resident_bytes = Counter[torch.device]()


def is_accelerator(device: torch.device) -> bool:
    """Return whether `device` is a GPU, on which a kernel launch or a transfer costs more than arithmetic."""
    return device.type == "cuda"


def get_memory_bytes(device: torch.device) -> int:
    """Return the total memory of the GPU `device`. The free memory varies, and would make stacks irreproducible."""
    return int(torch.cuda.get_device_properties(device).total_memory)


def get_stack_limits(device: torch.device) -> StackLimits:
    """Return the limits of a stack on `device`."""
    if not is_accelerator(device):
        return CPU_STACK_LIMITS
    value_count = int(get_memory_bytes(device) * RESIDENT_FRACTION) // 4 // 2
    return StackLimits(4096, value_count // VALUES_PER_WEIGHT, value_count // VALUES_PER_ACTIVATION)


def reserve_memory(owner: object, tensors: list[Tensor], device: torch.device) -> bool:
    """Return whether `tensors` may stay on `device`. If so, their bytes are counted until `owner` is collected."""
    if not is_accelerator(device):
        return False
    byte_count = sum(tensor.nbytes for tensor in tensors)
    if _resident_bytes[device] + byte_count > get_memory_bytes(device) * RESIDENT_FRACTION:
        return False
    _resident_bytes[device] += byte_count
    weakref.finalize(owner, _resident_bytes.subtract, {device: byte_count})
    return True
