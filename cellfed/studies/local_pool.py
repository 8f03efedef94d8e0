"""A pool of reusable local worker processes. A worker that crashes fails only its current trial."""

import json
import pickle
import subprocess
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from cellfed.runtime.launcher.processes import build_child_environment
from cellfed.studies.trials import Trial, TrialRequest
from cellfed_core.common.portability import NEW_PROCESS_GROUP_FLAGS, count_cores, wait_for_first_future


class _Worker:
    def __init__(self, plugins: Sequence[str]) -> None:
        self.plugins = plugins
        # Start a new session, so that Ctrl-C reaches only the study process, which then terminates the worker.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "cellfed.studies.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=build_child_environment(),
            start_new_session=True,
            creationflags=NEW_PROCESS_GROUP_FLAGS,
        )
        assert self._process.stdin and self._process.stdout
        self._request_pipe, self._response_pipe = self._process.stdin, self._process.stdout

    def run_trial(self, request: TrialRequest, path: Path) -> str:
        """Run `request` into `path`. Return the error message, or "" on success."""
        with suppress(OSError):  # a terminated worker is detected when the response is read
            pickle.dump((request, str(path)), self._request_pipe)
            self._request_pipe.flush()
        line = self._response_pipe.readline()
        return json.loads(line) if line else f"its process ended with status {self._process.wait()}"

    def can_run(self, trial: Trial) -> bool:
        """Return whether the process is alive and has the plugins of `trial`, since plugins cannot be unloaded."""
        return self._process.poll() is None and self.plugins == trial.scenario.plugins

    def terminate(self) -> None:
        self._process.kill()
        self._process.wait()
        for pipe in (self._request_pipe, self._response_pipe):
            with suppress(OSError):
                pipe.close()


class LocalPool:
    """Runs trials in up to `jobs` local processes, by default one per core."""

    def __init__(self, jobs: int | None) -> None:
        self._job_count = jobs or count_cores()
        self._idle_workers: list[_Worker] = []

    def run_trials(self, trials: Sequence[Trial], directory: Path) -> Iterator[tuple[Trial, str]]:
        pending, running = deque(trials), dict[Future[str], tuple[_Worker, Trial]]()
        with ThreadPoolExecutor(self._job_count, "study") as executor:
            try:
                while pending or running:
                    while pending and len(running) < self._job_count:
                        trial = pending.popleft()
                        request, worker = trial.request, self._acquire_worker(trial)
                        trial_future = executor.submit(worker.run_trial, request, directory / trial.name)
                        running[trial_future] = (worker, trial)
                    worker, trial = running.pop(future := wait_for_first_future(*running))
                    self._idle_workers.append(worker)
                    yield trial, future.result()
            finally:
                for worker, _ in running.values():
                    worker.terminate()

    def close(self) -> None:
        while self._idle_workers:
            self._idle_workers.pop().terminate()

    def _acquire_worker(self, trial: Trial) -> _Worker:
        if self._idle_workers:
            if (worker := self._idle_workers.pop()).can_run(trial):
                return worker
            worker.terminate()
        return _Worker(trial.scenario.plugins)
