"""Prometheus metrics. They contain only totals and no subnode ids, since the endpoint is unauthenticated."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

from ai_mgmt_node.service.node import ManagementNode
from cellfed_core.transport.addresses import require_free_port, split_address

MetricSamples: TypeAlias = dict[str, tuple[str, float | None]]
"""Help text and value by metric name. A name that ends in _total is a counter."""

# The only metrics served under [privacy]. They depend on neither the subnodes' rows nor the sample. Byte and upload
# counters, airtime, energy, and the process's CPU time and memory would each reveal the sample size.
PUBLIC_METRICS = frozenset({"rounds_total", "members", "waiting", "model_version", "on_air", "cell_members"})


def collect_central_metrics(status: dict[str, Any] | None) -> MetricSamples:
    """Return the central node's metrics from its `status` document, or none before the first status."""
    if status is None:
        return {}
    present_members, totals = [entry for entry in status["subnodes"].values() if entry["present"]], status["totals"]
    return {
        "rounds_total": ("Finished rounds", status["round"]),
        "members": ("Connected members", len(present_members)),
        "individualized_members": (
            "Of those, individualized",
            sum(entry["type"] != "global" for entry in present_members),
        ),
        "waiting": ("1 while too few subnodes are connected", status["state"] == "waiting"),
        "metric_mean": ("The task's metric, averaged over the members", status["metric"]["mean"]),
        "metric_worst": ("The task's metric for the worst member", status["metric"]["worst"]),
        "uplink_bytes_total": ("Bytes from subnodes", totals["uplink_bytes"]),
        "downlink_bytes_total": ("Bytes to subnodes; a multicast counts once", totals["downlink_bytes"]),
        "airtime_seconds_total": ("Emulated time on air", totals["airtime_s"]),
        "energy_joules_total": ("Emulated energy of the subnodes", totals["energy_j"]),
    }


def collect_cell_metrics(member_count: int | None) -> MetricSamples:
    """Return a cell's metrics. `member_count` is None while the management node does not lead the cell."""
    return {
        "on_air": ("1 while the management node leads this cell", member_count is not None),
        "cell_members": ("Connected members in this cell", member_count or 0),
    }


def collect_manager_metrics(node: ManagementNode) -> MetricSamples:
    """Return the model version and upload counters of `node`."""
    federation = node.federation
    return {
        "model_version": ("Rounds aggregated into the models", federation.version if federation else 0),
        "uploads_total": ("Local models received", node.upload_count),
        "rejected_uploads_total": ("Local models that failed a check", node.rejection_count),
    }


@contextmanager
def expose_metrics(
    address: str | None, read: Callable[[], MetricSamples], is_private: Callable[[], bool] = lambda: False
) -> Iterator[None]:
    """Serve the result of `read` at `address`, restricted to PUBLIC_METRICS while `is_private` returns True."""
    if address is None:
        yield
        return
    from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
    from prometheus_client.registry import Collector

    process_collector = ProcessCollector(registry=None)

    class NodeCollector(Collector):
        def collect(self) -> Iterator[Metric]:
            samples, is_restricted = read(), is_private()
            if not is_restricted:
                yield from process_collector.collect()
            for name, (help_text, value) in samples.items():
                if value is not None and (name in PUBLIC_METRICS or not is_restricted):
                    family = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
                    yield family(f"cellfed_{name}", help_text, value)

    registry = CollectorRegistry()
    registry.register(NodeCollector())
    host, port = split_address(address)
    server, _ = start_http_server(require_free_port(host, port), host.strip("[]"), registry)
    try:
        yield
    finally:
        server.shutdown()
        server.server_close()
