"""Stores each test row's position error under the final models in a study's run directories."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cellfed.api.results import Result
from cellfed.studies.final_shards import load_final_shards
from cellfed_core.data.shard import Source

POSITION_ERRORS_FILE = "position_errors.npy"


def write_position_errors(run: Result, source: Source) -> None:
    """Save the position errors on the test rows of `source`, for the subnodes included in the mean of `run`."""
    if run.scenario.data.task != "position":
        return
    errors = [np.empty(0)]
    for subnode_id, shard in load_final_shards(run, source).items():
        if subnode_id not in run.summary["metric"]["left_out"]:
            predicted = run.model(subnode_id).compute_outputs(shard.test.features)
            errors.append(np.linalg.norm(predicted - shard.test.targets, axis=1))
    np.save(run.directory.path / POSITION_ERRORS_FILE, np.concatenate(errors).astype(np.float32))


def read_position_errors(runs: Sequence[Result]) -> NDArray[Any]:
    """Return the concatenated errors of `runs`, or an empty array if any are missing or not finite."""
    paths = [run.directory.path / POSITION_ERRORS_FILE for run in runs]
    if not all(path.exists() for path in paths):
        return np.empty(0)
    errors: NDArray[Any] = np.concatenate([np.load(path) for path in paths])
    return errors if np.isfinite(errors).all() else np.empty(0)
