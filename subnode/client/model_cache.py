"""The cache of the model bundles that a subnode has received."""

import copy
from collections.abc import Sequence
from functools import lru_cache
from operator import itemgetter
from typing import Any

import numpy as np
import xxhash

from cellfed_core.errors import CellfedError
from cellfed_core.methods.bundles import MODEL, Bundles, get_bundle_name
from cellfed_core.methods.plain_bundles import decode_plain_bundle
from cellfed_core.methods.weights import Weights
from cellfed_core.protocol import pb
from cellfed_core.protocol.codec import EncodedPart, VersionedVector, decode, split_payload
from cellfed_core.protocol.framing import ProtocolError, join_payloads
from cellfed_core.protocol.layout import (
    FEDERATED_PARTS,
    Part,
    PartLayout,
    Vectors,
    get_byte_views,
    parse_layout,
    parse_raw_tensors,
)
from subnode.learners.learner import Learner


def build_initial_model(learner: Learner, model_spec: pb.Blueprint) -> tuple[pb.InitialModel, memoryview]:
    """Build the model for `model_spec` with `learner`, and return its `InitialModel` message and payload."""
    layout, tensors, aliases, wrapped_paths, has_given_weights, flops_per_sample = learner.build_model(model_spec)
    headers = [
        pb.PartHeader(part=part, size=part_layout.raw_size, layout=part_layout.tensors)
        for part, part_layout in layout.items()
    ]
    slot_tensors = (tensors[slot.name] for part_layout in layout.values() for slot in part_layout.slots)
    payload = join_payloads(get_byte_views(slot_tensors))
    model = pb.InitialModel(
        blueprint=model_spec,
        parts=headers,
        aliases=aliases,
        wrapped_paths=wrapped_paths,
        has_given_weights=has_given_weights,
        flops_per_sample=flops_per_sample,
    )
    return model, payload


@lru_cache(maxsize=16)
def _build_template(layouts: tuple[tuple[Part, PartLayout], ...]) -> Weights:
    federated = {part: layout for part, layout in layouts if part in FEDERATED_PARTS}
    zeros = {part: np.broadcast_to(layout.dtype.type(0), layout.size) for part, layout in federated.items()}
    return Weights(dict(layouts), zeros)


class ModelCache:
    """The model layout and the latest received version of each bundle part."""

    def __init__(self, learner: Learner, initial: pb.InitialModel, payload: memoryview) -> None:
        if initial.HasField("weights_digest"):
            rebuilt, payload = build_initial_model(learner, initial.blueprint)
            if xxhash.xxh3_64_intdigest(payload) != initial.weights_digest:
                raise CellfedError('this torch generates other weights from the seed; use model.signalling = "name"')
            initial = rebuilt
        received_layout = parse_layout(initial.parts)
        parts = {encoded.header.part: encoded for encoded in split_payload(initial.parts, payload)}
        frozen = (
            parse_raw_tensors(received_layout[pb.PART_FROZEN].slots, parts.pop(pb.PART_FROZEN).data)
            if pb.PART_FROZEN in parts
            else ()
        )
        self.model_spec, self.aliases = initial.blueprint, dict(initial.aliases)
        self.wrapped_paths = list(initial.wrapped_paths)
        self.frozen = {slot.name: tensor for slot, tensor in frozen}
        self.layout = learner.prepare_model(initial.blueprint, self.frozen)
        self.template = _build_template(tuple(self.layout.items()))
        """The names and shapes of the federated tensors, as zero-stride arrays that allocate no memory."""
        for part, layout in received_layout.items():
            difference = layout.describe_mismatch(self.layout[part].tensors) if part in self.layout else "other layers"
            if difference:
                raise CellfedError(f"the locally installed model differs from the federation's: {difference}")
        weights = {part: decode(self.layout[part], encoded) for part, encoded in parts.items()}
        self.initial_kept = weights.pop(pb.PART_KEPT, None)
        self.previous_weights = Weights(self.layout, weights) if initial.is_own and weights else None
        weights = {} if initial.is_own else weights
        self._cached: dict[tuple[str, Part], tuple[int, Any]] = {
            (MODEL, part): (0, vector) for part, vector in weights.items()
        }
        self._test_bundles: dict[tuple[str, Part], tuple[int, Any]] = {}
        self._global_versions = dict.fromkeys(weights, 0)
        """The global version of each part of "model"; -1 if the method sent a substitute under that name."""

    @property
    def newest_version(self) -> int:
        return max((version for version, _ in self._cached.values()), default=0)

    def store_delivery(self, delivery: pb.FederatedModelDelivery, payload: memoryview) -> None:
        """Decode `payload` and cache it under the name, part and version in `delivery`."""
        header = delivery.header
        key = get_bundle_name(header), (part := header.part)
        if part == pb.PART_UNSPECIFIED:
            value = decode_plain_bundle(EncodedPart(header, payload), self.layout, {})
        elif part in FEDERATED_PARTS and part in self.layout:
            base = (
                VersionedVector(*self._cached[key]) if header.HasField("base_version") and key in self._cached else None
            )
            value = decode(self.layout[part], EncodedPart(header, payload), base)
        else:
            raise ProtocolError("a delivery of a part that the model does not have")
        (self._test_bundles if delivery.for_test else self._cached)[key] = header.version, value
        if key[0] == MODEL and not delivery.for_test:
            self._global_versions[part] = -1 if delivery.stand_in else header.version

    def get_global_model(self, version: int) -> Vectors | None:
        """Return the global model of `version`, or None if a part is missing or the model has kept layers."""
        parts = self.template.vectors
        if self.initial_kept is not None or any(self._global_versions.get(part) != version for part in parts):
            return None
        return {part: self._cached[MODEL, part][1] for part in parts}

    def decode_model(self, headers: Sequence[pb.PartHeader], payload: memoryview) -> Vectors:
        """Decode a complete model from `headers` and `payload`, without caching it."""
        if {header.part for header in headers} != self.layout.keys() - {pb.PART_FROZEN}:
            raise ProtocolError("a model whose parts differ from the local model's")
        encoded_parts = split_payload(headers, payload)
        return {encoded.header.part: decode(self.layout[encoded.header.part], encoded) for encoded in encoded_parts}

    def get_received_bundles(self, version: int, include_test_bundles: bool = False) -> Bundles:
        """Return the cached bundles of `version`. `include_test_bundles` also returns and evicts the test bundles."""
        cached = self._cached
        if include_test_bundles:
            cached, self._test_bundles = cached | self._test_bundles, {}
        bundles: Bundles = {MODEL: Weights(self.layout, {})}
        for (name, part), (cached_version, value) in sorted(cached.items(), key=itemgetter(0)):
            if cached_version != version:
                continue
            if part == pb.PART_UNSPECIFIED:
                bundles[name] = copy.deepcopy(value)  # a method may mutate `value`, which a repeated round reuses
            elif type(bundle := bundles.get(name)) is Weights:
                bundle.vectors[part] = value
            else:
                bundles[name] = Weights(self.layout, {part: value})
        return bundles
