"""Display metadata of metrics: name, unit and direction of improvement."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from cellfed.traces.explain import read_run_settings
from cellfed.traces.reader import TraceFile
from cellfed.traces.records import GLOBAL_METRIC
from cellfed_core.models.trivial_baselines import TRIVIAL_BASELINES
from cellfed_core.storage.run_directory import RunDirectory, read_document, write_document

UNIT_FILE = "unit.json"
SOURCES_IN_METRES = ("positioning", "ujiindoorloc")
DISTANCE_UNIT, FRACTION_UNIT = "unit of the targets", "share of test rows"
BUILT_IN_METRICS = {
    "mean_distance": ("mean position error", DISTANCE_UNIT, False),
    "p90_distance": ("90th percentile of the position error", DISTANCE_UNIT, False),
    "rmse": ("RMSE", DISTANCE_UNIT, False),
    "accuracy": ("accuracy", FRACTION_UNIT, True),
    "top1": ("top-1 accuracy", FRACTION_UNIT, True),
    "top3": ("top-3 accuracy", FRACTION_UNIT, True),
    "power_gap_db": ("power gap to the best beam", "dB", False),
    "nmse": ("NMSE", "linear ratio", False),
    "gain_over_least_squares_db": ("gain over least squares", "dB", True),
    "return": ("return", "reward per episode", True),
    "none": ("metric", "", None),
}
BASELINES = {"wmmse": "WMMSE", GLOBAL_METRIC: "the global model", **TRIVIAL_BASELINES}


@dataclass(frozen=True)
class Metric:
    """A metric's key, display name (`words`), unit and direction of improvement."""

    name: str
    words: str
    unit: str
    higher_is_better: bool | None
    """None if the direction is unknown."""
    is_reference: bool = False
    """Whether this is the run's primary metric measured for another predictor, so that both can share an axis."""

    @property
    def label(self) -> str:
        return f"{self.words} ({self.unit})" if self.unit else self.words


def load_task_metric(run_directory: RunDirectory, name: str | None = None) -> Metric:
    """Return the metric `name` of the run in `run_directory`, by default its primary metric."""
    first_record = TraceFile(run_directory.trace).first_record
    start_fields = first_record["fields"] if first_record else {}
    primary_name = start_fields.get("metric", "none")
    higher_is_better = bool(start_fields.get("higher_is_better"))
    settings = read_run_settings(run_directory)
    metric = build_metric(name or primary_name, primary_name, higher_is_better, settings)
    primary_unit = build_metric(primary_name, primary_name, higher_is_better, settings).unit
    has_primary_unit = metric.name == primary_name or metric.is_reference or metric.unit == primary_unit != ""
    unit_path = run_directory.path / UNIT_FILE
    return replace(metric, unit=read_document(unit_path)["unit"]) if has_primary_unit and unit_path.exists() else metric


def store_metric_unit(run_directory: RunDirectory, unit: str | None) -> None:
    """Replace the unit of the primary metric of the run in `run_directory`. None restores the default."""
    if unit:
        write_document(run_directory.path / UNIT_FILE, {"unit": unit})
    else:
        (run_directory.path / UNIT_FILE).unlink(missing_ok=True)


def get_metric_scale(run_directory: RunDirectory) -> tuple[str, ...]:
    """Return a key that is equal for runs whose primary metrics can be ranked together.

    If the unit is that of the targets, the key also has the data source and the target columns.
    """
    metric, data = load_task_metric(run_directory), read_run_settings(run_directory).get("data", {})
    targets = [str(data.get(key)) for key in ("source", "targets")] if metric.unit == DISTANCE_UNIT else []
    return metric.name, metric.unit, *targets


def build_metric(name: str, primary_name: str, higher_is_better: bool, settings: Mapping[str, Any]) -> Metric:
    """Return the metadata of metric `name`.

    `primary_name` and `higher_is_better` describe the task's primary metric. `settings` is the parsed scenario.
    """
    if name != primary_name and (name in BASELINES or name.endswith(f"_{primary_name}")):
        primary_metric = build_metric(primary_name, primary_name, higher_is_better, settings)
        predictor = name.removesuffix(f"_{primary_name}")
        words = f"{primary_metric.words} of {BASELINES.get(predictor, predictor.replace('_', ' '))}"
        return Metric(name, words, primary_metric.unit, higher_is_better, is_reference=True)
    fallback = (name.removesuffix("_db").replace("_", " "), "dB" * name.endswith("_db"), None)
    words, unit, default_higher_is_better = BUILT_IN_METRICS.get(name, fallback)
    if unit == DISTANCE_UNIT and settings.get("data", {}).get("source") in SOURCES_IN_METRES:
        unit = "m"
    return Metric(name, words, unit, higher_is_better if name == primary_name != "none" else default_higher_is_better)
