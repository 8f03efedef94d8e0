"""A subnode's individualized model, from the global model G and each subnode's offset D from the average.

    neighbours    O_p = sum_k softmax_k(sharpness * similarity(p, k) + log n_k) D_k,  over the nearest k other than p
    personalized  P_p = G + s D_p + (1 - s) O_p

A subnode's record stores `offset`, whose buffers are absolute values, since a mixed variance could become negative.
With `mix = "differences"` it also stores `anchor`, the offset from G before training, and when outputs are compared,
`signature`. `origin` is G at the time of the record; it keeps the subnode's model fixed while G changes.
"""

from typing import NamedTuple

from cellfed import Server, Subnode, Upload, Weights
from cellfed.methods import trust
from cellfed.methods.neighbours import MAX_EXACT_SUBNODES, SimilarityIndex, compute_signatures


class MixingEndpoints(NamedTuple):
    """The two offsets from the global model between which `own_share` interpolates."""

    personalized: Weights
    neighbours: Weights
    neighbour_weights: dict[str, float]


def assemble_local_model(server: Server, upload: Upload, *names: str) -> Weights:
    """Merge the bundles `names` of `upload`, later ones overriding. Reject the upload if layers are missing."""
    model = Weights(server.model.layout, {})
    for name in filter(upload.__contains__, names):
        model |= upload[name] if name in upload.sent else upload.reject(f"an upload of {name!r}, which it was not sent")
    if model.vectors.keys() != server.model.vectors.keys():
        upload.reject("an upload that lacks some of the model's layers")
    return model


def record_offset(
    server: Server, subnode: Subnode, model: Weights, origin: Weights, initial_offset: Weights | None, previous: Weights
) -> None:
    """Store the offset of `model` from `origin` in the record of `subnode`.

    `initial_offset` is that of the personalized model from which `model` was trained, or None. `previous` is the global
    model before this round.
    """
    settings = server.settings.personalization
    personalized = model.individualized_layers
    previous_offset = subnode.state.get("offset")
    previous_origin = subnode.state.get("origin", previous)
    offset, subnode.state = personalized - origin, {}
    if settings.mix == "differences" and initial_offset:
        subnode.state["anchor"], offset = initial_offset, offset - initial_offset
    subnode.state["offset"] = offset = server.restricted(offset, subnode).with_buffers(personalized)
    if settings.similarity_of == "outputs":
        personalized_outputs = server.outputs(previous | personalized, subnode)
        subnode.state["signature"] = personalized_outputs - server.outputs(previous, subnode)
    if previous_offset and initial_offset and server.settings.stopping.movement:
        server.note_movement(server.model + offset, previous_origin + previous_offset)


def mix_offsets(model: Weights, personalized: Weights, neighbours: Weights, own_share: float) -> Weights:
    """Return `model` + `own_share` * `personalized` + (1 - `own_share`) * `neighbours`."""
    return Weights.sum([model, personalized, neighbours], [1, own_share, 1 - own_share]).with_buffers(personalized)


def compute_mixing_endpoints(server: Server, subnode: Subnode, comparison: type[SimilarityIndex]) -> MixingEndpoints:
    """Return the personalized and neighbour offsets of `subnode`. Without neighbours, both are its offset."""
    if "offset" not in subnode.state:
        model = server.model.individualized_layers
        zeros = model.zeros().with_buffers(model)
        return MixingEndpoints(zeros, zeros, {})
    offset, neighbour_weights = _get_offset(server, subnode), _compute_neighbour_weights(server, subnode, comparison)
    anchor = _rebase_offset(server, subnode, "anchor") if "anchor" in subnode.state else None
    neighbour_offsets = [_get_offset(server, server.subnodes[name]) for name in neighbour_weights]
    if trust.is_mixing_robust(server):
        neighbour_weights = trust.apply_trust(subnode, neighbour_weights)
        neighbour_offsets = [clip_neighbour_offset(server, subnode, name) for name in neighbour_weights]
    mean_offset = Weights.sum(neighbour_offsets, list(neighbour_weights.values())) if neighbour_weights else offset
    endpoints = (offset, mean_offset)
    personalized, neighbours = (
        (endpoint + anchor if anchor else endpoint).with_buffers(offset) for endpoint in endpoints
    )
    return MixingEndpoints(personalized, neighbours, neighbour_weights)


def clip_neighbour_offset(server: Server, subnode: Subnode, neighbour_id: str) -> Weights:
    """Return the offset of `neighbour_id`, clipped for the mixture of `subnode`."""
    reference_norm = max(_get_offset(server, subnode).norm(), _get_median_norm(server))
    return trust.clip_offset(_get_offset(server, server.subnodes[neighbour_id]), reference_norm)


def _get_median_norm(server: Server) -> float:
    if "median_norm" not in server.cache:
        offsets = [_get_offset(server, record) for record in server.subnodes.values() if "offset" in record.state]
        server.cache["median_norm"] = trust.compute_median_norm(offsets)
    median_norm: float = server.cache["median_norm"]
    return median_norm


def _get_offset(server: Server, subnode: Subnode) -> Weights:
    """Return the offset from the current G. With `mix = "differences"` it is an update, independent of G."""
    offset: Weights = subnode.state["offset"]
    return _rebase_offset(server, subnode, "offset") if server.settings.personalization.mix == "weights" else offset


def _rebase_offset(server: Server, subnode: Subnode, field: str) -> Weights:
    stored: Weights = subnode.state[field]
    if subnode.state.get("origin", server.model) is server.model:
        return stored
    if (key := f"{field}/{subnode.id}") not in server.cache:
        server.cache[key] = (stored + _get_origin_shift(server, subnode)).with_buffers(stored)
    rebased: Weights = server.cache[key]
    return rebased


def _get_origin_shift(server: Server, subnode: Subnode) -> Weights:
    """Return the origin of `subnode` minus the current G. The subnodes of one round share their origin."""
    origin = subnode.state.get("origin") or server.model
    if (key := f"shift/{id(origin)}/{subnode.variant}") not in server.cache:
        server.cache[key] = server.restricted(origin - server.model, subnode).individualized_layers
    shift: Weights = server.cache[key]
    return shift


def _compute_neighbour_weights(server: Server, subnode: Subnode, comparison: type[SimilarityIndex]) -> dict[str, float]:
    if "comparison" not in server.cache:
        settings = server.settings.personalization
        records = [record for name in sorted(server.subnodes) if "offset" in (record := server.subnodes[name]).state]
        if settings.similarity_of == "outputs":
            vectors = [record.state["signature"] for record in records]
        elif len(records) > MAX_EXACT_SUBNODES and settings.mix == "weights" and not trust.is_mixing_robust(server):
            # A sketch is linear and cached, so the offsets of unselected subnodes need not be rebased.
            vectors = [record.state["offset"].sketch + _get_origin_shift(server, record).sketch for record in records]
        else:
            offsets = [_get_offset(server, record) for record in records]
            if trust.is_mixing_robust(server):  # one large offset would dominate the centring
                offsets = [trust.clip_offset(offset, _get_median_norm(server)) for offset in offsets]
            vectors = compute_signatures(offsets)
        server.cache["comparison"] = comparison(records, vectors, settings)
    index: SimilarityIndex = server.cache["comparison"]
    index.expect_subnodes(server.personalized_recipients)
    return index.compute_neighbour_weights(subnode)
