"""A worker process that runs trials sequentially. It reads requests from stdin and writes responses to stdout."""

import json
import os
import pickle
import queue
import threading
from contextlib import suppress
from pathlib import Path

from cellfed.api.results import Result
from cellfed.runtime.divergence import warn_of_divergence
from cellfed.runtime.output_directories import create_run_directory
from cellfed.runtime.preflight.scenario_checks import check_scenario
from cellfed.runtime.process import reuse_freed_memory
from cellfed.runtime.simulator import simulate_scenario
from cellfed.studies.custom_inputs import load_worker_inputs
from cellfed.studies.position_errors import write_position_errors
from cellfed.studies.run_warnings import record_warnings
from cellfed.studies.trials import TrialRequest
from cellfed_core.common.portability import detach_stdin
from cellfed_core.config import Scenario
from cellfed_core.data.validation.overview import log_source_notes
from cellfed_core.errors import CellfedError
from cellfed_core.storage.run_directory import RunDirectory


def run_trial(request: TrialRequest, path: str) -> str:
    """Run `request` into `path`. Return the error message, or "" on success."""
    scenario_json, *pickled_inputs = request
    try:
        inputs = load_worker_inputs(*pickled_inputs)
        scenario, source, factory = inputs.prepare_scenario(Scenario.model_validate_json(scenario_json))
        with record_warnings(RunDirectory(Path(path))):
            validated = check_scenario(scenario, source, live=False)
            log_source_notes(validated.source)
            simulate_scenario(
                create_run_directory(validated.scenario, "", Path(path)), validated, default_worker_count=1
            )
            warn_of_divergence(result := Result(path, factory))
        write_position_errors(result, validated.source)
    except CellfedError as error:
        return str(error)
    except Exception as error:
        return f"{type(error).__name__}: {error}".splitlines()[0]
    return ""


def main() -> None:
    """Process requests until stdin is closed."""
    reuse_freed_memory()
    request_stream, response_stream = detach_stdin(), os.fdopen(os.dup(1), "w", encoding="utf-8")
    requests = queue.SimpleQueue[tuple[TrialRequest, str]]()
    os.dup2(2, 1)  # redirect plugin output to stderr, since stdout carries the responses

    def read_requests() -> None:
        with suppress(EOFError, pickle.UnpicklingError):
            while True:
                requests.put(pickle.load(request_stream))
        os._exit(0)  # the study process has exited

    threading.Thread(target=read_requests, daemon=True).start()
    while True:
        print(json.dumps(run_trial(*requests.get())), file=response_stream, flush=True)


if __name__ == "__main__":
    main()
