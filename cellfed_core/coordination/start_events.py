"""The Started and Resumed trace events."""

import logging
from typing import Any

from cellfed_core.config import Scenario
from cellfed_core.coordination.checkpoint import discard_pending_changes, read_pending_changes
from cellfed_core.coordination.replay import ReplayRequiredError
from cellfed_core.errors import CellfedError
from cellfed_core.models.tasks import tasks
from cellfed_core.storage.formats import FORMAT_VERSION
from cellfed_core.storage.run_directory import RunDirectory
from cellfed_core.tracing.writer import CENTRAL_NODE_NAME, TraceWriter

log = logging.getLogger("cellfed")


def record_start(trace: TraceWriter, scenario: Scenario, run_id: str) -> bool:
    """Write the Started event for `run_id` if `trace` is empty, and return whether it was."""
    if is_new := trace.is_empty:
        trace.record_event("Started", "", CENTRAL_NODE_NAME, **_build_run_metadata(scenario, run_id), finished_rounds=0)
    return is_new


def record_resumption(
    trace: TraceWriter, scenario: Scenario, run_id: str, directory: RunDirectory, finished_rounds: int
) -> None:
    """Write the Resumed event after `finished_rounds`, with the pending setting changes in `directory`."""
    trace.round = finished_rounds
    change_fields: dict[str, Any] = {"changed": changes} if (changes := read_pending_changes(directory)) else {}
    metadata = _build_run_metadata(scenario, run_id)
    trace.record_event("Resumed", "", CENTRAL_NODE_NAME, **metadata, finished_rounds=finished_rounds, **change_fields)
    trace.flush()
    discard_pending_changes(directory)
    log.info("resuming after round %d", finished_rounds)


def build_checkpoint_error(directory: RunDirectory, replay: ReplayRequiredError | None) -> CellfedError:
    """Return the error for a `directory` without an intact checkpoint that satisfies `replay`."""
    if replay and replay.before_round is not None:
        return CellfedError(f"{replay}, and no previous checkpoint is intact")
    checkpoint_directory = directory.checkpoint / "central"
    return CellfedError(f"every checkpoint in {checkpoint_directory} is damaged; remove that to start again")


def _build_run_metadata(scenario: Scenario, run_id: str) -> dict[str, Any]:
    task = tasks[scenario.data.task]
    return {
        "format_version": FORMAT_VERSION,
        "run": run_id,
        "metric": task.metric,
        "higher_is_better": task.higher_is_better,
    }
