"""A torch module whose weights are read and loaded as one flat vector per model part."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import Self, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from cellfed_core.config.schema.learning import StructureParameters
from cellfed_core.errors import CellfedError
from cellfed_core.models import (  # noqa: F401
    PRESET_STRUCTURES,
    Shape,
    anchor_points,
    is_built_in_structure,
    models,
    periodic,
    policy,
    row_losses,
    structures,
)
from cellfed_core.models.copying import ModuleTemplate, copy_module
from cellfed_core.models.devices import resolve_device
from cellfed_core.models.dry_run import perform_dry_run
from cellfed_core.models.forward_adapter import get_main_output, infer_forward_adapter
from cellfed_core.models.parts import assign_parts
from cellfed_core.models.per_subnode import call_factory
from cellfed_core.models.randomness import seed_generators, use_seeded_generators
from cellfed_core.models.tensors import Nested, map_nested, promote_to_float32, to_numpy, to_torch
from cellfed_core.models.units import prepare_features
from cellfed_core.models.unregistered_state import UnregisteredState, bind_class_attributes
from cellfed_core.protocol import pb
from cellfed_core.protocol.layout import Part, PartLayout, Vector, Vectors

Result = TypeVar("Result")
EVAL_LAYERS_ATTRIBUTE = "cellfed_held_in_eval"
"""The attribute in which a trained module, itself in evaluation mode, lists the layers that trained in that mode."""


def build_module(model_spec: pb.Blueprint) -> nn.Module:
    """Build the module that `model_spec` describes. Lazy layers remain uninitialized."""
    structure = model_spec.structure
    parameters = StructureParameters.model_validate_json(model_spec.parameters_json or "{}")
    if structure in PRESET_STRUCTURES:
        structure, sizes = PRESET_STRUCTURES[structure]
        parameters = StructureParameters(**sizes)
    factory = models[structure]
    shape = Shape(tuple(model_spec.input_shape), model_spec.outputs, parameters, model_spec.discrete_actions)
    with use_seeded_generators(model_spec.seed):
        module = call_factory(factory, shape, model_spec.subnode, model_spec.capability)
    if not isinstance(module, nn.Module):
        raise CellfedError(f"model {structure!r} returned {type(module).__name__}, not a torch module")
    # Copy the module: a factory may return layers that the user's program also references, which must not be trained.
    return module if is_built_in_structure(structure) or isinstance(factory, ModuleTemplate) else copy_module(module)


class Network:
    """A module with its tensor layout. Subnodes in one process share an instance and load their weights before use."""

    def __init__(self, model_spec: pb.Blueprint, device: str = "cpu", example: Nested = None) -> None:
        """Build the module of `model_spec` on `device`. `example` is a batch of at least two rows, zeros by default."""
        self.device, self.seed = resolve_device(device), model_spec.seed
        self.is_built_in = is_built_in_structure(model_spec.structure)
        self.module = module = build_module(model_spec).to(self.device)
        bind_class_attributes(module)
        self._eval_layer_names = set(list_eval_layers(module))
        if example is None:
            example = prepare_features(np.zeros((2, *model_spec.input_shape), np.float32), model_spec)
        with use_seeded_generators(model_spec.seed):
            device_example = self.move_to_device(example)
            self.forward_adapter, self.example = infer_forward_adapter(copy_module(module).eval(), device_example)
        if any(map(nn.parameter.is_lazy, [*module.parameters(), *module.buffers()])):
            with use_seeded_generators(model_spec.seed), torch.no_grad():
                self.forward_adapter(module.eval(), map_nested(torch.clone, self.example))
        self._set_training_mode(training=True)
        self._state_names, self.aliases = _collect_tensor_names(module)
        self.trainable_names = [name for name, weight in module.named_parameters() if weight.requires_grad]
        if not self.trainable_names:
            raise CellfedError(f"model {model_spec.structure!r} has no trainable weights")
        self.dry_run = perform_dry_run(module, self.forward_adapter, self.example)
        self._has_buffers = bool(list(module.buffers()))
        self._refresh_tensors()
        self.layout = assign_parts(self.tensors, dict(module.named_parameters()), self.dry_run, model_spec)
        self._federated_names = {slot.name for part in self.list_federated_layouts() for slot in part.slots}
        self.initial_arrays = {name: to_numpy(tensor).copy() for name, tensor in self.tensors.items()}

    def list_federated_layouts(self) -> list[PartLayout]:
        """Return the layouts of all parts except the frozen one."""
        return [layout for part, layout in self.layout.items() if part != pb.PART_FROZEN]

    def create_replica(self) -> Self:
        """Return a copy of this network with a separate module, in training mode."""
        self.train()
        replica = copy.copy(self)
        replica.module = copy_module(self.module)
        replica._refresh_tensors()
        vars(replica).pop("unregistered_state", None)
        return replica

    @cached_property
    def unregistered_state(self) -> UnregisteredState:
        """The module's unregistered state, with its values at first access as the initial state; empty if built in."""
        self._refresh_tensors()
        federated_tensors = [self.tensors[name] for name in self._federated_names]
        return UnregisteredState(None if self.is_built_in else self.module, federated_tensors)

    def use_state(self, changes: Vector | None) -> AbstractContextManager[None]:
        """Apply one subnode's unregistered state `changes`. All code that runs the module does so in this context."""
        return self.unregistered_state.use_changes(changes) if self.is_built_in else self._use_custom_state(changes)

    @contextmanager
    def _use_custom_state(self, changes: Vector | None) -> Iterator[None]:
        with self.unregistered_state.use_changes(changes):
            try:
                yield
            finally:
                # `forward` may switch a layer's mode, and `train` may change attributes.
                self._set_training_mode(training=True)

    def move_to_device(self, rows: Nested) -> Nested:
        """Move the tensors in `rows` to this network's device."""
        return rows if self.device.type == "cpu" else map_nested(lambda tensor: tensor.to(self.device), rows)

    def train(self) -> None:
        """Switch to training mode, except for the layers that are fixed in evaluation mode."""
        if not self.module.training:
            self._set_training_mode(training=True)

    def force_eval_mode(self) -> None:
        """Fix all layers in evaluation mode, also during training."""
        self._eval_layer_names = {name for name, _ in self.module.named_modules()}
        self._set_training_mode(training=True)

    def load_weights(self, weights: Vectors) -> None:
        """Copy `weights`, one flat vector per part, into the module."""
        if not self.is_built_in:  # a layer may fold one weight into another while it is in evaluation mode
            self.train()
        if self._has_buffers:
            self._refresh_tensors()
        for part, vector in weights.items():
            if not (self.is_built_in and self.device.type == "cpu" and self.layout[part].is_plain):
                self._load_tensors(self.layout[part].get_tensor_views(vector))
                continue
            for slot in self.layout[part].slots:  # NumPy copies a small tensor three times as fast as torch.
                self._get_array(slot.name)[...] = vector[slot.span].reshape(slot.shape)

    def _get_array(self, name: str) -> Vector:
        """Return a NumPy view of the CPU tensor `name`. It is cached until the tensor gets other memory."""
        tensor, (address, array) = self.tensors[name], self._arrays.get(name, (0, None))
        if array is None or address != tensor.data_ptr():
            array = tensor.detach().numpy()
            self._arrays[name] = tensor.data_ptr(), array
        return array

    def load_frozen(self, arrays: Mapping[str, Vector]) -> None:
        """Load the frozen tensors from `arrays`, keyed by name, and discard the cached unregistered state."""
        self.train()
        self._load_tensors(arrays)
        vars(self).pop("unregistered_state", None)

    @torch.no_grad()
    def _load_tensors(self, arrays: Mapping[str, Vector]) -> None:
        for name, array in arrays.items():
            is_counter = array.dtype.kind == "f" and not self.tensors[name].is_floating_point()
            self.tensors[name].copy_(to_torch(array).round() if is_counter else to_torch(array))

    def read_weights(self, parts: Iterable[Part]) -> Vectors:
        """Return the module's current weights as one flat vector for each of `parts`."""
        if self._has_buffers:
            self._refresh_tensors()
        layouts = {part: self.layout[part] for part in parts}
        slots = (slot for part_layout in layouts.values() for slot in part_layout.slots)
        arrays = {slot.name: to_numpy(self.tensors[slot.name]) for slot in slots}
        return {part: layout.flatten_tensors(arrays) for part, layout in layouts.items()}

    def evaluate(self, weights: Vectors, callback: Callable[[Callable[[Nested], Nested]], Result]) -> Result:
        """Load `weights` and pass an evaluation-mode forward function to `callback`, seeded equally on every call."""
        self.load_weights(weights)
        if self.module.training:
            self._set_training_mode(training=False)
        if not self.is_built_in:
            seed_generators(self.seed)
        with torch.no_grad():
            return callback(lambda rows: self.forward_adapter(self.module, self.move_to_device(rows)))

    def compute_outputs(self, weights: Vectors, rows: Tensor) -> Tensor:
        """Return the real-valued outputs for `rows` under `weights`, with shape (row count, value count)."""
        with self.use_state(None):
            outputs = get_main_output(self.evaluate(weights, lambda module: module(rows.clone()))).cpu()
        real_outputs = torch.view_as_real(outputs) if outputs.is_complex() else outputs
        return promote_to_float32(real_outputs).reshape(len(rows), -1)

    def _set_training_mode(self, training: bool) -> None:
        self.module.train(training)
        if training and self._eval_layer_names:
            for name, layer in self.module.named_modules():
                layer.training = layer.training and name not in self._eval_layer_names

    def _refresh_tensors(self) -> None:
        """Look up the module's tensors again, since `forward` may replace a buffer."""
        state = self.module.state_dict(keep_vars=True)
        self.tensors: dict[str, Tensor] = {name: state[name] for name in self._state_names}
        self._arrays: dict[str, tuple[int, Vector]] = {}


def list_eval_layers(module: nn.Module) -> list[str]:
    """Return the names of the layers of `module` that must stay in evaluation mode during training.

    If the root is in evaluation mode, the module was only loaded or evaluated, so the layers' flags are ignored.
    """
    if not module.training:
        return list(vars(module).get(EVAL_LAYERS_ATTRIBUTE, ()))
    return [name for name, layer in module.named_modules() if not layer.training]


def _collect_tensor_names(module: nn.Module) -> tuple[list[str], dict[str, str]]:
    """Return each tensor's first name, and a map from the other names of tied tensors to the first."""
    state, first_names = module.state_dict(keep_vars=True), dict[int, str]()
    registered = {id(tensor): tensor for tensor in (*module.parameters(), *module.buffers())}
    for name, tensor in state.items():
        if id(tensor) not in registered:
            raise CellfedError(f"the model's state {name!r} is neither a parameter nor a buffer")
        first_names.setdefault(id(tensor), name)
    aliases = {name: first_names[id(tensor)] for name, tensor in state.items() if name != first_names[id(tensor)]}
    return list(first_names.values()), aliases
