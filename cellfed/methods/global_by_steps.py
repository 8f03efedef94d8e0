"""`global_takes = "steps"`: an individualized subnode spends a fraction g of its steps on the global model G.

It uploads both models, and the server scales both updates to compensate for the reduced step counts:

    average      A = G + sum_k alpha_k c_k (M_k - G)        c_k = 1 / g if k is individualized, else 1
    personalized v_p <- m v_p + e_p (N_p - P_p),   D_p = P_p + v_p - G        N_p is trained from P_p

Scaling also amplifies minibatch noise, which only averaging reduces. A personalized update is therefore scaled in
proportion to the mixing: e_p = s_p + (1 - s_p) / (1 - g), where s_p is `own_share`.
"""

from collections.abc import Sequence

import numpy as np

from cellfed import Bundles, Local, Server, Upload, Weights
from cellfed.methods.global_average import compute_global_average, is_global_model_idle
from cellfed.methods.mixing import assemble_local_model, record_offset
from cellfed.methods.neighbours import SimilarityIndex
from cellfed_core.protocol.layout import Vector

# A personalized update averages fewer batches than the global update, so it is noisier and uses less momentum.
PERSONALIZED_MOMENTUM_FRACTION = 0.7


class CentredSimilarityIndex(SimilarityIndex):
    """Centres the offsets first: a separately trained global model is not the members' mean, so they share a bias."""

    centred = True

    def compute_similarities(self, index: int) -> Vector:
        """Clamp similarities from below at -max, so that neighbours are weighted equally if none is positive."""
        similarities = super().compute_similarities(index)
        similarities[index] = 0
        clamped: Vector = np.maximum(similarities, -similarities.max())
        return clamped


comparison = CentredSimilarityIndex


def shared_with_individualized(model: Weights) -> Weights:
    """Return the layers of `model` that an individualized subnode receives: all of them."""
    return model


def train(local: Local, received: Bundles) -> Bundles:
    """Train the global model and then the personalized model in `received`, and return both."""
    global_steps, personalized_steps = _split_steps(local.steps, local.settings.personalization.global_steps)
    global_model, personalized = local.fit(received["model"], steps=global_steps), received["own"]
    # The global layers of a split model continue from the first fit, so they are trained for all steps.
    trained = local.fit(
        global_model | personalized, steps=personalized_steps, anchor=personalized, mu=local.mu, optimizer="own"
    )
    return {"model": global_model | trained.global_layers, "own": trained.individualized_layers}


def aggregate(server: Server, uploads: Sequence[Upload]) -> None:
    """Update the global model and the subnodes' records from `uploads`."""
    previous, models = server.model, [assemble_local_model(server, upload, "model") for upload in uploads]
    average = compute_global_average(server, uploads, models, _scale_global_update)
    if not is_global_model_idle(server, uploads):
        server.step(average)
    for upload, model in zip(uploads, models, strict=True):
        if "own" in upload:
            _update_personalized_model(server, upload, previous)
        else:
            record_offset(server, upload.subnode, model, average, None, previous)
        # G varies with the selection; storing it as the origin keeps unselected subnodes' models fixed.
        upload.subnode.state["origin"] = server.model


def _split_steps(steps: int, global_fraction: float) -> tuple[int, int]:
    """Split `steps` into global and personalized step counts, each at least 1."""
    global_steps = max(min(round(global_fraction * steps), steps - 1), 1)
    return global_steps, max(steps - global_steps, 1)


def _compute_global_fraction(server: Server, upload: Upload) -> float:
    """Return the actual fraction of global steps, which differs from the setting because of rounding."""
    global_steps, personalized_steps = _split_steps(upload.steps, server.settings.personalization.global_steps)
    return global_steps / (global_steps + personalized_steps)


def _scale_global_update(server: Server, upload: Upload, layers: Weights) -> Weights:
    """Scale the update by 1 / g. Scale less in buffered rounds, where delayed updates would make G overshoot."""
    scale_factor = max(1 / _compute_global_fraction(server, upload) / server.buffers_under_way, 1)
    return Weights.sum([layers, server.model], [scale_factor, 1 - scale_factor])


def _update_personalized_model(server: Server, upload: Upload, previous: Weights) -> None:
    subnode = upload.subnode
    personalized = assemble_local_model(server, upload, "model", "own")
    start = upload.sent["own"]
    scale_factor = subnode.own_share + (1 - subnode.own_share) / (1 - _compute_global_fraction(server, upload))
    step, velocity = personalized - start, subnode.state.get("velocity")
    momentum_factor = PERSONALIZED_MOMENTUM_FRACTION * server.momentum if velocity else 0
    step = Weights.sum([step, velocity or step], [scale_factor, momentum_factor])
    stepped_model = personalized | (start + step).with_buffers(personalized)
    record_offset(server, subnode, stepped_model, server.model, start - server.model, previous)
    subnode.state["velocity"] = step
