"""A subnode's detection of a dead central node from the TCP counters of each poll."""

import socket

import pytest

from cellfed_core.transport.liveness import IDLE_TIMEOUT_S, POLL_INTERVAL_S, TcpCounters, _ServerLivenessMonitor

POLL_COUNT = int(IDLE_TIMEOUT_S / POLL_INTERVAL_S)


@pytest.mark.parametrize(
    "counters, is_dead",
    [
        (lambda poll_index: TcpCounters(packets_in=9, data_packets=9, data_in=5, is_sending=True), True),
        (lambda poll_index: TcpCounters(packets_in=9 + poll_index, data_packets=9 + poll_index // 4, data_in=5), True),
        (lambda poll_index: TcpCounters(packets_in=9 + poll_index, data_packets=9, data_in=5, is_sending=True), True),
        (
            lambda poll_index: TcpCounters(
                packets_in=9 + poll_index, data_packets=9 + poll_index, data_in=5, is_sending=True
            ),
            False,
        ),
        (
            lambda poll_index: TcpCounters(
                packets_in=9 + poll_index, data_packets=9 + poll_index // 4, data_in=5 + poll_index // 4
            ),
            False,
        ),
        (lambda poll_index: TcpCounters(), False),
    ],
    ids=["unplugged", "frozen", "frozen during an upload", "a slow upload", "idle with pings", "nothing is counted"],
)
def test_only_a_server_that_neither_answers_nor_reads_is_dead(counters, is_dead):
    with socket.socket() as connection:
        monitor = _ServerLivenessMonitor(connection)

    results = [monitor.detect_dead_peer(counters(poll)) for poll in range(POLL_COUNT + 1)]
    assert not any(results[:-2]) and results[-1] == is_dead
