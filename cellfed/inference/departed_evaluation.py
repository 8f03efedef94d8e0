"""Completes the summary entries of subnodes that left before the end, from the rows that the launcher can read."""

import json
import logging
from collections.abc import Collection
from pathlib import Path

from cellfed.api.results import Result
from cellfed.inference.departed_models import open_subnode, rebuild_model
from cellfed.runtime.torch_state import preserve_torch_state
from cellfed_core.data.shard import Source
from cellfed_core.errors import describe_error, escape_unprintable
from cellfed_core.methods.bundles import MODEL
from cellfed_core.models.tasks import tasks
from cellfed_core.protocol import pb
from cellfed_core.storage.model_files import load_weights, read_model_spec, read_saved_state
from cellfed_core.storage.run_directory import RunDirectory, read_document, write_document

log = logging.getLogger("cellfed")


def score_departed_subnodes(directory: RunDirectory, source: Source, started_ids: Collection[str]) -> None:
    """Save the missing models of absent subnodes, and set `metric` and `metrics` for those in `started_ids`."""
    if not directory.summary.exists():
        return
    summary, result = read_document(directory.summary), Result(directory.path)
    absent_entries = {subnode_id: entry for subnode_id, entry in summary["subnodes"].items() if not entry["present"]}
    if not absent_entries:
        return
    for subnode_id, entry in absent_entries.items():
        try:
            with preserve_torch_state(result.scenario):
                if rebuild_model(result, source, subnode_id):
                    path = directory.get_model_path(subnode_id).relative_to(directory.path).as_posix()
                    entry |= {"model": path, "metric": None, "metrics": {}}
                    if entry["own_share"] is not None:  # the management node did not mix other models into this one
                        entry["own_share"] = 1.0
        except Exception as error:  # the user's method, module or dataset may raise
            reason = escape_unprintable(describe_error(error))
            log.warning("cannot rebuild the model of %s: %s", escape_unprintable(subnode_id), reason)
    measurable_ids = () if result.scenario.privacy.active_setting else started_ids
    unscored_entries = {
        subnode_id: entry
        for subnode_id, entry in absent_entries.items()
        if not entry["metrics"] and entry["model"] and entry["test_rows"] and subnode_id in measurable_ids
    }
    for subnode_id, entry in unscored_entries.items():
        try:
            with preserve_torch_state(result.scenario):
                entry["metrics"] = dict(sorted(_measure_saved_model(result, source, subnode_id).items()))
        except Exception as error:  # the user's module or dataset may raise, which may be why the subnode left
            reason = escape_unprintable(describe_error(error))
            log.warning("cannot measure the saved model of %s: %s", escape_unprintable(subnode_id), reason)
        entry["metric"] = entry["metrics"].get(tasks[result.scenario.data.task].metric)
    write_document(directory.summary, summary)


def _measure_saved_model(result: Result, source: Source, subnode_id: str) -> dict[str, float]:
    """Measure the saved model with the subnode's learner, so that split, scaling and metrics match the run."""
    from subnode.client.model_cache import ModelCache

    directory, path = result.directory, result.directory.get_model_path(subnode_id)
    learner, _ = open_subnode(result, source, subnode_id)
    learner.build_profile()
    model = _find_variant(directory, path)
    models = ModelCache(learner, model, load_weights(path, model))
    local_layers = {} if models.initial_kept is None else {pb.PART_KEPT: models.initial_kept}
    if (state := read_saved_state(path)).is_incomplete:
        return {}
    learner.import_state(state)
    return learner.compute_test_metrics(models.get_received_bundles(0)[MODEL].vectors | local_layers)


def _find_variant(directory: RunDirectory, model_path: Path) -> pb.InitialModel:
    def get_signature(model_spec: pb.Blueprint) -> tuple[object, ...]:
        feature_names = list(model_spec.features.names)
        architecture = model_spec.subnode, json.loads(model_spec.parameters_json or "{}")
        return list(model_spec.input_shape), model_spec.outputs, feature_names, list(model_spec.classes), architecture

    expected = get_signature(read_model_spec(model_path))
    models = (pb.InitialModel.FromString(path.read_bytes()) for path in directory.checkpoint.glob("variants/*.model"))
    return next(model for model in models if get_signature(model.blueprint) == expected)
