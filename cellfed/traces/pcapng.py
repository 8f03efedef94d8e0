"""Formats a trace as a pcapng capture: each message is rebuilt as a protobuf Envelope in a synthetic UDP datagram."""

import shlex
import struct
from collections.abc import Iterable, Iterator
from ipaddress import IPv4Address
from pathlib import Path
from typing import Any

from google.protobuf.json_format import ParseDict, ParseError

import cellfed_core
from cellfed.traces.describe import describe_delivery, format_truncated_list
from cellfed.traces.records import Record, parse_cell_number
from cellfed_core.errors import CellfedError, escape_unprintable
from cellfed_core.protocol.pb import Envelope
from cellfed_core.tracing.writer import CENTRAL_NODE_NAME, MANAGER_NODE_NAME, is_central

PORT = 50051
HEADER_BYTES = 28
MAX_PAYLOAD_BYTES = 0xFFFF - HEADER_BYTES
SECTION_BLOCK, INTERFACE_BLOCK, NAME_RESOLUTION_BLOCK, PACKET_BLOCK = 0x0A0D0D0A, 1, 4, 6
LINK_RAW_IP = 101
BROADCAST, MULTICAST_BASE, SUBNODE_BASE = map(IPv4Address, ("255.255.255.255", "239.0.0.0", "10.1.0.1"))
SERVER_ADDRESSES = {CENTRAL_NODE_NAME: IPv4Address("10.0.0.1"), MANAGER_NODE_NAME: IPv4Address("10.0.0.2")}
CELL_BASE = IPv4Address("10.0.1.0")
ENVELOPE_FIELD_BY_MESSAGE = {
    body.message_type.name: body.name for body in Envelope.DESCRIPTOR.fields if body.message_type
}


def get_proto_directory() -> Path:
    """Return the directory of the .proto files, in the installed package or at the repository root."""
    package = Path(cellfed_core.__file__).parent
    packaged_directory = package / "protocol" / "proto"
    return packaged_directory if packaged_directory.is_dir() else package.parent / "proto"


def build_tshark_command(capture: Path) -> str:
    """Return the shell command that decodes the file `capture` with tshark."""
    search_path = f'uat:protobuf_search_paths:"{get_proto_directory()}","TRUE"'
    message_type = f'uat:protobuf_udp_message_types:"{PORT}","{Envelope.DESCRIPTOR.full_name}"'
    return shlex.join(
        ["tshark", "-r", str(capture), "-N", "n", "-o", search_path, "-o", message_type, "-O", "protobuf"]
    )


def format_pcapng(records: Iterable[Record], _: int) -> Iterator[bytes]:
    """Yield the pcapng blocks for the messages in `records`."""
    yield _build_block(SECTION_BLOCK, struct.pack("<IHHq", 0x1A2B3C4D, 1, 0, -1))
    yield _build_block(INTERFACE_BLOCK, struct.pack("<HHI", LINK_RAW_IP, 0, 0))
    addresses, named_addresses = dict(SERVER_ADDRESSES), set()

    def resolve_host(node: str) -> tuple[IPv4Address, str]:
        if is_central(node) and (cell := parse_cell_number(node)) is not None:
            return CELL_BASE + cell, node
        if node not in addresses:
            addresses[node] = SUBNODE_BASE + len(addresses) - len(SERVER_ADDRESSES)
        return addresses[node], node

    for record in records:
        if record["kind"] != "message" or record["mode"] == "analog":  # an analog sum has no packet representation
            continue
        source = resolve_host(record["source"])
        if record["mode"] == "unicast":
            destination = resolve_host("".join(record["destinations"]))
        elif record["mode"] == "multicast":
            destination = MULTICAST_BASE + record["group"], f"group-{record['group']}"
        else:
            destination = BROADCAST, "broadcast"
        for address, name in (source, destination):
            if address not in named_addresses:
                named_addresses.add(address)
                name_entry = address.packed + escape_unprintable(name)[:63].encode() + b"\0"
                yield _build_block(NAME_RESOLUTION_BLOCK, _build_single_entry_list(name_entry))
        yield _build_packet_block(record, source[0], destination[0])


def _build_packet_block(record: Record, source: IPv4Address, destination: IPv4Address) -> bytes:
    comment = f"{record['step']} {record['message']}, round {record['round']}, {describe_delivery(record)}".strip()
    comment += f" to {format_truncated_list(record['destinations'], 16)}"
    payload = _serialize_envelope(record, record["fields"])
    if len(payload) > MAX_PAYLOAD_BYTES:
        payload, comment = _serialize_envelope(record, {}), f"{comment}; its fields do not fit in a datagram"
    datagram = _build_datagram(payload, source, destination)
    sent_bytes = min(HEADER_BYTES + max(record["bytes"], len(payload)), 2**31 - 1)
    header = struct.pack("<5I", 0, *divmod(round(record["time"] * 1e6), 2**32), len(datagram), sent_bytes)
    options = _build_single_entry_list(escape_unprintable(comment)[:4000].encode())
    return _build_block(PACKET_BLOCK, header + _pad_to_four_bytes(datagram) + options)


def _serialize_envelope(record: Record, fields: dict[str, Any]) -> bytes:
    try:
        body_field = ENVELOPE_FIELD_BY_MESSAGE[record["message"]]
        envelope = ParseDict({"round": record["round"], body_field: _restore_nan(fields)}, Envelope())
    except (KeyError, ParseError) as error:
        raise CellfedError(f"the {record['message']} at {record['time']} s is not in the contract: {error}") from None
    return envelope.SerializeToString()


def _restore_nan(value: Any) -> Any:
    """Replace None in `value` with "NaN", since the trace stores non-finite numbers as null."""
    if isinstance(value, dict):
        return {key: _restore_nan(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_restore_nan(item) for item in value]
    return "NaN" if value is None else value


def _build_datagram(payload: bytes, source: IPv4Address, destination: IPv4Address) -> bytes:
    def build_ip_header(checksum: int) -> bytes:
        lengths = struct.pack(">BBHIBBH", 0x45, 0, HEADER_BYTES + len(payload), 0, 64, 17, checksum)
        return lengths + source.packed + destination.packed

    checksum = -sum(struct.unpack(">10H", build_ip_header(0))) % 0xFFFF
    return build_ip_header(checksum) + struct.pack(">4H", PORT, PORT, 8 + len(payload), 0) + payload


def _build_single_entry_list(value: bytes) -> bytes:
    """Encode `value` as a list with one entry of type 1: a comment option, or an IPv4 name record."""
    return struct.pack("<HH", 1, len(value)) + _pad_to_four_bytes(value) + bytes(4)


def _build_block(block_type: int, body: bytes) -> bytes:
    length = struct.pack("<I", len(body) + 12)
    return struct.pack("<I", block_type) + length + body + length


def _pad_to_four_bytes(content: bytes) -> bytes:
    return content + bytes(-len(content) % 4)
