"""The global generators of torch, NumPy and `random`, from which a user's module or dataset may draw."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def _list_torch_generators() -> list[torch.Generator]:
    """Return the default generator of the CPU and, once CUDA is initialized, that of each GPU."""
    return [torch.default_generator, *torch.cuda.default_generators]


def seed_generators(seed: int) -> None:
    """Seed the torch, NumPy and `random` generators with `seed`."""
    for generator in _list_torch_generators():
        generator.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


def get_generator_states() -> tuple[object, ...]:
    """Return a comparable snapshot of the generators, which changes with every random draw."""
    _, key, *position = np.random.get_state()
    torch_states = [generator.get_state().numpy().tobytes() for generator in _list_torch_generators()]
    return torch_states, np.asarray(key).tobytes(), position, random.getstate()


@contextmanager
def use_seeded_generators(seed: int) -> Iterator[None]:
    """Seed the generators with `seed`, and restore their previous states on exit."""
    torch_states = [(generator, generator.get_state()) for generator in _list_torch_generators()]
    numpy_state, python_state = np.random.get_state(), random.getstate()
    seed_generators(seed)
    try:
        yield
    finally:
        for generator, state in torch_states:
            generator.set_state(state)
        np.random.set_state(numpy_state)
        random.setstate(python_state)
