"""The average towards which the global model moves while some subnodes are individualized."""

from collections.abc import Callable, Sequence

from cellfed import Server, Upload, Weights


def is_global_model_idle(server: Server, uploads: Sequence[Upload]) -> bool:
    """Return True if only individualized subnodes are retrained. Their `uploads` would spoil the others' model."""
    settings = server.settings
    is_retraining = settings.lifecycle.enabled and server.round > settings.rounds
    has_global_members = server.census.individualized < server.census.members
    is_personalized = not settings.model.individualized_layers and all("own" in upload for upload in uploads)
    return is_retraining and has_global_members and is_personalized


def compute_global_average(
    server: Server,
    uploads: Sequence[Upload],
    models: Sequence[Weights],
    compute_contribution: Callable[[Server, Upload, Weights], Weights],
) -> Weights:
    """Return the weighted mean of `models`, one per upload.

    `compute_contribution` returns the layers that replace an individualized subnode's individualized layers in the
    mean.
    """
    layers, weights = [], []
    for upload, model in zip(uploads, models, strict=True):
        individualized_layers, weight = model.individualized_layers, float(upload.samples)
        if "own" in upload:
            contribution = compute_contribution(server, upload, individualized_layers)
            individualized_layers = contribution.with_buffers(individualized_layers)
            weight *= server.settings.personalization.individualized_weight
        layers.append(individualized_layers)
        weights.append(weight)
    average: Weights = server.model | server.mean(uploads, [model.global_layers for model in models])
    return average | server.mean(uploads, layers, weights) if any(weights) else average
