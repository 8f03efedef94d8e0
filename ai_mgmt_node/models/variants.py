"""Model variants, one per set of input and output sizes. A method's server hooks receive only the common layout."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from ai_mgmt_node.models.alignment import Alignment
from cellfed_core.common.vector_math import compute_distance
from cellfed_core.errors import CellfedError, require_torch
from cellfed_core.methods.weights import Weights
from cellfed_core.protocol import pb
from cellfed_core.protocol.codec import decode, split_payload
from cellfed_core.protocol.layout import FEDERATED_PARTS, Layout, Part, Vector, Vectors, parse_layout

if TYPE_CHECKING:
    from ai_mgmt_node.federation.probe import Probe


def decode_initial_vectors(model: pb.InitialModel, payload: memoryview) -> Vectors:
    """Decode the federated parts of `model` from `payload`; raise `CellfedError` if a weight is not finite."""
    layout = parse_layout(model.parts)
    federated_parts = [
        encoded for encoded in split_payload(model.parts, payload) if encoded.header.part in FEDERATED_PARTS
    ]
    vectors = {encoded.header.part: decode(layout[encoded.header.part], encoded) for encoded in federated_parts}
    if not all(math.isfinite(compute_distance(vector)) for vector in vectors.values()):
        raise CellfedError("the initial model has non-finite weights")
    return vectors


class Variants:
    """The registered model variants, and the alignment of each federated part."""

    def __init__(self, compress: bool) -> None:
        self._compress = compress
        self.models: dict[str, pb.InitialModel] = {}
        self.alignments: dict[Part, Alignment] = {}
        self.common: Layout = {}
        self._probes: dict[str, Probe] = {}

    def add_variant(self, variant: str, model: pb.InitialModel) -> dict[Part, Callable[[Vector], Vector]]:
        """Register `model` as `variant`; return, per part, a function that resizes vectors to the new common layout."""
        layout = {
            part: part_layout for part, part_layout in parse_layout(model.parts).items() if part in FEDERATED_PARTS
        }
        if self.models and layout.keys() != self.alignments.keys():
            raise CellfedError("the model has other parts for these sizes, so it cannot be aligned")
        for part, alignment in self.alignments.items():
            alignment.require_alignable(layout[part])
        self.models[variant] = model
        self.alignments = self.alignments or {part: Alignment(self._compress) for part in layout}
        resizers = {part: alignment.add_variant(variant, layout[part]) for part, alignment in self.alignments.items()}
        self.common = {part: alignment.common for part, alignment in self.alignments.items()}
        return resizers

    def mask_to_variant(self, variant: str, weights: Weights) -> Weights:
        """Return `weights` with zeros in the coordinates that `variant` does not cover."""
        vectors = dict(weights.vectors)
        for part, vector in weights.vectors.items():
            if self.alignments[part].has_gaps(variant):
                is_covered = self.alignments[part].get_coverage_mask(variant)
                vectors[part] = np.where(is_covered, vector, np.zeros_like(vector))
        return Weights(weights.layout, vectors)

    def compute_probe_outputs(self, variant: str, weights: Weights) -> Vector:
        """Return the outputs of `variant` with `weights` on the probe rows. Requires torch."""
        if variant not in self._probes:
            require_torch("comparing models by their outputs")
            from ai_mgmt_node.federation.probe import Probe

            self._probes[variant] = Probe(self.models[variant].blueprint)
        variant_vectors = {
            part: self.alignments[part].to_variant_layout(variant, vector) for part, vector in weights.vectors.items()
        }
        return self._probes[variant].compute_outputs(variant_vectors)
