"""Reads, filters, explains and exports traces."""

from cellfed.traces.filters import Filter
from cellfed.traces.reader import read_trace

__all__ = ["Filter", "read_trace"]
