"""Writes the trace: a JSON line per message or local event."""

import asyncio
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

import orjson
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

CENTRAL_NODE_NAME = "central-node"
MANAGER_NODE_NAME = "ai-mgmt-node"
FLUSH_INTERVAL_S = 0.2
# Cache limits. Most subnodes receive identical instructions and reply with identical headers.
MAX_CACHED_MESSAGES, MAX_CACHED_MESSAGE_BYTES = 512, 8192
_JSON_OPTIONS = orjson.OPT_APPEND_NEWLINE | orjson.OPT_SERIALIZE_NUMPY


def format_central_name(cell: int) -> str:
    """Return the trace name of the central node of `cell`, in a run with several central nodes."""
    return f"{CENTRAL_NODE_NAME}-{cell}"


def is_central(node: str) -> bool:
    """Return whether the trace name `node` denotes a central node."""
    return node == CENTRAL_NODE_NAME or (
        node.startswith(f"{CENTRAL_NODE_NAME}-") and node[len(CENTRAL_NODE_NAME) + 1 :].isdecimal()
    )


@cache
def _build_field_converter(field: Any) -> Callable[[Any], Any] | None:
    """Return the JSON converter for `field`, or None to omit it: secrets, bulk lists and all bytes."""
    if field.type == FieldDescriptor.TYPE_BYTES or field.GetOptions().debug_redact:
        return None
    if field.message_type and field.message_type.GetOptions().map_entry:
        return lambda entries: dict(sorted(entries.items()))
    convert_value: Callable[[Any], Any]
    if field.message_type:
        convert_value = get_message_fields
    elif field.enum_type:
        names = {value.number: value.name for value in field.enum_type.values}
        convert_value = lambda enum_number: names.get(enum_number, enum_number)  # noqa: E731
    elif field.type == FieldDescriptor.TYPE_FIXED64:
        convert_value = str  # a 64-bit integer exceeds the precision of a JavaScript number
    else:
        convert_value = lambda value: value  # noqa: E731
    return (lambda values: [convert_value(value) for value in values]) if field.is_repeated else convert_value


_fields_cache: dict[tuple[type, bytes], dict[str, Any]] = {}


def get_message_fields(message: Message) -> dict[str, Any]:
    """Return `message` as protobuf JSON, without omitted fields. The result is cached and must not be modified."""
    key = type(message), message.SerializeToString()
    if (fields := _fields_cache.get(key)) is None:
        set_fields = message.ListFields()
        fields = {
            field.name: convert(value) for field, value in set_fields if (convert := _build_field_converter(field))
        }
        if len(_fields_cache) >= MAX_CACHED_MESSAGES:
            _fields_cache.clear()
        if len(key[1]) <= MAX_CACHED_MESSAGE_BYTES:
            _fields_cache[key] = fields
    return fields


class TraceWriter:
    """Appends to a trace file. Time continues from the last complete line, and a partial line is truncated."""

    def __init__(self, path: Path) -> None:
        self._file: BinaryIO = path.open("a+b", buffering=1 << 20)
        self._loop = asyncio.get_running_loop()
        self._origin = self._loop.time() - self._truncate_partial_line()
        self._flush_due = False
        self.round = 0

    def _truncate_partial_line(self) -> float:
        end = self._file.seek(0, os.SEEK_END)
        self._file.seek(max(0, end - (4 << 20)))
        *lines, partial_line = self._file.read().split(b"\n")
        self._file.truncate(end - len(partial_line))
        return float(orjson.loads(lines[-1])["time"]) if lines else 0.0

    @property
    def is_empty(self) -> bool:
        return not self._file.seek(0, os.SEEK_END)

    def get_elapsed_s(self) -> float:
        """Return the trace time in seconds."""
        return self._loop.time() - self._origin

    def record_message(
        self,
        body: Message,
        size: int,
        step: str,
        source: str,
        destinations: Sequence[str],
        mode: str = "unicast",
        group: int | None = None,
        **extra: Any,
    ) -> None:
        """Record `body`, `size` bytes long, sent from `source` to `destinations` in protocol `step`.

        `mode` is the delivery mode, `group` the multicast group, and `extra` adds top-level keys.
        """
        fields = get_message_fields(body)
        self._write_record("message", type(body).__name__, step, source, destinations, mode, group, size, fields, extra)

    def record_event(
        self, name: str, step: str, source: str, /, destinations: Sequence[str] = (), **fields: Any
    ) -> None:
        """Record the local event `name` at `source` in protocol `step`, concerning `destinations`, with `fields`."""
        self._write_record("event", name, step, source, destinations, None, None, 0, fields, {})

    def _write_record(
        self,
        kind: str,
        name: str,
        step: str,
        source: str,
        destinations: Sequence[str],
        mode: str | None,
        group: int | None,
        size: int,
        fields: dict[str, Any],
        extra: dict[str, Any],
    ) -> None:
        if self._file.closed:
            return
        record = {
            "kind": kind,
            "time": round((self._loop.time() - self._origin) * 1e6) / 1e6,
            "round": self.round,
            "message": name,
            "step": step,
            "source": source,
            "destinations": destinations,
            "mode": mode,
            "group": group,
            "bytes": size,
            **extra,
            "fields": fields,
        }
        self._file.write(orjson.dumps(record, option=_JSON_OPTIONS))
        if not self._flush_due:
            self._flush_due = True
            self._loop.call_later(FLUSH_INTERVAL_S, self._flush_periodically)

    def _flush_periodically(self) -> None:
        with suppress(OSError):  # the flush at the end of the round reports a full disk
            self.flush()

    def flush(self) -> None:
        """Write the buffered records to the file."""
        self._flush_due = False
        if not self._file.closed:
            self._file.flush()

    def rewrite_file(self, rewrite: Callable[[Path], None]) -> None:
        """Close the file, let `rewrite` replace it, and continue at its end."""
        self._file = reopen_after_rewrite(self._file, rewrite)

    def close(self) -> None:
        self._file.close()


def reopen_after_rewrite(file: BinaryIO, rewrite: Callable[[Path], None]) -> BinaryIO:
    """Close `file`, call `rewrite` on its path, and return it reopened for appending."""
    file.close()
    rewrite(path := Path(file.name))
    return path.open("a+b", buffering=1 << 20)
