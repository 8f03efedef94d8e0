"""Local storage of a subnode's final model, which is never uploaded under `[privacy]`."""

import json
import logging
from pathlib import Path

from cellfed_core.config import SubnodeSettings
from cellfed_core.config.schema.data import Data
from cellfed_core.errors import CellfedError, escape_unprintable
from cellfed_core.methods.weights import Weights
from cellfed_core.protocol import pb
from cellfed_core.protocol.codec import decode, split_payload
from cellfed_core.protocol.layout import Vectors, iterate_typed_tensors
from cellfed_core.storage.model_files import (
    build_model_metadata,
    build_state_metadata,
    load_weights,
    read_run_id,
    save_model,
)
from cellfed_core.storage.run_directory import encode_file_name
from subnode.client.model_cache import ModelCache

log = logging.getLogger("cellfed")

LOCAL_PATH_SETTINGS = {"path", "test_path", "scaling_from"}


def get_unoccupied_path(path: Path, run_id: str) -> Path:
    """Return `path`, or one under `run_id` if it holds another run's model, which may be that model's only copy."""
    is_free = not path.exists() or read_run_id(path) == run_id
    return path if is_free else path.parent / encode_file_name(f"run-{run_id}") / path.name


def select_model_path(path: Path, run_id: str) -> Path:
    """Return the result of `get_unoccupied_path` for `path` and `run_id`, with a warning if it is not `path`."""
    if (new_path := get_unoccupied_path(path, run_id)) != path:
        log.warning("%s", escape_unprintable(f"{path} is from another run, so the new model goes to {new_path}"))
    return new_path


def write_model_file(
    path: Path,
    model: Vectors,
    model_cache: ModelCache,
    profile: pb.DataProfile,
    settings: Data,
    run_id: str,
    state: pb.SavedState,
) -> None:
    """Save `model` to `path`, with the frozen tensors of `model_cache` and metadata from `profile`, `run_id` and
    `state`.

    The `[data]` `settings` are included, so that `cellfed predict` needs only this file.
    """
    tensors = dict(model_cache.frozen)
    for part, vector in model.items():
        tensors.update(iterate_typed_tensors(model_cache.layout[part].slots, vector))
    tensors |= {alias: tensors[name] for alias, name in model_cache.aliases.items() if name in tensors}
    metadata = (
        build_model_metadata(model_cache.model_spec, profile)
        | build_state_metadata(state)
        | {"data": settings.model_dump_json(exclude=LOCAL_PATH_SETTINGS), "run": json.dumps(run_id)}
    )
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise CellfedError(f"cannot save its model in {path.parent}: {error.strerror}") from None
    save_model(path, tensors, metadata, model_cache.wrapped_paths)


def read_model_vectors(path: Path, models: ModelCache) -> Vectors:
    """Return the parts of the model file at `path` that training changes, in the layout of `models`."""
    parts = [
        pb.PartHeader(part=part, size=layout.raw_size, layout=layout.tensors) for part, layout in models.layout.items()
    ]
    initial_model = pb.InitialModel(parts=parts, aliases=models.aliases, wrapped_paths=models.wrapped_paths)
    payload = load_weights(path, initial_model)
    trained = (encoded for encoded in split_payload(parts, payload) if encoded.header.part != pb.PART_FROZEN)
    return {encoded.header.part: decode(models.layout[encoded.header.part], encoded) for encoded in trained}


def restore_final_model(path: Path | None, run_id: str, models: ModelCache, settings: SubnodeSettings) -> None:
    """Start `models` from the subnode's final model of `run_id`, the run in `model.start_from`.

    Only under `[privacy]`: any other run would upload the model, which must not leave the subnode.
    """
    if not settings.privacy.active_setting:
        return _warn_not_restored("this run has no [privacy]")
    if not (path and path.exists()):
        return _warn_not_restored("it is not in --models, or by default in $CELLFED_STATE/models")
    # A file without a run id is identified by its directory, unless that is from --models.
    if (read_run_id(path) or path.parent.name.removeprefix("run-")) != run_id:
        return _warn_not_restored(f"{escape_unprintable(str(path))} is not from that run")
    weights = read_model_vectors(path, models)
    models.initial_kept = weights.pop(pb.PART_KEPT, None)
    models.previous_weights = Weights(models.layout, weights) if weights else None


def _warn_not_restored(cause: str) -> None:
    log.warning("the subnode's local model from model.start_from is not used: %s", cause)
