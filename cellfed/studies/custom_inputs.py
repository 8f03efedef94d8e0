"""The inputs that a Python caller passes to a study besides settings: arrays, a module and registered code."""

import hashlib
import inspect
import io
import pickle
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cloudpickle

from cellfed.api.entry_points import Model, OptionalCallable, SubnodeData, UserInputs, prepare_inputs
from cellfed.scenarios import ScenarioLike
from cellfed_core.common.registry import Registry, get_entry_package
from cellfed_core.config import Scenario
from cellfed_core.data.shard import Source
from cellfed_core.errors import PROJECT_PACKAGES, CellfedError
from cellfed_core.models.tasks import tasks

if TYPE_CHECKING:
    from cellfed.inference.trained_model import ModelFactory

# cloudpickle assigns a random id of 32 hexadecimal digits to each class that it pickles by value.
CLASS_ID_PATTERN = re.compile(rb"\x8c\x20[0-9a-f]{32}")


@dataclass(frozen=True, eq=False)
class CustomInputs:
    """The caller's model, data and collate function, as passed to `simulate`."""

    model: "Model | None" = None
    data: "SubnodeData | None" = None
    test_data: "SubnodeData | None" = None
    collate: OptionalCallable = None

    def prepare_scenario(
        self, scenario: ScenarioLike | None, overrides: Mapping[str, Any] | None = None
    ) -> "tuple[Scenario, Source | None, ModelFactory | None]":
        """Resolve `scenario` with `overrides` as `simulate` does. The split depends on the seed, so is recomputed."""
        user_inputs = UserInputs(self.model, self.data, self.test_data, self.collate)
        return prepare_inputs(scenario, user_inputs, overrides or {})

    def get_model_factory(self, scenario: Scenario) -> "ModelFactory | None":
        """Return the factory of the custom model, or None if `scenario` defines the model."""
        return None if self.model is None else _to_model_factory(self.model)

    @cached_property
    def pickled_bytes(self) -> bytes:
        model_factory = None if self.model is None else _to_model_factory(self.model)
        return pickle_value((model_factory, self.data, self.test_data, self.collate))

    @cached_property
    def digest(self) -> str:
        parts = (self.model, self.data, self.test_data, *filter(None, [self.collate]))
        return compute_fingerprint(parts) if any(part is not None for part in parts) else ""


def _to_model_factory(model: "Model") -> "ModelFactory":
    from cellfed.api.inputs.custom_model import to_model_factory

    return to_model_factory(model)


def add_training_overrides(
    overrides: Mapping[str, Any] | None, loss: OptionalCallable, optimizer: OptionalCallable, schedule: OptionalCallable
) -> dict[str, Any]:
    """Return `overrides` extended with the settings for `loss`, `optimizer` and `schedule`.

    They are converted once, so that a study can vary the learning rate of a provided optimizer.
    """
    if loss is None and optimizer is None and schedule is None:
        return dict(overrides or {})
    from cellfed.api.inputs.custom_training import build_training_settings

    return {**(overrides or {}), **build_training_settings(loss, optimizer, schedule)}


def find_custom_entries(scenario: Scenario) -> list[tuple[str, str, Any]]:
    """Return the registry entries that `scenario` references and that neither cellfed nor a plugin provides."""
    worker_packages = {*PROJECT_PACKAGES, *(Path(plugin).stem for plugin in scenario.plugins)}
    names = {value for section in scenario.model_dump().values() for value in _get_string_values(section)}
    names |= {task.loss for name, task in tasks.entries.items() if name == scenario.data.task}
    entries = Registry.list_all_entries()
    return [entry for entry in entries if entry[1] in names and get_entry_package(entry[2]) not in worker_packages]


def _get_string_values(section: object) -> list[str]:
    return [value for value in section.values() if isinstance(value, str)] if isinstance(section, dict) else []


def load_worker_inputs(inputs: bytes, code: bytes) -> CustomInputs:
    """Register the pickled entries in `code` in this worker process, and return the unpickled `inputs`."""
    for kind, name, entry in pickle.loads(code):
        Registry[object](kind).entries[name] = entry
    return CustomInputs(*pickle.loads(inputs))


def pickle_value(value: object, pickler: type[Any] = cloudpickle.Pickler) -> bytes:
    """Serialize `value` with `pickler`. Raise CellfedError if it cannot be pickled."""
    try:
        pickler(buffer := io.BytesIO()).dump(value)
    except (TypeError, AttributeError, RuntimeError, pickle.PicklingError) as error:
        raise CellfedError(f"your code or data cannot be sent to a study's workers ({error})") from None
    return buffer.getvalue()


def compute_fingerprint(value: object) -> str:
    """Return a SHA-256 digest of the arrays, weights and user code in `value`."""
    return hashlib.sha256(CLASS_ID_PATTERN.sub(b"", pickle_value(value, _FingerprintPickler))).hexdigest()


class _FingerprintPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def persistent_id(self, value: object) -> object:
        """Return a content digest for a `value` that would be pickled by memory address or by name only."""
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
            if torch.nn.parameter.is_lazy(value):
                return "lazy"
            values = value.detach().cpu().to_dense().contiguous().reshape(-1).view(torch.uint8).numpy()
            return f"{value.dtype} {value.shape} {value.requires_grad} {hashlib.sha256(values).hexdigest()}"
        if torch and (substitute := _get_module_substitute(torch, value)):
            return compute_fingerprint(substitute)
        if inspect.isclass(value) or inspect.isfunction(value) or inspect.ismodule(value):
            return _compute_source_digest(value)
        return None


def _get_module_substitute(torch: Any, value: object) -> object:
    if isinstance(value, torch.jit.ScriptModule):
        return [layer.code for layer in value.modules() if hasattr(layer, "forward")], value.state_dict()
    is_parametrized = isinstance(value, torch.nn.Module) and torch.nn.utils.parametrize.is_parametrized(value)
    return (type(value).__base__, vars(value)) if is_parametrized else None


def _compute_source_digest(value: Any) -> str | None:
    """Return the digest of the user's source file from which a worker would import `value`, or None."""
    module = value if inspect.ismodule(value) else sys.modules.get(value.__module__)
    name, file = getattr(value, "__qualname__", ""), getattr(module, "__file__", None)
    is_imported = value is module or (getattr(module, name, None) is value and value.__module__ != "__main__")
    if not (is_imported and file) or Path(file).is_relative_to(sys.prefix) or not Path(file).is_file():
        return None
    return f"{name} {hashlib.sha256(Path(file).read_bytes()).hexdigest()}"
