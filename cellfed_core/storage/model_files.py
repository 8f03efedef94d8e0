"""Model files: safetensors, with the scaling and the class names in the metadata."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from google.protobuf import json_format

from cellfed_core.common.portability import rename_with_retry
from cellfed_core.errors import CellfedError
from cellfed_core.models.tensor_names import get_plain_name, match_saved_names
from cellfed_core.protocol import pb
from cellfed_core.protocol.framing import join_payloads
from cellfed_core.protocol.layout import Vector, get_byte_views, parse_layout
from cellfed_core.protocol.model_specs import align_moments, apply_local_scaling, has_local_scaling
from cellfed_core.storage.formats import FORMAT_VERSION, validate_format_version

MAX_SCALARS_LENGTH = 1 << 14
"""The maximum length of `SavedState.scalars_json`, in characters."""


def build_model_metadata(model_spec: pb.Blueprint, profile: pb.DataProfile | None = None) -> dict[str, str]:
    """Return the file metadata for `model_spec`, with the subnode's local scaling if its `profile` is provided.

    Every value is JSON, except `structure` and `task`.
    """
    site_metadata = {}
    if profile and has_local_scaling(model_spec):
        mean = align_moments(profile.features, model_spec.features)[0]
        pooled_mean = np.frombuffer(model_spec.features.centre)
        model_spec = apply_local_scaling(model_spec, profile)
        site_metadata = {"site_mean": np.where(np.isnan(mean), pooled_mean, mean).tolist()}
    entries = {
        **site_metadata,
        "format_version": FORMAT_VERSION,
        "parameters": json.loads(model_spec.parameters_json or "{}"),
        "input_shape": list(model_spec.input_shape),
        "outputs": model_spec.outputs,
        "classes": list(model_spec.classes),
        "discrete_actions": model_spec.discrete_actions,
    }
    for side, scaling in (("feature", model_spec.features), ("target", model_spec.targets)):
        entries[f"{side}_names"] = list(scaling.names)
        entries[f"{side}_centre"] = np.frombuffer(scaling.centre).tolist()
        entries[f"{side}_scale"] = np.frombuffer(scaling.scale).tolist()
        if scaling.own_centres:
            entries[f"{side}_own"] = {"own_centres": list(scaling.own_centres), "own_scales": scaling.own_scales}
    if model_spec.subnode:
        entries["architecture"] = {"subnode": model_spec.subnode, "capability": model_spec.capability}
    if model_spec.HasField("form"):
        entries["form"] = json_format.MessageToDict(model_spec.form, preserving_proto_field_name=True)
    json_entries = {key: json.dumps(value) for key, value in entries.items()}
    return {**json_entries, "structure": model_spec.structure, "task": model_spec.task}


def build_state_metadata(state: pb.SavedState) -> dict[str, str]:
    """Return the file metadata entries that store the unregistered module `state`."""
    metadata = {"module_state": state.scalars_json} if state.scalars_json else {}
    return metadata | ({"module_state_incomplete": "true"} if state.is_incomplete else {})


def read_saved_state(path: Path) -> pb.SavedState:
    """Return the unregistered module state in the model file at `path`."""
    scalars_json = _read_metadata(path).get("module_state", "")
    return pb.SavedState(scalars_json=scalars_json, is_incomplete=read_flag(path, "module_state_incomplete"))


def read_flag(path: Path, key: str) -> bool:
    """Return True if the metadata entry `key` of the model file at `path` is "true"."""
    return _read_metadata(path).get(key) == "true"


def save_model(
    path: Path, tensors: Mapping[str, Vector], metadata: dict[str, str], wrapped_paths: Collection[str] = ()
) -> None:
    """Write `tensors` and `metadata` to `path`, without the wrapper prefixes of the modules at `wrapped_paths`.

    The write is atomic, since the file at `path` may be the only copy of a subnode's previous model.
    """
    temporary_path = path.with_name(f".{path.stem}.partial")
    unwrapped_tensors = {get_plain_name(name, wrapped_paths): tensor for name, tensor in tensors.items()}
    try:
        safetensors.numpy.save_file(unwrapped_tensors, temporary_path, metadata)
    except safetensors.SafetensorError as error:
        temporary_path.unlink(missing_ok=True)
        raise CellfedError(f"cannot write {path}: {error}") from None
    temporary_path.chmod(0o600)  # owner-only, like checkpoints, since a model can leak its training rows
    rename_with_retry(temporary_path, path)


def load_tensors(path: Path) -> dict[str, Vector]:
    """Return the tensors in the model file at `path`, by name."""
    try:
        return safetensors.numpy.load_file(path)
    except safetensors.SafetensorError as error:
        raise CellfedError(f"{path} is damaged: {error}") from None


def load_weights(path: Path, model: pb.InitialModel) -> memoryview:
    """Return the tensors in `path` as the payload of `model`."""
    saved_tensors = load_tensors(path)
    slots = [slot for layout in parse_layout(model.parts).values() for slot in layout.slots]
    names = match_saved_names(saved_tensors, [*(slot.name for slot in slots), *model.aliases], model.wrapped_paths)
    saved_tensors = {names[name]: tensor for name, tensor in saved_tensors.items()}
    saved_shapes = {name: tensor.shape for name, tensor in saved_tensors.items() if name not in model.aliases}
    expected_shapes = {slot.name: tuple(slot.shape) for slot in slots}
    for name in expected_shapes | saved_shapes:
        if saved_shapes.get(name) != expected_shapes.get(name):
            raise CellfedError(
                f"{path} has another structure than this run's model: "
                f"{name!r} is {saved_shapes.get(name, 'missing')} in the file and "
                f"{expected_shapes.get(name, 'missing')} in the model"
            )
    return join_payloads(get_byte_views(saved_tensors[slot.name].astype(slot.dtype) for slot in slots))


def read_site_mean(path: Path) -> Vector | None:
    """Return the subnode's feature means from the model file at `path`, or None unless it used local scaling."""
    mean = _read_metadata(path).get("site_mean")
    return None if mean is None else np.array(json.loads(mean), float)


