"""Writes the model files of the run directory."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from cellfed_core.config import Scenario
from cellfed_core.coordination.reports.initial_weights import has_initial_part
from cellfed_core.coordination.variants.registry import Variant
from cellfed_core.protocol import pb
from cellfed_core.protocol.codec import split_payload
from cellfed_core.protocol.layout import Vector, Vectors, iterate_typed_tensors, parse_raw_tensors
from cellfed_core.storage.model_files import build_model_metadata, build_state_metadata, read_flag, save_model
from cellfed_core.storage.run_directory import RunDirectory


@dataclass
class GlobalModelStatus:
    """Properties of the saved global model, for the summary."""

    has_initial_weights: bool = False
    lacks_state: bool = False
    """Set only under `[privacy]`; otherwise the model file records it."""

    def get_refusal_reason(self) -> str:
        """Return the reason why the global model is unusable, or ""."""
        if self.has_initial_weights:
            return "no round updated its initial weights"
        return "its outputs depend on state outside the state_dict, which stayed on the subnodes" * self.lacks_state


@dataclass
class ModelFileWriter:
    """Saves the global and per-subnode models with their metadata."""

    directory: RunDirectory
    get_global_metadata: Callable[[], dict[str, str]]
    is_retained: Callable[[str], bool]
    """Returns True for a subnode whose existing file must not be overwritten."""
    scenario: Scenario
    global_status: GlobalModelStatus

    def __post_init__(self) -> None:
        self._constants: dict[str, tuple[dict[str, str], dict[str, Vector]]] = {}
        self._global_states: list[pb.SavedState] = []

    def delete_partial_files(self) -> None:
        """Delete the partial files of an interrupted attempt. A complete one may be a model's only copy."""
        self._global_states.clear()
        self.directory.models.mkdir(exist_ok=True)
        for path in self.directory.models.glob(".*"):
            path.unlink()

    def save_model_file(self, variant: Variant, subnode_id: str | None, model: Vectors, state: pb.SavedState) -> None:
        """Save `model` and `state` for `subnode_id` (None: the global model). Missing parts use `variant`'s weights."""
        if subnode_id is not None and self.is_retained(subnode_id):
            return
        if variant.id not in self._constants:
            self._constants[variant.id] = (
                build_model_metadata(variant.model.blueprint),
                _load_unfederated_tensors(variant),
            )
        metadata, initial_tensors = self._constants[variant.id]
        if subnode_id is None:
            metadata = metadata | self.get_global_metadata() | self._describe_global_model(variant, model, state)
        elif profile := variant.load_profile(subnode_id):
            metadata = build_model_metadata(variant.model.blueprint, profile)
        if subnode_id is not None:
            metadata = metadata | build_state_metadata(state)
        tensors = dict(initial_tensors)
        for part, vector in model.items():
            tensors.update(iterate_typed_tensors(variant.layout[part].slots, vector))
        tensors |= {alias: tensors[name] for alias, name in variant.model.aliases.items() if name in tensors}
        save_model(self.directory.get_model_path(subnode_id), tensors, metadata, variant.model.wrapped_paths)

    def _describe_global_model(self, variant: Variant, model: Vectors, state: pb.SavedState) -> dict[str, str]:
        """Update `global_status`, and return the file's metadata. Each cell saves the model with its own `state`."""
        self._global_states.append(state)
        status, scalars = self.global_status, {state.scalars_json for state in self._global_states}
        status.has_initial_weights = not self._has_pretrained_weights(variant) and has_initial_part(variant, model)
        is_incomplete = any(state.is_incomplete for state in self._global_states)
        metadata = {"has_initial_weights": "true"} if status.has_initial_weights else {}
        if self.scenario.privacy.active_setting:  # The file's metadata must depend only on the summed uploads.
            status.lacks_state = is_incomplete
            return metadata
        metadata |= build_state_metadata(pb.SavedState(scalars_json=max(scalars), is_incomplete=is_incomplete))
        return metadata | ({"module_state_differs_by_cell": "true"} if len(scalars) > 1 else {})

    def _has_pretrained_weights(self, variant: Variant) -> bool:
        if not (start_from := self.scenario.model.start_from):
            return variant.model.has_given_weights
        path = RunDirectory(Path(start_from)).get_model_path() if Path(start_from).is_dir() else Path(start_from)
        return not (path.exists() and read_flag(path, "has_initial_weights"))


def _load_unfederated_tensors(variant: Variant) -> dict[str, Vector]:
    return {
        slot.name: tensor
        for header, data in split_payload(*variant.unfederated_parts)
        for slot, tensor in parse_raw_tensors(variant.layout[header.part].slots, data)
    }
