"""Prediction with a global model whose subnodes each scaled their rows locally."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cellfed_core.errors import CellfedError
from cellfed_core.protocol import pb
from cellfed_core.protocol.model_specs import has_local_scaling
from cellfed_core.storage.model_files import read_model_spec, read_site_mean

# These distance and spread thresholds are in units of the within-site standard deviation.
NEW_SITE_DISTANCE, MAX_NEW_SITE_SPREAD, MAX_TARGET_SPREAD = 12, 5, 3
MIN_NEW_SITE_ROWS = 10
ComputeOutputs = Callable[[NDArray[Any], pb.Blueprint], NDArray[Any]]


class Site(NamedTuple):
    """One subnode's scaling and the mean of its features."""

    model_spec: pb.Blueprint
    mean: NDArray[np.float64]


def load_sites(path: Path, model_spec: pb.Blueprint) -> list[Site]:
    """Load the subnodes' scalings from the model files next to `path`. Return [] if all share one scaling."""
    if not has_local_scaling(model_spec):
        return []
    model_paths = sorted(path.parent.glob("subnode-*.safetensors"))
    saved_sites = [(read_model_spec(model_path), read_site_mean(model_path)) for model_path in model_paths]
    sites = [
        Site(site_spec, mean)
        for site_spec, mean in saved_sites
        if mean is not None
        and (site_spec.features.names, site_spec.input_shape) == (model_spec.features.names, model_spec.input_shape)
    ]
    if not sites:
        raise CellfedError(f"each subnode scaled its rows locally, so {path} needs the subnodes' model files beside it")
    return sites


def predict_by_site(
    rows: NDArray[Any], model_spec: pb.Blueprint, sites: list[Site], compute_outputs: ComputeOutputs
) -> NDArray[Any]:
    """Call `compute_outputs` on `rows`, each with the scaling of the nearest of `sites`.

    Rows that are far from every site form one new site, centred on their mean.
    """
    if not sites:
        return compute_outputs(rows, model_spec)
    scale = np.frombuffer(model_spec.features.scale)
    columns = list(model_spec.features.own_centres) or list(range(len(scale)))
    positions = rows.reshape(len(rows), -1, len(scale)).mean(axis=1, dtype=float)[:, columns]
    nearest_site, min_distance = np.zeros(len(rows), int), np.full(len(rows), np.inf)
    for site_index, site in enumerate(sites):
        distance = np.linalg.norm(np.nan_to_num((positions - site.mean[columns]) / scale[columns]), axis=1)
        nearest_site = np.where(distance < min_distance, site_index, nearest_site)
        min_distance = np.minimum(distance, min_distance)
    model_specs = [site.model_spec for site in sites]
    if model_spec.features.own_centres and (is_new := min_distance > NEW_SITE_DISTANCE * np.sqrt(len(columns))).any():
        nearest_site[is_new] = len(sites)
        model_specs.append(_build_new_site_spec(positions[is_new], int(is_new.argmax()), model_spec, sites))
    order = np.argsort(nearest_site, kind="stable")
    site_outputs = [
        compute_outputs(rows[nearest_site == site_index], model_specs[site_index])
        for site_index in np.unique(nearest_site)
    ]
    return np.asarray(np.concatenate(site_outputs)[np.argsort(order)])


def _build_new_site_spec(
    positions: NDArray[Any], first_row: int, model_spec: pb.Blueprint, sites: list[Site]
) -> pb.Blueprint:
    columns, scale = list(model_spec.features.own_centres), np.frombuffer(model_spec.features.scale)
    origins = np.array([np.frombuffer(site.model_spec.targets.centre) for site in sites])
    has_unknown_origin = (origins.std(axis=0) > MAX_TARGET_SPREAD * np.frombuffer(model_spec.targets.scale)).any()
    is_one_site = (np.nanstd(positions, axis=0) <= MAX_NEW_SITE_SPREAD * scale[columns]).all()
    if has_unknown_origin or not is_one_site or len(positions) < MIN_NEW_SITE_ROWS:
        remedy = f"give {MIN_NEW_SITE_ROWS} or more rows of one new site at a time"
        raise CellfedError(
            f"the row at index {first_row} lies at none of the run's sites, each of which has a separate origin; "
            f"{'attach its site as a subnode' if has_unknown_origin else remedy}"
        )
    centre, site_spec = np.frombuffer(model_spec.features.centre).copy(), pb.Blueprint()
    centre[columns] = np.nanmean(positions, axis=0)
    site_spec.CopyFrom(model_spec)
    site_spec.features.centre = centre.tobytes()
    return site_spec
