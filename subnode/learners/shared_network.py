"""The network that all subnodes of a process share, with its cached replicas and stack plans."""

import inspect
import logging
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TYPE_CHECKING, Generic, TypeVar

import torch

from cellfed_core.config.schema.learning import Training
from cellfed_core.errors import CellfedError, describe_error
from cellfed_core.models import BUILT_IN_LOSSES, losses
from cellfed_core.models.copying import has_hooks
from cellfed_core.models.network import Network
from cellfed_core.models.readout import Readout
from cellfed_core.models.tensors import Nested
from cellfed_core.models.unregistered_state import UnregisteredState
from cellfed_core.protocol import pb
from cellfed_core.protocol.layout import Vector
from cellfed_core.protocol.model_specs import compute_variant_id
from subnode.execution.optimizers import Parameters, create_optimizer
from subnode.execution.schedules import Schedule
from subnode.execution.stacking.module import StackedModule, is_stack_candidate
from subnode.learners.device_selection import create_on_usable_device
from subnode.learners.flops import count_flops_per_sample

if TYPE_CHECKING:
    from subnode.execution.stacking.eligibility import StackPlan

log = logging.getLogger("cellfed")

Instance = TypeVar("Instance")


class ObjectPool(Generic[Instance]):
    """A pool of reusable instances, which grows to the peak number of concurrent users."""

    def __init__(self, factory: Callable[[], Instance]) -> None:
        self._factory, self.idle = factory, list[Instance]()

    @contextmanager
    def acquire_instance(self) -> Iterator[Instance]:
        """Yield an idle or new instance. It is returned to the pool unless the block raises."""
        try:
            instance = self.idle.pop()
        except IndexError:
            instance = self._factory()
        yield instance
        self.idle.append(instance)


class SharedNetwork(Network):
    """A `Network` with the replica pools, schedule and stack plans that a process's subnodes share."""

    def __init__(self, model_spec: pb.Blueprint, settings: Training, example: Nested = None) -> None:
        super().__init__(model_spec, settings.device, example)
        self.replicas: ObjectPool[Network] = ObjectPool(self.create_replica)
        self.stacked_modules = ObjectPool(lambda: StackedModule(self))
        self.runs_in_threads = self.device.type == "cpu" and not (self.dry_run.draws_random or has_hooks(self.module))
        self.stack_plans: dict[str, StackPlan | None] = {}
        """Keyed by loss name; None if that loss needs the plain loop."""
        self._loss_states: dict[str, UnregisteredState] = {}
        self.readout: Readout | None = None
        self._is_frozen = self._has_warned_of_state = False
        self._pool: ThreadPoolExecutor | None = None
        parameters = Parameters((self.tensors[name] for name in self.trainable_names), self.module)
        try:
            create_optimizer(settings, parameters)
            self.schedule = Schedule(settings, lambda: create_optimizer(settings, parameters))
        except Exception as error:
            raise CellfedError(f"cannot make the optimizer or its schedule: {describe_error(error)}") from error

    def get_loss_state(self, name: str) -> UnregisteredState:
        """Return the cached state tracker for the loss `name`."""
        if name not in self._loss_states:
            self._loss_states[name] = UnregisteredState(None if is_loss_stateless(name) else losses[name])
        return self._loss_states[name]

    def warn_of_unsaved_state(self) -> None:
        """Warn once that saved models lack non-scalar unregistered state. It may contain rows and is not exported."""
        if not self._has_warned_of_state:
            self._has_warned_of_state = True
            log.warning(
                "the module's outputs depend on non-scalar state outside its state_dict: each subnode's metrics use "
                "its local copy, but a saved model lacks it and cannot predict; use register_buffer for that state"
            )

    def get_thread_pool(self, thread_count: int) -> ThreadPoolExecutor:
        """Return the network's persistent pool of `thread_count` threads. New threads migrate slowly to other cores."""
        self._pool = self._pool or ThreadPoolExecutor(thread_count, "training", torch.set_num_threads, (1,))
        return self._pool

    def load_frozen_once(self, tensors: Mapping[str, Vector]) -> None:
        """Load the frozen `tensors` on the first call, and ignore later calls."""
        if not self._is_frozen:
            self.load_frozen(tensors)
            self._is_frozen = True


def is_loss_stateless(name: str) -> bool:
    """Return True for a plain function or one of torch's losses. Threads cannot share any other loss object."""
    if name in BUILT_IN_LOSSES:
        return True
    return inspect.isfunction(losses[name]) or type(losses[name]).__module__ == "torch.nn.modules.loss"


class NetworkCache:
    """A cache with one `SharedNetwork` per model variant."""

    def __init__(self) -> None:
        self._networks: dict[str, SharedNetwork] = {}

    def get_network(
        self,
        model_spec: pb.Blueprint,
        settings: Training,
        example: Callable[[], Nested] = lambda: None,
        run_trial_step: Callable[[SharedNetwork], None] = lambda _: None,
        subnode_count: int = 1,
    ) -> SharedNetwork:
        """Return the network for `model_spec`, creating it with `settings` and `example()` on first use.

        The device "auto" selects a GPU if a step of `subnode_count` subnodes is large, unless `run_trial_step` fails.
        """

        def count_step_flops(network: SharedNetwork) -> int:
            stack_size = subnode_count if is_stack_candidate(network) and not settings.autocast else 1
            return count_flops_per_sample(network.create_replica()) * settings.batch_size * stack_size

        def create_network(device: str) -> SharedNetwork:
            return SharedNetwork(model_spec, settings.model_copy(update={"device": device}), example())

        if (variant := compute_variant_id(model_spec)) not in self._networks:
            self._networks[variant] = create_on_usable_device(
                settings.device, create_network, run_trial_step, count_step_flops
            )
        return self._networks[variant]
