"""The query and answer types for explaining one subnode in one round."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from cellfed.traces.filters import Filter
from cellfed.traces.records import Record, list_subnode_endpoints
from cellfed.traces.trace_index import TraceIndex


@dataclass(frozen=True)
class ExplanationQuery:
    """The subnode and round to explain, with the run's trace index and settings."""

    trace_index: TraceIndex
    settings: dict[str, Any]
    subnode: str
    round: int

    def get_setting(self, section: str, key: str) -> Any:
        """Return the value of `section.key`, or None if it is not set."""
        return self.settings.get(section, {}).get(key)

    def iter_history(self, *messages: str) -> Iterator[tuple[int, Record]]:
        """Yield (offset, record) for the `messages` that involve the subnode, backwards from the end of the round."""
        lines = self.trace_index.iter_records_backwards(self.round, Filter(nodes=[self.subnode], messages=messages))
        return (line for line in lines if self.subnode in list_subnode_endpoints(line[1]))


@dataclass(frozen=True)
class Answer:
    """The explanation of one topic: a verdict, its reasons and any mixing weights."""

    topic: str
    verdict: str
    reasons: list[str] = field(default_factory=list)
    evidence: int | None = None
    """The byte offset of the trace record that supports the answer."""
    shares: list[tuple[str, float]] = field(default_factory=list)
