"""S23: encodes the bundles that a method sends to each subnode, and assigns the recipients of each delivery."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import xxhash

from ai_mgmt_node.models.variants import Variants
from cellfed_core.common.seeds import derive_seed
from cellfed_core.config import Scenario
from cellfed_core.errors import CellfedError
from cellfed_core.methods.bundles import MODEL, Bundles, set_bundle_name
from cellfed_core.methods.plain_bundles import encode_plain_bundle
from cellfed_core.methods.state import State, iter_weights
from cellfed_core.methods.weights import Weights
from cellfed_core.privacy.sampling import get_effective_downlink
from cellfed_core.protocol import pb
from cellfed_core.protocol.codec import EncodedPart, VersionedVector, build_upload_form, decode_own, encode
from cellfed_core.protocol.layout import Part, Vector, parse_layout

GLOBAL, INDIVIDUALIZED, TRIAL = "global", "individualized", "trial"


class DeliverySeries(NamedTuple):
    """Identifies the successive versions of one part of a bundle. A difference is relative to the previous version."""

    name: str
    part: Part
    variant: str
    origin: str
    """The bundle's path in the server state or, for a per-subnode bundle, its model type."""
    owner: str = ""


@dataclass(slots=True)
class DeliveredModel:
    """A delivered part. Compression and dtype conversion can make `received` differ from what the method sent."""

    received: VersionedVector
    source: Vector | None = None
    """The method's vector in the common layout. This field and those below are retained for one round."""
    exact: Vector | None = None
    """`source` in the recipients' layout, or None if that equals `received`."""
    encoded: EncodedPart | None = None


@dataclass
class Route:
    """An encoded delivery and the indices of its recipients in the model request."""

    encoded: EncodedPart
    series: DeliverySeries
    recipients: list[int] = field(default_factory=list)

    @property
    def is_individualized(self) -> bool:
        return bool(self.series.owner) and self.series.origin != GLOBAL

    @property
    def is_multicast(self) -> bool:
        """Whether to multicast. The global model is multicast to its group even if it has only one recipient."""
        return self.series.origin == MODEL or len(self.recipients) > 1

    def compute_deduplication_key(self) -> object:
        """Return a key shared by identical deliveries, except individualized ones: any subnode can read a multicast."""
        header, data = self.encoded
        if not self.series.owner:
            return self.series, header.HasField("base_version")
        return self.series if self.is_individualized else (header.SerializeToString(), xxhash.xxh3_128_digest(data))


