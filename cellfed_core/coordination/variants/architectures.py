"""Derives a subnode's model spec from that of its columns, if the model or the method gives it another architecture."""

from pydantic import ValidationError

from cellfed_core.config import Scenario
from cellfed_core.config.schema.learning import StructureParameters
from cellfed_core.errors import CellfedError
from cellfed_core.methods.method import overrides_any_hook
from cellfed_core.methods.registry import build_method
from cellfed_core.models import PRESET_STRUCTURES
from cellfed_core.protocol import pb


class ArchitectureAssigner:
    """Assigns architectures under `scenario`, by `model.architectures` and the method's `choose_sizes`."""

    def __init__(self, scenario: Scenario) -> None:
        self._scenario, self._method = scenario, build_method(scenario)
        self._chooses_sizes = overrides_any_hook(self._method, "choose_sizes")
        self.is_per_subnode = self._chooses_sizes or scenario.model.architectures is not None

    def specialize_spec(self, model_spec: pb.Blueprint, subnode_id: str, capability: float) -> pb.Blueprint:
        """Return `model_spec`, which may be another subnode's, for `subnode_id` with `capability`."""
        if not self.is_per_subnode:
            return model_spec
        model, spec = self._scenario.model, pb.Blueprint()
        spec.CopyFrom(model_spec)
        if model.architectures is not None:
            spec.subnode = model.architectures.get(subnode_id, subnode_id)
            spec.capability = 0 if subnode_id in model.architectures else capability
        if self._chooses_sizes:
            model_sizes = model.model_dump(include=set(StructureParameters.model_fields))
            spec.structure, sizes = PRESET_STRUCTURES.get(model.structure, (model.structure, model_sizes))
            changes = self._method.choose_sizes(self._scenario, StructureParameters(**sizes), subnode_id, capability)
            try:
                spec.parameters_json = StructureParameters(**sizes | dict(changes)).model_dump_json()
            except ValidationError as error:
                problem = error.errors()[0]
                raise CellfedError(f"`choose_sizes` returned a bad {problem['loc'][0]!r}: {problem['msg']}") from None
        return spec


def compute_total_width(model_spec: pb.Blueprint) -> int:
    """Return the sum of the hidden widths and channel counts of `model_spec`."""
    sizes = StructureParameters.model_validate_json(model_spec.parameters_json or "{}")
    return sum(sizes.hidden) + sum(sizes.channels)
