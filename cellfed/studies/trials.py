"""One simulation of a study: its settings, its unique name and its outcome."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

from cellfed.api.results import Result
from cellfed.studies.custom_inputs import CustomInputs, compute_fingerprint, find_custom_entries, pickle_value
from cellfed_core.config import Scenario
from cellfed_core.config.loading import apply_overrides
from cellfed_core.errors import CellfedError

MAX_RUN_COUNT = 50_000

TrialRequest = tuple[str, bytes, bytes]
"""The input of a worker: the scenario JSON, the pickled custom inputs and the pickled registry entries."""


@dataclass(frozen=True)
class Trial:
    """One simulation, defined by a scenario and the caller's custom inputs."""

    labels: Mapping[str, Any]
    """The table columns that identify the trial, besides its seed."""
    scenario: Scenario
    inputs: CustomInputs

    @cached_property
    def name(self) -> str:
        """The run directory name, with a hash of the settings, input files, arrays, custom code and cellfed version."""
        file_digests = [
            _compute_file_digest(file, file.stat().st_mtime_ns, file.stat().st_size)
            for file in _list_input_files(self.scenario)
        ]
        code_digest = compute_fingerprint(code) if (code := find_custom_entries(self.scenario)) else ""
        custom_digests = [self.inputs.digest, code_digest]
        settings_json = self.scenario.model_dump_json()
        identity = "\n".join([version("cellfed"), settings_json, *file_digests, *filter(None, custom_digests)])
        prefix = f"{self.scenario.federation.method}-{self.scenario.selection.policy:.40}-seed{self.scenario.seed}"
        return re.sub(r"[^\w-]", "_", prefix, flags=re.ASCII) + "-" + hashlib.sha256(identity.encode()).hexdigest()[:16]

    @property
    def request(self) -> TrialRequest:
        custom_entries = find_custom_entries(self.scenario)
        return self.scenario.model_dump_json(), self.inputs.pickled_bytes, pickle_value(custom_entries)

    def __str__(self) -> str:
        return " ".join(f"{key}={value}" for key, value in {**self.labels, "seed": self.scenario.seed}.items())


@dataclass(frozen=True)
class Outcome:
    """A trial with its result, or with an error message if it failed."""

    trial: Trial
    result: Result | None
    error: str = ""


def require_run_count(point_count: int, seed_count: int) -> None:
    """Raise CellfedError if `point_count * seed_count` exceeds MAX_RUN_COUNT, before any scenario is built."""
    if seed_count < 1:
        raise CellfedError(f"a study needs at least one seed, not {seed_count}")
    if point_count * seed_count > MAX_RUN_COUNT:
        raise CellfedError(
            f"{point_count:,} combinations of settings with seeds={seed_count:,} exceed "
            f"the limit of {MAX_RUN_COUNT:,} runs in a study"
        )


def build_seed_trials(scenario: Scenario, labels: Mapping[str, Any], seeds: int, inputs: CustomInputs) -> list[Trial]:
    """Return `seeds` trials of `scenario` with `labels` and `inputs`, on consecutive seeds from `scenario.seed`."""
    return [
        Trial(labels, apply_overrides(scenario, {"seed": scenario.seed + offset}), inputs) for offset in range(seeds)
    ]


def _list_input_files(scenario: Scenario) -> list[Path]:
    radio = scenario.radio
    radio_table = radio and (radio.rate_table or radio.drive_test or radio.position_table)
    configured_paths = [scenario.data.path, radio_table, radio and radio.gain_map, *scenario.plugins]
    paths = [Path(path) for path in configured_paths if path]
    return [file for path in paths for file in (path, *sorted(path.glob("*"))) if file.is_file()]


@cache
def _compute_file_digest(file: Path, *_version: int) -> str:
    with file.open("rb") as content:
        return f"{file.name} {hashlib.file_digest(content, 'sha256').hexdigest()}"