class Deliveries:
    """Encodes deliveries as differences from the last received version, so compression error is carried forward."""

    def __init__(self, scenario: Scenario, variants: Variants) -> None:
        self._variants = variants
        self._get_form = cache(partial(build_upload_form, get_effective_downlink(scenario)))
        trial_link = scenario.downlink.model_copy(update={"compression": scenario.tests.trial_compression})
        self._get_trial_form = cache(partial(build_upload_form, scenario.get_effective_link(trial_link)))
        self._seed = scenario.seed
        self.latest_deliveries: dict[DeliverySeries, DeliveredModel] = {}
        self.initial_vectors: dict[Part, Vector] = {}
        """The model sent to the initial subnodes together with the model structure."""
        self._subnode_bases: dict[str, dict[tuple[str, Part], tuple[DeliverySeries, int]]] = defaultdict(dict)

    def build_routes(
        self, version: int, state: State, recipient_bundles: Iterator[tuple[pb.Recipient, dict[str, Bundles]]]
    ) -> list[Route]:
        """Return the routes for model `version`, multicasts first.

        `recipient_bundles` yields each recipient with its bundles by model type. Vectors in `state` are encoded once.
        """
        state_paths: dict[int, list[str]] = defaultdict(list)
        for path, weights in iter_weights(state):
            for vector in weights.vectors.values():
                state_paths[id(vector)].append(path)
        routes: dict[object, Route] = {}
        routes_by_part: dict[int, Route] = {}  # by the id of its `encoded`, which the route keeps alive
        for index, (recipient, bundles_by_type) in enumerate(recipient_bundles):
            if recipient.holding == pb.HOLDING_LOST_BASES:
                routes |= {(index, route.series): route for route in self._resend_bases(recipient.subnode, index)}
                continue
            self._record_recipient_cache(recipient, version)
            for model_type, name, part, value in _iter_bundle_parts(bundles_by_type):
                is_single_use = model_type == TRIAL or part == pb.PART_UNSPECIFIED
                matching_paths = [] if is_single_use else state_paths.get(id(value), [])
                state_path = name if name in matching_paths else min(matching_paths, default=None)
                series = DeliverySeries(
                    name, part, recipient.variant, state_path or model_type, "" if state_path else recipient.subnode
                )
                if is_single_use:
                    encoded: EncodedPart | None = self._encode_single_use(series, value, version)
                else:
                    encoded = self._encode_next_version(series, recipient.subnode, value, version)
                if not encoded:
                    continue
                if not (route := routes_by_part.get(id(encoded))):
                    route = Route(encoded, series)
                    route = routes.setdefault(route.compute_deduplication_key(), route)
                    routes_by_part[id(route.encoded)] = route
                route.recipients.append(index)
        return sorted(routes.values(), key=lambda route: not route.is_multicast)

    def get_delivered_model(self, subnode_id: str, name: str, part: Part, version: int) -> DeliveredModel | None:
        """Return `part` of bundle `name` as delivered to `subnode_id` at `version`, or None."""
        series, cached_version = self._subnode_bases[subnode_id].get((name, part), (None, None))
        return self.latest_deliveries.get(series) if series and cached_version == version else None

    def get_delivered_models(self, subnode_id: str, version: int) -> dict[tuple[str, Part], DeliveredModel]:
        """Return all models delivered to `subnode_id` at `version`, by bundle name and part."""
        candidates = (
            (key, self.get_delivered_model(subnode_id, *key, version)) for key in self._subnode_bases[subnode_id]
        )
        return {key: replace(delivered, encoded=None) for key, delivered in candidates if delivered}

    def end_round(self) -> None:
        """Discard everything except the bases of the next differences."""
        self.initial_vectors = {}
        self.latest_deliveries = {
            series: delivered if delivered.source is None else DeliveredModel(delivered.received)
            for series, delivered in self.latest_deliveries.items()
            if self._get_form(series.part).difference
        }

    def resize_sources(self, resize_vector: Callable[[Part, Vector], Vector]) -> None:
        """Apply `resize_vector` after a layout change. Initial subnodes then receive their first model by delivery."""
        self.initial_vectors = {}
        for series, delivered in self.latest_deliveries.items():
            if delivered.source is not None:
                self.latest_deliveries[series] = replace(delivered, source=resize_vector(series.part, delivered.source))

    def evict_subnodes(self, subnode_ids: set[str]) -> None:
        """Discard the cached deliveries and bases of `subnode_ids`."""
        if subnode_ids:
            self.latest_deliveries = {
                series: delivered
                for series, delivered in self.latest_deliveries.items()
                if series.owner not in subnode_ids
            }
        for subnode_id in subnode_ids:
            self._subnode_bases.pop(subnode_id, None)

    def list_cached_bases(self) -> list[tuple[str, DeliverySeries]]:
        """Return each subnode with each series whose next difference it can decode."""
        return [(subnode_id, series) for subnode_id in self._subnode_bases for series in self._get_bases(subnode_id)]

    def record_cached_base(self, subnode_id: str, series: DeliverySeries) -> None:
        """Record that `subnode_id` has cached the latest version of `series`."""
        latest_version = self.latest_deliveries[series].received.version
        self._subnode_bases[subnode_id][series.name, series.part] = (series, latest_version)

    def _get_bases(self, subnode_id: str) -> list[DeliverySeries]:
        return [
            series
            for series, version in self._subnode_bases[subnode_id].values()
            if series in self.latest_deliveries and self.latest_deliveries[series].received.version == version
        ]

    def _resend_bases(self, subnode_id: str, recipient_index: int) -> Iterator[Route]:
        for series in self._get_bases(subnode_id):
            layout = self._variants.alignments[series.part].layouts[series.variant]
            base = self.latest_deliveries[series].received
            encoded = encode(layout, pb.UploadForm(part=series.part), base.vector, base.version)
            set_bundle_name(encoded.header, series.name)
            yield Route(encoded, series, [recipient_index])

    def _record_recipient_cache(self, recipient: pb.Recipient, version: int) -> None:
        if recipient.holding:
            self._subnode_bases.pop(recipient.subnode, None)
        if recipient.holding == pb.HOLDING_INITIAL_MODEL and version == 0:
            for part, vector in self.initial_vectors.items():
                series = DeliverySeries(MODEL, part, recipient.variant, MODEL)
                self._get_or_encode_version(series, vector, 0)
                self._subnode_bases[recipient.subnode][MODEL, part] = series, 0

    def _encode_single_use(self, series: DeliverySeries, value: Any, version: int) -> EncodedPart:
        """Encode a trial model or a plain array; neither is ever the base of a difference."""
        name, part, variant, *_ = series
        if part == pb.PART_UNSPECIFIED:
            form = (self._get_trial_form if series.origin == TRIAL else self._get_form)(part)
            layout = parse_layout(self._variants.models[variant].parts)
            encoded, _ = encode_plain_bundle(value, version, form, layout, {}, seed=derive_seed(self._seed, name))
        else:
            alignment = self._variants.alignments[part]
            form = self._get_trial_form(part)
            vector, seed = alignment.to_variant_layout(variant, value), derive_seed(self._seed, *series)
            encoded = encode(alignment.layouts[variant], form, vector, version, seed=seed)
        set_bundle_name(encoded.header, name)
        return encoded

    def _encode_next_version(
        self, series: DeliverySeries, subnode_id: str, vector: Vector, version: int
    ) -> EncodedPart | None:
        """Encode `version` for `subnode_id`: None if it is cached there, a difference only if its base is cached."""
        bases, key = self._subnode_bases[subnode_id], series[:2]
        if (cached_base := bases.get(key)) == (series, version):
            return None
        bases[key] = series, version
        delivered = self._get_or_encode_version(series, vector, version)
        encoded = delivered.encoded
        assert encoded
        if encoded.header.HasField("base_version") and cached_base != (series, encoded.header.base_version):
            layout = self._variants.alignments[series.part].layouts[series.variant]
            encoded = encode(layout, pb.UploadForm(part=series.part), delivered.received.vector, version)
            set_bundle_name(encoded.header, series.name)
        return encoded

    def _get_or_encode_version(self, series: DeliverySeries, source: Vector, version: int) -> DeliveredModel:
        previous = self.latest_deliveries.get(series)
        if previous and previous.received.version == version:
            return previous
        alignment, form = self._variants.alignments[series.part], self._get_form(series.part)
        layout, exact = alignment.layouts[series.variant], alignment.to_variant_layout(series.variant, source)
        base = previous.received if previous and form.difference else None
        if version == 0 or (form.difference and base is None):
            form = pb.UploadForm(part=series.part)
        encoded = encode(layout, form, exact, version, base, derive_seed(self._seed, *series))
        set_bundle_name(encoded.header, series.name)
        if layout.is_plain and not form.compression and base is None:
            delivered = DeliveredModel(VersionedVector(version, exact), source, None, encoded)
        else:
            received = VersionedVector(version, decode_own(layout, encoded, base))
            delivered = DeliveredModel(received, source, exact, encoded)
        self.latest_deliveries[series] = delivered
        return delivered


def _iter_bundle_parts(bundles_by_type: dict[str, Bundles]) -> Iterator[tuple[str, str, Part, Any]]:
    """Yield (model type, name, part, value). Names must be unambiguous, since a tested subnode receives both types."""
    values_by_key: dict[tuple[bool, str, Part], Any] = {}
    for model_type, bundles in bundles_by_type.items():
        for name, bundle in bundles.items():
            vectors = bundle.vectors if isinstance(bundle, Weights) else {pb.PART_UNSPECIFIED: bundle}
            for part, value in (vectors).items():
                previous = values_by_key.get(key := (model_type == TRIAL, name, part))
                if previous is None:
                    values_by_key[key] = value
                    yield model_type, name, part, value
                elif previous is not value and not _are_equal(previous, value):
                    raise CellfedError(
                        f'`send` gives {name!r} other values for each type; name the individualized "own"'
                    )


def _are_equal(first: Any, second: Any) -> bool:
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(np.array_equal(first[key], second[key]) for key in first)
    return np.array_equal(first, second)
