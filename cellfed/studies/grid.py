"""`sweep`: runs every combination of a grid of settings, over seeds."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence, Sized
from pathlib import Path
from typing import Any

from cellfed.api.entry_points import Model, OptionalCallable, SubnodeData
from cellfed.scenarios import ScenarioLike, get_scenario_name
from cellfed.studies.custom_inputs import CustomInputs, add_training_overrides
from cellfed.studies.engine import ProgressCallback, open_study, validate_trials
from cellfed.studies.paper import write_paper_outputs
from cellfed.studies.run_metrics import aggregate_outcomes
from cellfed.studies.tables import Findings
from cellfed.studies.trials import build_seed_trials, require_run_count
from cellfed_core.config.loading import parse_assignments
from cellfed_core.errors import CellfedError

PRINTED_COLUMNS = ("mean", "spread", "worst", "individualized", "uplink_bytes", "downlink_bytes", "emulated_s")


def sweep(
    scenario: ScenarioLike | None,
    grid: Mapping[str, Sequence[Any]],
    *,
    seeds: int = 1,
    model: "Model | None" = None,
    data: "SubnodeData | None" = None,
    test_data: "SubnodeData | None" = None,
    collate: "OptionalCallable" = None,
    loss: "OptionalCallable" = None,
    optimizer: "OptionalCallable" = None,
    schedule: "OptionalCallable" = None,
    unit: str | None = None,
    labels: Mapping[str, str] | None = None,
    set: Mapping[str, Any] | None = None,
    out: Path | str | None = None,
    jobs: int | None = None,
    ray: str | None = None,
    note: ProgressCallback | None = None,
) -> Findings:
    """Run `scenario` at every point of `grid`, which maps dotted keys to values. For other arguments, see `compare`."""
    for key, values in grid.items():
        if isinstance(values, str) or not isinstance(values, Sized) or not len(values):
            raise CellfedError(f"the grid needs a list of values for {key}")
        if key in (set or {}):
            raise CellfedError(f"{key} is both set and in the grid; keep one")
    require_run_count(math.prod(map(len, grid.values())), seeds)
    points = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
    inputs, set = CustomInputs(model, data, test_data, collate), add_training_overrides(set, loss, optimizer, schedule)
    scenarios = [inputs.prepare_scenario(scenario, {**set, **point})[0] for point in points]
    trials_by_point = [
        build_seed_trials(point_scenario, point, seeds, inputs)
        for point_scenario, point in zip(scenarios, points, strict=True)
    ]
    validate_trials(trials[0] for trials in trials_by_point)
    with open_study(f"sweep-{get_scenario_name(scenario)}", out, jobs, ray, note, unit) as study:
        outcomes = study.run([trial for trials in trials_by_point for trial in trials])
        groups = [outcomes[start : start + seeds] for start in range(0, len(outcomes), seeds)]
        # A swept `rounds` column shows the grid value, not the mean number of completed rounds.
        table = [aggregate_outcomes(group) | point for group, point in zip(groups, points, strict=True)]
        findings = Findings(study.path, table, outcomes, [*grid, *PRINTED_COLUMNS])
        findings.write()
        write_paper_outputs(findings, False, labels, study.report_progress)
    return findings


def parse_grid(axes: Iterable[str]) -> dict[str, list[Any]]:
    """Parse `axes` of the form `KEY=A,B`, with values as in `--set`. Commas in TOML lists and strings do not split."""
    grid: dict[str, list[Any]] = {}
    for axis in axes:
        key, separator, text = (part.strip() for part in axis.partition("="))
        if not (key and separator and text):
            raise CellfedError(f"expected KEY=A,B, got {axis!r}")
        values = parse_assignments([f"{key}=[{text}]"])[key]
        if not isinstance(values, list):
            values = [parse_assignments([f"{key}={part}"])[key] for part in text.split(",") if part.strip()]
        grid.setdefault(key, []).extend(values)
    return grid
