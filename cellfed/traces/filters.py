"""Filters for trace records."""

import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import orjson

from cellfed.traces.records import DELIVERY_MODES, Record, get_relayed_subnode, get_sources, list_record_names
from cellfed_core.errors import CellfedError, suggest_choice
from cellfed_core.tracing.writer import MANAGER_NODE_NAME

ALL_ROUNDS = range(sys.maxsize)
MAX_STEP_PREFIXES = 3


@dataclass(frozen=True)
class Filter:
    """A record must satisfy every condition that is set, and satisfies one by matching any of its values."""

    nodes: Sequence[str] = ()
    rounds: range = ALL_ROUNDS
    messages: Sequence[str] = ()
    modes: Sequence[str] = ()
    steps: Sequence[str] = ()
    radio_only: bool = False
    """Excludes the records from and to the management node."""

    @classmethod
    def parse_options(
        cls,
        nodes: Iterable[str] = (),
        rounds: str | None = None,
        messages: Iterable[str] = (),
        modes: Iterable[str] = (),
        steps: Iterable[str] = (),
        radio_only: bool = False,
    ) -> "Filter":
        """Build a filter from user input.

        `nodes` are used verbatim. `messages`, `modes` and `steps` may be comma-separated, and are case-insensitive.
        `rounds` is a number or a range.
        """
        canonical_names = {name.casefold(): name for name in list_record_names()} if messages else {}
        return cls(
            tuple(nodes),
            _parse_round_range(rounds) if rounds else ALL_ROUNDS,
            tuple(canonical_names.get(name.casefold(), name) for name in _split_values(messages)),
            tuple(_parse_mode(mode) for mode in _split_values(modes)),
            tuple(step for text in _split_values(steps) for step in _parse_step_range(text)),
            radio_only,
        )

    def matches_record(self, record: Record) -> bool:
        """Return whether `record` satisfies every condition."""
        return (
            record["round"] in self.rounds
            and (not self.messages or record["message"] in self.messages)
            and (not self.modes or record["mode"] in self.modes)
            and (not self.steps or record["step"] in self._step_set)
            and not (
                self.radio_only
                and (record["source"] == MANAGER_NODE_NAME or MANAGER_NODE_NAME in record["destinations"])
            )
            and (not self.nodes or any(_involves_node(record, node) for node in self.nodes))
        )

    @cached_property
    def _step_set(self) -> frozenset[str]:
        return frozenset(self.steps)

    @cached_property
    def search_substrings(self) -> list[list[bytes]]:
        """Byte strings for prefiltering: a matching line contains one of each list, so most lines are never parsed."""
        conditions = (self.messages, self.modes, self.nodes)
        search_substrings = [[orjson.dumps(value) for value in values] for values in conditions if values]
        # Consecutive step labels have a common prefix, so one substring search finds them all.
        prefixes = {orjson.dumps(step) for step in self.steps}
        while len(prefixes) > MAX_STEP_PREFIXES:
            prefixes = {prefix[: max(map(len, prefixes)) - 1] for prefix in prefixes}
        return [*search_substrings, list(prefixes)] if prefixes else search_substrings


def _involves_node(record: Record, node: str) -> bool:
    return node in get_sources(record) or node in record["destinations"] or node == get_relayed_subnode(record)


def _split_values(texts: Iterable[str]) -> list[str]:
    return [part.strip() for text in texts for part in text.split(",") if part.strip()]


def _parse_round_range(text: str) -> range:
    match = re.fullmatch(r"(\d{1,12})|(\d{0,12})(?:-|\.\.|:)(\d{0,12})", text.replace(" ", ""))
    if match:
        first, last = match[1] or match[2], match[1] or match[3]
        if rounds := range(int(first or 0), int(last) + 1 if last else ALL_ROUNDS.stop):
            return rounds
    raise CellfedError(f"a round is a number or a rising range, such as 3, 3-7 or 3-; got {text!r}")


def _parse_mode(text: str) -> str:
    if text.lower() not in (modes := (*DELIVERY_MODES, "analog")):
        raise CellfedError(f"unknown mode {text!r}; {suggest_choice(text, modes)}")
    return text.lower()


def _parse_step_range(text: str) -> list[str]:
    match = re.fullmatch(r"S?(\d{1,4})(?:-S?(\d{1,4}))?", text.upper().replace(" ", ""))
    if not match or not (step_numbers := range(int(match[1]), int(match[2] or match[1]) + 1)):
        raise CellfedError(f"a step is a label or a rising range, such as S22 or S1101-S1107; got {text!r}")
    return [f"S{step_number}" for step_number in step_numbers]
