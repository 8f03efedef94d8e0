"""The variant id and the feature and target scaling of a model spec (`pb.Blueprint`)."""

from functools import lru_cache

import numpy as np
import xxhash

from cellfed_core.data.columns.features import find_column_indices
from cellfed_core.errors import CellfedError
from cellfed_core.protocol import pb
from cellfed_core.protocol.layout import Vector

# A mean rounded to a power of two is usable as a centre only if it is within this many scales of 0.
MAX_COARSE_MEAN_SCALES = 20


def compute_variant_id(model_spec: pb.Blueprint) -> str:
    """Return the hash that identifies `model_spec`."""
    return xxhash.xxh3_64_hexdigest(model_spec.SerializeToString(deterministic=True))


def apply_local_scaling(model_spec: pb.Blueprint, profile: pb.DataProfile) -> pb.Blueprint:
    """Return `model_spec` with the centres and scales of the subnode with `profile`.

    The subnode and the central node compute the same result.
    """
    if not has_local_scaling(model_spec):
        return model_spec
    local_spec = pb.Blueprint()
    local_spec.CopyFrom(model_spec)
    for scaling, summary in ((local_spec.features, profile.features), (local_spec.targets, profile.targets)):
        if not scaling.own_centres:
            continue
        mean, variance = align_moments(summary, scaling)
        centre, scale = np.frombuffer(scaling.centre).copy(), np.frombuffer(scaling.scale).copy()
        is_local = np.isin(np.arange(len(centre)), scaling.own_centres) & ~np.isnan(mean)
        is_coarse = is_local & summary.coarse & (variance == 0)
        if not summary.mean or (np.abs(mean) > MAX_COARSE_MEAN_SCALES * scale)[is_coarse].any():
            raise CellfedError("this run uses per-subnode centring, and the subnode has too few distinct rows")
        # Under differential privacy the pooled statistics are unknown, and default to centre 0 and scale 1.
        reference_scale = np.where((centre == 0) & (scale == 1), np.abs(mean), scale)
        centre[is_local] = mean[is_local]
        # A locally near-constant column keeps the pooled scale, since a local scale would amplify its noise.
        is_scaled = is_local & scaling.own_scales & (variance > (1e-6 * reference_scale) ** 2)
        scale[is_scaled] = np.sqrt(variance[is_scaled])
        scaling.CopyFrom(pb.Scaling(names=scaling.names, centre=centre.tobytes(), scale=scale.tobytes()))
    return local_spec


def has_local_scaling(model_spec: pb.Blueprint) -> bool:
    """Return whether `model_spec` has columns that each subnode centres on its local mean."""
    return bool(model_spec.features.own_centres or model_spec.targets.own_centres)


def align_moments(summary: pb.ColumnSummary, scaling: pb.Scaling) -> tuple[Vector, Vector]:
    """Return the means and variances in `summary`, in the column order of `scaling`, with NaN for missing columns."""
    column_count = len(scaling.centre) // 8
    order = find_column_indices(scaling.names, summary.names) if scaling.names else list(range(column_count))
    mean, variance = (
        np.r_[np.frombuffer(moment_bytes), np.nan][order] if moment_bytes else np.full(column_count, np.nan)
        for moment_bytes in (summary.mean, summary.variance)
    )
    return mean, variance


def is_identity(scaling: pb.Scaling) -> bool:
    """Return whether every centre in `scaling` is 0 and every scale 1, as under `data.scaling = "none"`."""
    return _is_identity(scaling.centre, scaling.scale)


@lru_cache(maxsize=16)
def _is_identity(centre: bytes, scale: bytes) -> bool:
    return not np.frombuffer(centre).any() and bool((np.frombuffer(scale) == 1).all())


def scale_values(values: Vector, scaling: pb.Scaling) -> Vector:
    """Standardize `values` with `scaling`, as float32. NaN becomes 0, which is the column's mean.

    The centre is subtracted in float64, since float32 has no metre precision for coordinates in the millions.
    """
    result = np.empty(values.shape, np.float32)
    np.subtract(values, np.frombuffer(scaling.centre), out=result, dtype=np.float64, casting="same_kind")
    result /= np.frombuffer(scaling.scale).astype(np.float32)
    return (
        np.nan_to_num(result, copy=False, nan=0.0, posinf=np.inf, neginf=-np.inf) if np.isnan(result.sum()) else result
    )


def unscale_values(values: Vector, scaling: pb.Scaling) -> Vector:
    """Convert standardized `values` back to the data's units, using `scaling`."""
    return values * np.frombuffer(scaling.scale) + np.frombuffer(scaling.centre)