def read_privacy_releases(path: Path) -> list[dict[str, Any]] | None:
    """Return the differentially private releases behind the global model at `path`, or None if it has none."""
    releases: list[dict[str, Any]] | None = json.loads(_read_metadata(path).get("privacy_releases", "null"))
    return releases


def read_run_id(path: Path) -> str | None:
    """Return the id of the run that produced the model file at `path`, or None unless a subnode saved it."""
    run_id: str | None = json.loads(_read_metadata(path).get("run", "null"))
    return run_id


def read_data_settings(path: Path) -> str | None:
    """Return the `[data]` settings as JSON from the model file at `path`, or None unless a subnode saved it."""
    return _read_metadata(path).get("data")


def read_model_spec(path: Path) -> pb.Blueprint:
    """Return the model specification in the metadata of the model file at `path`."""
    metadata = _read_metadata(path)

    def parse_scaling(side: str) -> pb.Scaling:
        centre, scale = (np.array(json.loads(metadata[f"{side}_{key}"]), float) for key in ("centre", "scale"))
        names, local_scaling = json.loads(metadata[f"{side}_names"]), json.loads(metadata.get(f"{side}_own", "{}"))
        return pb.Scaling(names=names, centre=centre.tobytes(), scale=scale.tobytes(), **local_scaling)

    return pb.Blueprint(
        structure=metadata["structure"],
        task=metadata["task"],
        parameters_json=metadata["parameters"],
        features=parse_scaling("feature"),
        targets=parse_scaling("target"),
        form=json_format.Parse(metadata["form"], pb.RowForm()) if "form" in metadata else None,
        **json.loads(metadata.get("architecture", "{}")),
        **{key: json.loads(metadata[key]) for key in ("input_shape", "outputs", "classes", "discrete_actions")},
    )


def _read_metadata(path: Path) -> dict[str, str]:
    try:
        with safetensors.safe_open(path, "np") as file:
            metadata = file.metadata() or {}
    except safetensors.SafetensorError as error:
        raise CellfedError(f"{path} is damaged: {error}") from None
    validate_format_version(metadata.get("format_version"), path)
    return metadata
