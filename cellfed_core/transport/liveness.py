"""Dead-peer detection that distinguishes a slow connection from a failed one.

A ping is queued behind previously sent payload, so no ping timeout suits both a slow link and a disconnected one. TCP's
packet counters do: a disconnected peer sends no packets, and a frozen peer's kernel answers probes but transfers no
data. Pings only generate data on an idle connection.
"""

import asyncio
import os
import socket
import struct
import sys
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

HEARTBEAT_INTERVAL_S = 2
IDLE_TIMEOUT_S = 12
POLL_INTERVAL_S = 0.5
# After repeated loss of one packet, a peer backs off exponentially and sends no data in the meantime.
BACKOFF_ROUND_TRIPS = 30
DELIVERY_TIMEOUT_S = 60
# From Linux's struct tcp_info: unacked, rtt, segs_in, notsent_bytes, data_segs_in and delivered.
_TCP_INFO = struct.Struct("24xI40xI68xII4xI36xI")


class Endpoints(NamedTuple):
    """The local and remote address of a connection."""

    local: tuple[str, int]
    peer: tuple[str, int]


Connection = tuple[Endpoints, socket.socket]


class TcpCounters(NamedTuple):
    """A connection's TCP statistics. All are 0 on platforms that do not report them."""

    packets_in: int = 0
    data_packets: int = 0
    """Data packets received, plus data packets acknowledged by the peer."""
    round_trip_s: float = 0.0
    is_sending: bool = False
    data_in: int = 0


def read_tcp_counters(connection: socket.socket) -> TcpCounters:
    """Return the TCP statistics of `connection`."""
    if sys.platform == "linux":
        with suppress(OSError, struct.error):
            info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
            unacknowledged, round_trip_us, packets_in, unsent, data_in, delivered = _TCP_INFO.unpack(info)
            is_sending = bool(unacknowledged or unsent)
            return TcpCounters(packets_in, data_in + delivered, round_trip_us / 1e6, is_sending, data_in)
    return TcpCounters()


class _LivenessMonitor:
    """Monitors one connection. Time is counted in polls, so that a local pause is not attributed to the peer."""

    def __init__(self, connection: socket.socket) -> None:
        self._previous = TcpCounters()
        self._silent_s = self._stalled_s = 0.0
        # The kernel probes an idle peer every second. Its limit on lost probes is set too high to trigger first.
        with suppress(OSError):
            for option, value in ((socket.TCP_KEEPIDLE, 1), (socket.TCP_KEEPINTVL, 1), (socket.TCP_KEEPCNT, 100)):
                connection.setsockopt(socket.IPPROTO_TCP, option, value)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)

    def detect_dead_peer(self, counters: TcpCounters) -> bool:
        """Record one poll's `counters`, and return whether the peer has been idle or stalled for too long."""
        self._silent_s = self._silent_s + POLL_INTERVAL_S if counters.packets_in == self._previous.packets_in > 0 else 0
        self._stalled_s = self._stalled_s + POLL_INTERVAL_S if self._has_stalled(counters) else 0
        self._previous = counters
        stalled_s = round(self._stalled_s - BACKOFF_ROUND_TRIPS * counters.round_trip_s)
        return max(self._silent_s, stalled_s) >= IDLE_TIMEOUT_S

    def _has_stalled(self, counters: TcpCounters) -> bool:
        return counters.data_packets == self._previous.data_packets > 0


class _ServerLivenessMonitor(_LivenessMonitor):
    def _has_stalled(self, counters: TcpCounters) -> bool:
        """Count sent data only while more is queued, since a frozen server's kernel still acknowledges heartbeats."""
        return super()._has_stalled(counters) or (
            counters.data_in == self._previous.data_in > 0 and not counters.is_sending
        )


async def close_dead_connections(port: int) -> None:
    """Monitor the connections accepted on `port`, and shut down those with a dead peer."""
    await _monitor_connections(lambda: _iterate_accepted_connections(port), _LivenessMonitor)


async def close_dead_server_connections(ports: Container[int]) -> None:
    """Monitor the outgoing connections to `ports`, and shut down those with a dead peer."""
    await _monitor_connections(
        lambda: (
            (endpoints, connection) for endpoints, connection in _iterate_connections() if endpoints.peer[1] in ports
        ),
        _ServerLivenessMonitor,
    )


async def _monitor_connections(
    list_connections: Callable[[], Iterator[Connection]], monitor_type: type[_LivenessMonitor]
) -> None:
    monitors: dict[Endpoints, _LivenessMonitor] = {}
    while True:
        await asyncio.sleep(POLL_INTERVAL_S)
        previous_monitors, monitors = monitors, {}
        for endpoints, connection in list_connections():
            monitor = monitors[endpoints] = previous_monitors.get(endpoints) or monitor_type(connection)
            if monitor.detect_dead_peer(read_tcp_counters(connection)):
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)


async def wait_for_delivery(port: int) -> None:
    """Wait until the connections on `port` have no undelivered data.

    A closed socket discards undelivered data as soon as the peer sends anything.
    """
    pending = {endpoints for endpoints, _ in _iterate_accepted_connections(port)}
    with suppress(TimeoutError):
        async with asyncio.timeout(DELIVERY_TIMEOUT_S):
            while pending := pending & {
                endpoints
                for endpoints, connection in _iterate_accepted_connections(port)
                if read_tcp_counters(connection).is_sending
            }:
                await asyncio.sleep(0.01)


def _iterate_accepted_connections(port: int) -> Iterator[Connection]:
    return ((endpoints, connection) for endpoints, connection in _iterate_connections() if endpoints.local[1] == port)


def _iterate_connections() -> Iterator[Connection]:
    """Yield a temporary duplicate of each connected socket, found in /proc since gRPC does not expose its sockets."""
    for entry in Path("/proc/self/fd").glob("*"):
        with suppress(OSError):  # the descriptor is already closed, or the socket is not connected
            if entry.is_socket():
                with socket.socket(fileno=os.dup(int(entry.name))) as connection:
                    if connection.family in (socket.AF_INET, socket.AF_INET6):
                        yield Endpoints(connection.getsockname(), connection.getpeername()), connection
