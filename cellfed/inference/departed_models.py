"""Rebuilds an absent subnode's model from its checkpointed state, for methods that build models on the subnode."""

from pathlib import Path
from typing import TYPE_CHECKING

from cellfed.api.results import Result
from cellfed_core.coordination.checkpoint import get_or_create_run_id
from cellfed_core.coordination.member import Member
from cellfed_core.coordination.reports.previous_models import PreviousModels
from cellfed_core.data.shard import Source
from cellfed_core.methods.method import overrides_any_hook
from cellfed_core.methods.registry import build_method
from cellfed_core.methods.weights import Weights
from cellfed_core.protocol import pb
from cellfed_core.protocol.layout import parse_layout
from cellfed_core.storage.model_files import load_weights
from cellfed_core.storage.run_directory import RunDirectory, encode_file_name, format_model_file_name
from central_node.rounds.instructions import get_loss_name

if TYPE_CHECKING:
    from subnode.client.local_state import LocalStateStore
    from subnode.learners.learner import Learner


def open_subnode(result: Result, source: Source, subnode: str) -> "tuple[Learner, LocalStateStore]":
    """Return the learner of `subnode`, with the split and the scaling of the run, and its saved state."""
    from cellfed_core.transport.link import Link, LinkClosedError
    from cellfed_core.transport.memory import MemoryBroadcastBus
    from subnode.client.host import Host
    from subnode.client.local_state import LocalStateStore
    from subnode.execution.cohort import InlineBackend
    from subnode.execution.executor import CohortExecutor

    async def reject_connection() -> Link:
        raise LinkClosedError("the run is over")

    surroundings = [move_event["fields"]["surroundings"] for move_event in result.trace("Moved", subnode)]
    host = Host(
        reject_connection, MemoryBroadcastBus(), CohortExecutor(InlineBackend(1), virtual_clock=True), source=source
    )
    state = LocalStateStore(_get_state_directory(result.directory, subnode), saves_every_round=False)
    return host.open_learner(
        result.scenario.dump_subnode_settings(), subnode, ["", *surroundings][-1], None, state
    ), state


def rebuild_model(result: Result, source: Source, subnode: str) -> bool:
    """Save the model of `subnode`, built from the final global model and the state of its last counted upload.

    Return False if that state does not determine a model, or if the subnode retains a file from before an extension.
    """
    from subnode.client.host import read_settings
    from subnode.client.local import Local
    from subnode.client.model_cache import ModelCache
    from subnode.privacy.final_model import write_model_file

    directory, entry = result.directory, result.summary["subnodes"][subnode]
    variants = list(directory.checkpoint.glob("variants/*.model"))
    if (architectures := result.scenario.model.architectures) is not None:
        owner = architectures.get(subnode, subnode)
        variants = [
            path for path in variants if pb.InitialModel.FromString(path.read_bytes()).blueprint.subnode == owner
        ]
    # Only the first variant has a global model file.
    if len(variants) != 1 or not _get_state_directory(directory, subnode).exists() or _is_retained(result, subnode):
        return False
    model, method = pb.InitialModel.FromString(variants[0].read_bytes()), build_method(result.scenario)
    if not (overrides_any_hook(method, "model") or pb.PART_KEPT in parse_layout(model.parts)):
        return False
    learner, state = open_subnode(result, source, subnode)
    profile = learner.build_profile()
    if directory.get_model_path().exists():
        payload = load_weights(directory.get_model_path(), model)
    else:
        payload = memoryview(variants[0].with_suffix(".weights").read_bytes())
    models = ModelCache(learner, model, payload)
    method_state = state.load_state(entry["last_counted_round"], models.layout)
    if not method_state.method_state and method_state.kept_weights is None:
        return False
    settings = read_settings(result.scenario.dump_subnode_settings())
    local = Local(
        subnode,
        result.summary["rounds"] + 1,
        profile.training_rows,
        entry["type"] == "individualized",
        settings,
        method_state.method_state,
        Weights(models.layout, {} if method_state.kept_weights is None else {pb.PART_KEPT: method_state.kept_weights}),
        0.0,
        learner,
        pb.TrainingParameters(loss=get_loss_name(result.scenario)),
        settings.seed,
        models.template,
        profile.validation_rows,
        optimizers=method_state.optimizers,
    )
    vectors = local.add_kept_layers(method.model(local, models.get_received_bundles(0)))
    output_directory = directory.subnode_models if settings.privacy.active_setting else directory.models
    saved_state = learner.export_state(vectors)
    model_path = output_directory / format_model_file_name(subnode)
    write_model_file(model_path, vectors, models, profile, settings.data, get_or_create_run_id(directory), saved_state)
    return True


def _is_retained(result: Result, subnode: str) -> bool:
    member = Member(subnode, "", False, last_upload_round=result.summary["subnodes"][subnode]["last_counted_round"])
    scripted_ids = {event.subnode for event in result.scenario.events}
    return PreviousModels(result.directory, {subnode: member}, (), scripted_ids).is_retained(subnode)


def _get_state_directory(directory: RunDirectory, subnode: str) -> Path:
    run_name = f"run-{get_or_create_run_id(directory)}"
    return directory.checkpoint / "subnodes" / run_name / encode_file_name(f"subnode-{subnode}")
