"""Bytes and airtime by delivery mode, and the savings from multicast."""

from collections import Counter, defaultdict
from typing import Any

from cellfed.traces.describe import format_byte_count
from cellfed.traces.records import DELIVERY_MODES, Record
from cellfed_core.tracing.writer import MANAGER_NODE_NAME, is_central

TRAFFIC_KINDS = ("broadcast", "multicast", "unicast", "repair", "all_unicast", "uplink", "backhaul")
MIN_REPORTED_FRACTION = 0.005


class TrafficCounters:
    """Traffic by stage. `unicast` excludes repairs; `all_unicast` is the downlink with one copy per receiver.

    `all_unicast` also excludes repairs.
    """

    def __init__(self) -> None:
        self._by_stage: dict[int, dict[str, float]] = defaultdict(lambda: defaultdict(int))

    def add_record(self, record: Record, stage: int) -> None:
        """Add the bytes and airtime of the message `record` to `stage`."""
        if record.get("counted") is False:  # evaluation-only traffic, which is not part of the method's cost
            return
        counters, source, destinations = self._by_stage[stage], record["source"], record["destinations"]
        if source == MANAGER_NODE_NAME or destinations == [MANAGER_NODE_NAME]:
            counters["backhaul"] += record["bytes"]
            return
        kind = "uplink" if not is_central(source) else "repair" if "repair" in record else record["mode"]
        counters[kind] += record["bytes"]
        if kind in DELIVERY_MODES:
            counters["all_unicast"] += len(destinations) * record["bytes"]
        if airtime_s := record.get("airtime_s"):
            counters[f"{kind}_s"] += airtime_s
            counters["all_unicast_s"] += len(destinations) * airtime_s * (kind in DELIVERY_MODES)
        if kind == "unicast" and record["message"] == "FederatedModelDelivery":
            counters["shared_unicasts" if record["fields"].get("type") == "MODEL_TYPE_GLOBAL" else "own_unicasts"] += 1

    def discard_after(self, stage: int) -> None:
        """Discard the counters of the stages after `stage`."""
        for later_stage in [recorded_stage for recorded_stage in self._by_stage if recorded_stage > stage]:
            del self._by_stage[later_stage]

    def get_totals(self) -> list[dict[str, Any]]:
        """Return the total bytes and airtime of each traffic kind."""
        total = self._sum_stages()
        return [{"kind": kind, "bytes": total[kind], "airtime_s": total[f"{kind}_s"]} for kind in TRAFFIC_KINDS]

    def describe_multicast_saving(self, is_multicast_enabled: bool) -> str:
        """Return a sentence on the downlink saving from multicast, or on why there was none."""
        total = self._sum_stages()
        if not total["all_unicast"]:
            return ""
        saved_bytes = total["all_unicast"] - sum(total[kind] for kind in (*DELIVERY_MODES, "repair"))
        if (saved_fraction := saved_bytes / total["all_unicast"]) >= MIN_REPORTED_FRACTION:
            qualifier = ", net of repairs" if total["repair"] else ""
            return f"Sending once saved {saved_fraction:.0%} of the downlink{qualifier}."
        if total["repair"] and total["multicast"]:
            cause = f"{format_byte_count(total['repair'])} had to be sent again to subnodes that missed a multicast"
        elif total["multicast"]:
            cause = "nearly every model had a single receiver, as each group and each model size gets a separate one"
        elif not total["shared_unicasts"]:
            cause = "each subnode was sent only personalized models" if total["own_unicasts"] else "no model was sent"
        elif is_multicast_enabled:
            cause = "Redis was missing or unreachable, or the sample was secret, so every model went by unicast"
        else:
            cause = "downlink.multicast is off"
        if saved_fraction <= -MIN_REPORTED_FRACTION:
            outcome = f"cost {-saved_fraction:.0%} more than unicast"
        else:
            outcome = "saved nothing"
        return f"Multicast {outcome}: {cause}."

    def _sum_stages(self) -> Counter[str]:
        total: Counter[str] = Counter()
        for counters in self._by_stage.values():
            total.update(counters)
        return total
