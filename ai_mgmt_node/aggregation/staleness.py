"""Rebases uploads that were trained from a previous model version, under buffered timing.

A method receives such an upload as if it had been trained from the current delivery, with its update scaled down:

    M <- S_now + (M - S_then) / sqrt(1 + staleness)

A personalized model is not rebased, because no other subnode has trained it in the meantime.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from ai_mgmt_node.aggregation.outliers import DecodedUpload
from ai_mgmt_node.models.delivery import DeliveredModel, Deliveries
from cellfed_core.aggregation.stale_terms import compute_staleness_weight
from cellfed_core.methods.bundles import PERSONALIZED, Bundles
from cellfed_core.methods.weights import Weights
from cellfed_core.protocol.codec import VersionedVector
from cellfed_core.protocol.layout import Part, Vector


class TrainingBase(NamedTuple):
    """The model version that a subnode trains from, and its delivered models by bundle name and part."""

    version: int
    delivered_models: dict[tuple[str, Part], DeliveredModel]


class TrainingBases:
    """The models delivered to each subnode that is still training. Subnodes with the same base share the arrays."""

    def __init__(self) -> None:
        self._bases: dict[str, TrainingBase] = {}

    def retain_in_flight(self, base_versions: Mapping[str, int], deliveries: Deliveries) -> None:
        """Retain the delivered models of the subnodes in `base_versions`, a model version by subnode id.

        Call this at the end of a round, before `deliveries` discards them.
        """
        previous_bases = {
            subnode_id: base
            for subnode_id, base in self._bases.items()
            if base.version == base_versions.get(subnode_id)
        }
        self._bases = {
            subnode_id: previous_bases.get(subnode_id)
            or TrainingBase(version, deliveries.get_delivered_models(subnode_id, version))
            for subnode_id, version in sorted(base_versions.items())
        }

    def get_delivered_model(self, subnode_id: str, name: str, part: Part, version: int) -> DeliveredModel | None:
        """Return `part` of bundle `name` as delivered to `subnode_id` at `version`, or None."""
        base = self._bases.get(subnode_id)
        return base.delivered_models.get((name, part)) if base and base.version == version else None

    def resize_sources(self, resize_vector: Callable[[Part, Vector], Vector]) -> None:
        """Apply `resize_vector` to every retained source vector after the common layout has changed."""
        for _, delivered_models in self._bases.values():
            for (name, part), delivered in delivered_models.items():
                if delivered.source is not None:
                    delivered_models[name, part] = replace(delivered, source=resize_vector(part, delivered.source))

    def serialize_bases(self, arrays: dict[str, Vector]) -> list[Any]:
        """Return JSON-compatible rows for a checkpoint, and add each distinct vector to `arrays`."""
        array_keys: dict[int, str] = {}

        def store_vector(vector: Vector | None) -> str | None:
            if vector is None:
                return None
            arrays[key := array_keys.setdefault(id(vector), f"start/{len(array_keys)}")] = vector
            return key

        return [
            [
                subnode_id,
                version,
                name,
                part,
                *map(store_vector, (delivered.received.vector, delivered.source, delivered.exact)),
            ]
            for subnode_id, (version, delivered_models) in self._bases.items()
            for (name, part), delivered in delivered_models.items()
        ]

    def deserialize_bases(self, rows: list[Any], arrays: Mapping[str, Vector]) -> None:
        """Load the `rows` and `arrays` that `serialize` produced."""
        for subnode_id, version, name, part, received, source, exact in rows:
            received_vector = VersionedVector(version, arrays[received])
            delivered = DeliveredModel(received_vector, arrays.get(source), arrays.get(exact))
            self._bases.setdefault(subnode_id, TrainingBase(version, {})).delivered_models[name, part] = delivered


def rebase_stale_upload(upload: DecodedUpload, current_bundles: Bundles, staleness: int) -> DecodedUpload:
    """Return `upload`, which is `staleness` versions old, rebased onto `current_bundles`.

    A bundle that is absent from `current_bundles` keeps its original base.
    """
    bundles, base_weights = dict(upload.bundles), dict(upload.base_weights)
    for name, old_base in upload.base_weights.items():
        if name == PERSONALIZED:
            continue
        current_base = current_bundles.get(name)
        if isinstance(current_base, Weights):
            base_weights[name] = Weights(
                old_base.layout,
                {part: current_base.vectors.get(part, old_vector) for part, old_vector in old_base.vectors.items()},
            )
        update = compute_staleness_weight(staleness) * (bundles[name] - old_base)
        bundles[name] |= (base_weights[name] + update).with_buffers(bundles[name])
    return replace(upload, bundles=bundles, base_weights=base_weights)
