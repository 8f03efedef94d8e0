"""Runs trials into a study directory, and skips those that have already finished."""

import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from cellfed.api.results import Result
from cellfed.cli.display import format_number
from cellfed.runtime.preflight.scenario_checks import check_scenario
from cellfed.runtime.preflight.unused_settings import find_unused_settings, warn_of_unused_settings
from cellfed.studies.local_pool import LocalPool
from cellfed.studies.progress import PROGRESS_FILE, record_trials
from cellfed.studies.ray_pool import RayPool
from cellfed.studies.study_directory import STUDY_LOCK, is_study_directory
from cellfed.studies.trials import Outcome, Trial
from cellfed.traces.metrics import store_metric_unit
from cellfed_core.common.portability import rename_with_retry
from cellfed_core.common.registry import plugin_scope
from cellfed_core.errors import CellfedError, escape_unprintable
from cellfed_core.storage.locks import acquire_lock
from cellfed_core.storage.run_directory import RunDirectory, get_runs_directory

ProgressCallback = Callable[[str], None]


class WorkerPool(Protocol):
    """Runs trials in parallel."""

    def run_trials(self, trials: Sequence[Trial], directory: Path) -> Iterator[tuple[Trial, str]]:
        """Write each of `trials` to `directory / trial.name`; yield it on completion with its error message or ""."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class Study:
    """An open study directory and the worker pool that runs its trials."""

    path: Path
    pool: WorkerPool
    report_progress: ProgressCallback
    unit: str | None = None
    """Replaces the unit of the runs' primary metric."""

    def run(self, trials: Sequence[Trial], is_tuning: bool = False) -> list[Outcome]:
        """Run the unfinished `trials` and return an outcome for each.

        A run is moved to `runs/` only when it is complete. A failed run is retried by the next call.
        The progress log omits the `trials` if `is_tuning`, since they are not rows of the table.
        """
        runs_directory, unfinished_directory = self.path / "runs", self.path / "unfinished"
        unique_trials = {trial.name: trial for trial in trials}
        pending_trials = [
            trial for name, trial in unique_trials.items() if not RunDirectory(runs_directory / name).summary.exists()
        ]
        if len(pending_trials) < len(unique_trials):
            self.report_progress(
                f"{len(unique_trials) - len(pending_trials)} of {len(unique_trials)} runs are already done"
            )
        for trial in pending_trials:
            for directory in (runs_directory, unfinished_directory):
                shutil.rmtree(directory / trial.name, ignore_errors=True)
        runs_directory.mkdir(exist_ok=True)
        for name in unique_trials.keys() - {trial.name for trial in pending_trials}:
            store_metric_unit(RunDirectory(runs_directory / name), self.unit)
        if not is_tuning:
            record_trials(self.path, unique_trials.values())
        errors = {}
        for finished_count, (trial, error) in enumerate(self.pool.run_trials(pending_trials, unfinished_directory), 1):
            if error:
                errors[trial.name], status_text = error, f"failed: {error}"
                if not is_tuning:
                    record_trials(self.path, [trial], error)
            else:
                store_metric_unit(RunDirectory(unfinished_directory / trial.name), self.unit)
                run_path = rename_with_retry(unfinished_directory / trial.name, runs_directory / trial.name)
                metric = Result(run_path).summary["metric"]
                status_text = f"{metric['name']} {format_number(metric['mean'])}"
            self.report_progress(escape_unprintable(f"[{finished_count}/{len(pending_trials)}] {trial}: {status_text}"))
        if unfinished_directory.exists() and not any(unfinished_directory.iterdir()):
            unfinished_directory.rmdir()
        return [
            Outcome(
                trial,
                None
                if trial.name in errors
                else Result(runs_directory / trial.name, trial.inputs.get_model_factory(trial.scenario)),
                errors.get(trial.name, ""),
            )
            for trial in trials
        ]


def validate_trials(trials: Iterable[Trial], name: str = "") -> None:
    """Validate all `trials` before any of them runs, so that an invalid setting is reported immediately."""
    unused_settings = []
    for trial in trials:
        try:
            with plugin_scope(trial.scenario.plugins):
                check_scenario(trial.scenario, trial.inputs.prepare_scenario(trial.scenario)[1], live=False)
                unused_settings.append(find_unused_settings(trial.scenario, name))
        except CellfedError as error:
            raise CellfedError(f"{error} (with {trial})") from None
    warn_of_unused_settings(*unused_settings)


@contextmanager
def open_study(
    name: str,
    out: Path | str | None,
    jobs: int | None = None,
    ray: str | None = None,
    report_progress: ProgressCallback | None = None,
    unit: str | None = None,
) -> Iterator[Study]:
    """Lock the study directory `out` and yield a study with `jobs` workers, local or on the Ray cluster at `ray`.

    The default directory is called `name`, without a timestamp, so that repeating a command reuses its previous runs.
    """
    path = Path(out) if out else get_runs_directory() / name
    if jobs is not None and jobs < 1:
        raise CellfedError(f"a study needs at least one job, not {jobs}")
    if path.exists() and not is_study_directory(path) and (not path.is_dir() or any(path.iterdir())):
        raise CellfedError(f"{path} is neither an empty directory nor a study; choose another with --out")
    pool: WorkerPool = RayPool(ray, jobs) if ray else LocalPool(jobs)
    with closing(pool):
        path.mkdir(parents=True, exist_ok=True)
        with (path / STUDY_LOCK).open("ab") as lock:
            if not acquire_lock(lock, timeout_s=1.0):  # is_study_running() may briefly hold a shared lock
                raise CellfedError(f"another study is running in {path}; choose another directory with --out")
            (path / STUDY_LOCK).touch()  # the viewer selects the most recently modified study
            (path / PROGRESS_FILE).write_bytes(b"")
            yield Study(path.absolute(), pool, report_progress or (lambda _: None), unit)
