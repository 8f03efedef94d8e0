"""`global_takes = "updates"` or `"models"`: an individualized subnode trains only its personalized model.

No gradient is then taken at the global model G, so G fits the global subnodes and may be inaccurate for the rest.
"""

from collections.abc import Sequence

from cellfed import Bundles, Local, Server, Upload, Weights
from cellfed.methods.global_average import compute_global_average, is_global_model_idle
from cellfed.methods.mixing import assemble_local_model, record_offset
from cellfed.methods.neighbours import SimilarityIndex

comparison = SimilarityIndex


def shared_with_individualized(model: Weights) -> Weights:
    """Return the layers of `model` that an individualized subnode receives: the global layers."""
    return model.global_layers


def train(local: Local, received: Bundles) -> Bundles:
    """Train the personalized model in `received`, and return its global and individualized layers."""
    trained = local.fit(received["model"] | received["own"], anchor=received["own"], mu=local.mu)
    return {"model": trained.global_layers, "own": trained.individualized_layers}


def aggregate(server: Server, uploads: Sequence[Upload]) -> None:
    """Update the global model and the subnodes' records from `uploads`."""
    previous, models = server.model, [assemble_local_model(server, upload, "model", "own") for upload in uploads]
    average = compute_global_average(server, uploads, models, _compute_contribution)
    if not is_global_model_idle(server, uploads):
        server.step(average)
    for upload, model in zip(uploads, models, strict=True):
        initial_offset = upload.sent["own"] - previous if "own" in upload else None
        record_offset(server, upload.subnode, model, average, initial_offset, previous)
    # Recentring modifies every record, so it runs about once per pass over the members.
    is_due = server.round % max(len(server.subnodes) // len(uploads), 1) == 0
    if is_due and server.census.individualized == server.census.members:
        _recentre_global_model(server)


def _uses_updates(server: Server) -> bool:
    """Return whether to average updates; averaging personalized models would bias G against global subnodes."""
    settings = server.settings.personalization
    return settings.global_takes == "updates" or settings.mix == "differences"


def _compute_contribution(server: Server, upload: Upload, layers: Weights) -> Weights:
    return layers - (upload.sent["own"] - server.model) if _uses_updates(server) else layers


def _recentre_global_model(server: Server) -> None:
    """Move G to the members' mean without changing their personalized models. Untrained, G would drift."""
    settings, zeros = server.settings.personalization, server.model.individualized_layers.zeros()
    if not (_uses_updates(server) and settings.individualized_weight):
        return
    field = "anchor" if settings.mix == "differences" else "offset"
    records = [record for _, record in sorted(server.subnodes.items())]
    offsets = [record.state.get(field, zeros) for record in records]
    shift = server.mean(records, offsets).with_buffers(zeros)
    server.state["model"] |= server.model + shift
    for record, offset in zip(records, offsets, strict=True):
        record.state[field] = offset - shift
