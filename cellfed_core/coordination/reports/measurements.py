"""Buffers the subnodes' test measurements until they are written to rounds.csv."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from cellfed_core.coordination.member import Member
from cellfed_core.errors import CellfedError
from cellfed_core.protocol import pb


@dataclass
class MeasurementBuffer:
    """The values of `metric` that were reported since the last `pop_measurements`."""

    metric: str
    values: dict[str, float] = field(default_factory=dict)
    """The metric value by subnode id."""
    lacks_global_metric: bool = False
    """True if a buffered measurement has no value for the global model."""

    def record_measurement(self, member: Member, measurement: pb.Measurement) -> None:
        """Buffer the metric of `member`, and update its global metric from `measurement`."""
        metric_value = member.metrics.get(self.metric)
        if metric_value is not None:
            self.values[member.id] = metric_value
        if measurement.HasField("global_metric"):
            member.global_metric = measurement.global_metric
        elif metric_value is not None and not measurement.of_own_model:
            member.global_metric = metric_value
        elif metric_value is not None:
            self.lacks_global_metric = True

    def pop_measurements(self) -> tuple[dict[str, float], bool]:
        """Return `values` and `lacks_global_metric`, and reset both."""
        measurements, self.values, self.lacks_global_metric = (self.values, self.lacks_global_metric), {}, False
        return measurements


def require_any_measurement(present_members: Iterable[Member], failure_reasons: Mapping[str, str]) -> None:
    """Raise if every one of `present_members` with test rows has an entry in `failure_reasons`."""
    if failure_reasons:
        reasons = [(member.id, failure_reasons.get(member.id)) for member in present_members if member.test_rows]
        if reasons and all(reason for _, reason in reasons):
            raise CellfedError("no subnode can measure its model; {}: {}".format(*min(reasons)))
