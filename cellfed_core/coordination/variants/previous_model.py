"""Inherits the scaling and the classes of a model from a previous run."""

from pathlib import Path

from cellfed_core.data.readers.table import normalize_name
from cellfed_core.errors import CellfedError
from cellfed_core.protocol import pb
from cellfed_core.protocol.model_specs import has_local_scaling
from cellfed_core.storage.model_files import read_model_spec


def inherit_scaling_and_classes(model_spec: pb.Blueprint, path: Path, uses_local_scaling: bool = False) -> None:
    """Copy the scaling and classes of the model at `path` into `model_spec`.

    Targets that differ, as with a new output head, are left unchanged. A model with per-subnode scaling requires
    `uses_local_scaling`.
    """
    previous_spec = read_model_spec(path)
    if has_local_scaling(previous_spec) and not uses_local_scaling:
        raise CellfedError(f"each subnode scaled its rows locally for {path}, so start from a subnode's model")
    if not _has_matching_columns(previous_spec.features, model_spec.features):
        raise CellfedError(f"the data has other features than {path} was scaled for; set data.scaling to override")
    _copy_scaling(model_spec.features, previous_spec.features)
    if model_spec.classes and set(model_spec.classes) <= set(previous_spec.classes):
        model_spec.classes[:], model_spec.outputs = previous_spec.classes, previous_spec.outputs
    elif (
        not model_spec.classes
        and _has_matching_columns(previous_spec.targets, model_spec.targets)
        and model_spec.task != "reinforcement"
    ):
        _copy_scaling(model_spec.targets, previous_spec.targets)


def _has_matching_columns(previous: pb.Scaling, current: pb.Scaling) -> bool:
    if previous.names and current.names:
        return set(map(normalize_name, previous.names)) == set(map(normalize_name, current.names))
    return len(previous.centre) == len(current.centre)


def _copy_scaling(current: pb.Scaling, previous: pb.Scaling) -> None:
    """Copy `previous` into `current`. Set names only if `current` has names, since subnodes order columns by them."""
    names = list(current.names and (previous.names or current.names))
    current.CopyFrom(previous)
    current.names[:] = names
