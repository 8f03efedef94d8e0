"""Isolates the caller's process-wide torch state from subnode code that runs in its process."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from cellfed_core.config import Scenario


@contextmanager
def preserve_torch_state(scenario: Scenario) -> Iterator[None]:
    """Restore torch's global generators and thread count on exit, since subnodes modify both."""
    with ExitStack() as stack:
        if scenario.data.task != "echo":
            import torch

            from cellfed_core.models.randomness import use_seeded_generators

            stack.callback(torch.set_num_threads, torch.get_num_threads())
            stack.enter_context(use_seeded_generators(scenario.seed))
        yield
