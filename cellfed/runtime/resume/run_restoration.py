"""Preserves a resumed run's initial subnodes, and restores its result if the extension fails."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from cellfed.runtime.preflight.scenario_checks import CheckedScenario
from cellfed_core.coordination.checkpoint import get_or_create_run_id, read_finished_round_count, read_initial_subnodes
from cellfed_core.coordination.revocations import FILE_NAME as REVOCATIONS_FILE
from cellfed_core.coordination.revocations import Revocations
from cellfed_core.errors import CellfedError
from cellfed_core.storage.run_directory import RunDirectory, write_atomically


def restore_initial_subnodes(checked_scenario: CheckedScenario, directory: RunDirectory) -> CheckedScenario:
    """Return `checked_scenario` with the stored run's initial subnodes, even if the data has since gained others.

    Revoked subnodes are not started.
    """
    shard_ids = set(checked_scenario.shards)
    initial_ids = read_initial_subnodes(directory, checked_scenario.initial_count)
    for subnode in initial_ids:
        if subnode not in shard_ids:
            raise CellfedError(f"the data no longer has the subnode {subnode!r}, which is a member of {directory.path}")
    # The checkpoint lists members by admission, but `pooled` depends on the order in which the run started them.
    initial_id_set = set(initial_ids)
    initial_ids = [subnode for subnode in checked_scenario.shards if subnode in initial_id_set]
    early_ids = checked_scenario.started_ids[: checked_scenario.initial_count]
    late_ids = checked_scenario.started_ids[checked_scenario.initial_count :]
    started_ids = [*list(dict.fromkeys([*initial_ids, *early_ids]))[: checked_scenario.initial_count], *late_ids]
    shards = list(dict.fromkeys([*started_ids, *checked_scenario.shards]))
    return replace(checked_scenario, started_ids=_exclude_revoked(started_ids, directory), shards=shards)


def _exclude_revoked(subnodes: Sequence[str], directory: RunDirectory) -> list[str]:
    if not directory.checkpoint.exists():
        return list(subnodes)
    revocations, run = Revocations.load_from_state_directory(), get_or_create_run_id(directory)
    revocations.bind_to_run(directory)
    return [subnode for subnode in subnodes if not revocations.is_revoked(subnode, run, None)]


@contextmanager
def restore_on_failure(directory: RunDirectory) -> Iterator[None]:
    """Restore the finished run in `directory` if its extension fails before completing a round."""
    if not directory.summary.exists():
        yield
        return
    reports = directory.scenario, directory.rounds, directory.measurements, directory.status, directory.summary
    files = {path: path.read_bytes() for path in (*_list_restorable_documents(directory), *reports) if path.exists()}
    round_count, trace_size = read_finished_round_count(directory), directory.trace.stat().st_size
    try:
        yield
    except CellfedError:
        if read_finished_round_count(directory) <= round_count and not directory.is_live():
            for path in _list_restorable_documents(directory) - files.keys():
                path.unlink()
            with directory.trace.open("r+b") as trace:
                trace.truncate(trace_size)
            for path, content in files.items():
                write_atomically(path, content)
        raise


def _list_restorable_documents(directory: RunDirectory) -> set[Path]:
    """Return the checkpoint's JSON files except the revocations, which are never rolled back."""
    return {path for path in directory.checkpoint.glob("*.json") if path.name != REVOCATIONS_FILE}
