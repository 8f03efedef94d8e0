"""The figures that a method records with `local.log_metric` and `server.log_metric`."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from cellfed_core.errors import CellfedError
from cellfed_core.methods.weights import to_numpy
from cellfed_core.storage.round_columns import ROUND_COLUMNS

MAX_LOGGED_METRICS = 64
METRIC_NAME_PATTERN = re.compile(r"[A-Za-z_][\w./ -]{0,63}", re.ASCII)


def is_valid_metric_name(name: object) -> bool:
    """Return whether `name` can be an additional column of rounds.csv."""
    return isinstance(name, str) and bool(METRIC_NAME_PATTERN.fullmatch(name)) and name not in ROUND_COLUMNS


def filter_logged_metrics(metrics: Mapping[str, float]) -> dict[str, float]:
    """Return at most MAX_LOGGED_METRICS of the received `metrics`, without invalid names and non-finite values."""
    valid_items = (item for item in metrics.items() if is_valid_metric_name(item[0]) and math.isfinite(item[1]))
    return dict(sorted(valid_items)[:MAX_LOGGED_METRICS])


def average_logged_metrics(tables: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Return the mean of each name over those of `tables` that have it."""
    log = MetricLog()
    for table in tables:
        for name, value in table.items():
            log.values.setdefault(name, []).append(value)
    return log.compute_means()


class MetricLog:
    """The values that were logged during one call of a hook."""

    def __init__(self) -> None:
        self.values: dict[str, list[float]] = {}

    def add_value(self, name: str, value: Any) -> None:
        """Record `value`, a number or a tensor with one element, under `name`. None and NaN are skipped."""
        if not is_valid_metric_name(name):
            rule = (
                "a built-in column of rounds.csv" if name in ROUND_COLUMNS else "not up to 64 letters, digits or _./-"
            )
            raise CellfedError(f"log_metric: the name {name!r:.80} is {rule}")
        if name not in self.values and len(self.values) == MAX_LOGGED_METRICS:
            raise CellfedError(f"log_metric: a round has at most {MAX_LOGGED_METRICS} names")
        array = to_numpy(math.nan if value is None else value)
        if array.size != 1 or array.dtype.kind not in "biuf":
            raise CellfedError(f"log_metric: the value of {name!r} must be one number, not {value!r:.60}")
        if math.isfinite(number := float(array.item())):
            self.values.setdefault(name, []).append(number)

    def compute_means(self) -> dict[str, float]:
        """Return the mean of each name's values, independent of their order."""
        return {
            name: math.fsum(value / len(values) for value in values) for name, values in sorted(self.values.items())
        }
