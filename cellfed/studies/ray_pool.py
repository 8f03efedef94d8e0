"""Workers on a Ray cluster. Run directories are returned through Ray, so no shared file system is required."""

import tempfile
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from cellfed.studies.trials import Trial, TrialRequest
from cellfed_core.errors import CellfedError


class RayPool:
    """Runs up to `jobs` concurrent trials on the Ray cluster at `address`."""

    def __init__(self, address: str, jobs: int | None) -> None:
        try:
            import ray
        except ModuleNotFoundError:
            raise CellfedError("--ray needs Ray; install cellfed[ray]") from None
        self._ray, self._job_count = ray, jobs
        self._owns_connection = not ray.is_initialized()
        if self._owns_connection:
            try:
                ray.init(address, logging_level="ERROR")
            except (OSError, ValueError, RuntimeError) as error:
                raise CellfedError(f"cannot reach a Ray cluster at {address}: {_get_first_line(error)}") from None

    def run_trials(self, trials: Sequence[Trial], directory: Path) -> Iterator[tuple[Trial, str]]:
        # Plugins cannot be unloaded, so workers are reused only if all trials have the same plugins.
        is_reusable = len({tuple(trial.scenario.plugins) for trial in trials}) == 1
        task = self._ray.remote(num_cpus=1, max_retries=1, max_calls=0 if is_reusable else 1)(_run_trial_remotely)
        pending, running = deque(trials), dict[Any, Trial]()
        while pending or running:
            while pending and len(running) < (self._job_count or len(trials)):
                trial = pending.popleft()
                running[task.remote(trial.request)] = trial
            (finished_ref,), _ = self._ray.wait(list(running))
            trial = running.pop(finished_ref)
            try:
                error_message, files = self._ray.get(finished_ref)
            except self._ray.exceptions.RayError as error:
                error_message, files = _get_first_line(getattr(error, "cause", error)), {}
            for name, (mode, content) in files.items():
                (path := directory / trial.name / name).parent.mkdir(parents=True, exist_ok=True)
                path.touch(mode)
                path.write_bytes(content)
            yield trial, error_message

    def close(self) -> None:
        if self._owns_connection:
            self._ray.shutdown()


def _run_trial_remotely(request: TrialRequest) -> tuple[str, dict[str, tuple[int, bytes]]]:
    """Run `request`. Return the error message or "", and each output file's mode and content."""
    from cellfed.studies.worker import run_trial

    with tempfile.TemporaryDirectory() as directory:
        error_message = run_trial(request, directory)
        files = (path for path in Path(directory).rglob("*") if path.is_file())
        return error_message, {
            path.relative_to(directory).as_posix(): (path.stat().st_mode & 0o777, path.read_bytes()) for path in files
        }


def _get_first_line(error: object) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
