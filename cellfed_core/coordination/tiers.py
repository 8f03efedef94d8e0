"""Whether and when cells keep a model of their own. central_node/rounds/accumulators/tier.py has the formulas."""

from collections.abc import Mapping
from typing import Protocol

from cellfed_core.aggregation.aggregate import Aggregate
from cellfed_core.config import Scenario
from cellfed_core.coordination.backhaul import Command
from cellfed_core.coordination.variants.registry import Variant
from cellfed_core.methods.method import TestedMethod, supports_cell_aggregation
from cellfed_core.methods.registry import build_method
from cellfed_core.protocol import pb
from cellfed_core.transport.link import Link


class CellModel(Protocol):
    """A cell's model between global rounds. It runs the management node's code inside the central node."""

    link: Link
    """Accepts the requests of a management node."""

    def load_state(self, variant: Variant, finished_rounds: int, is_resumed: bool) -> bool:
        """Restore the checkpoint of `finished_rounds` if `is_resumed`. Otherwise start from `variant`; return False."""

    def average_uploads(self) -> pb.AggregationResult: ...

    def export_aggregate(self) -> Aggregate: ...

    def end_round(self, in_flight_versions: Mapping[str, int]) -> None: ...

    def apply_global_model(self, command: Command) -> bool: ...

    def evict_subnode(self, subnode: str) -> None: ...

    def save_checkpoint(self, durable: bool) -> None: ...


def uses_cell_models(scenario: Scenario) -> bool:
    """Return whether the cells of `scenario` average into a model of their own, instead of forwarding updates."""
    federation = scenario.federation
    if federation.cell_rounds > 1:
        return True
    # A buffered round's step depends on the number of uploads, and a sum needs no further averaging.
    is_plain = federation.central_nodes > 1 and federation.timing != "buffered" and not scenario.sum_only_setting
    # The mean of different sizes weights each coordinate separately.
    is_plain = is_plain and scenario.model.alignment == "none" and scenario.model.architectures is None
    return is_plain and scenario.backhaul.sums and supports_cell_aggregation(build_method(scenario), scenario)


def is_global_round(scenario: Scenario, round_number: int) -> bool:
    """Return whether the cells' models are aggregated in `round_number` of `scenario`."""
    return round_number % scenario.federation.cell_rounds == 0


def uses_shared_tests(scenario: Scenario) -> bool:
    """Return whether cells share test results, which needs a tested method and individual uploads."""
    is_relayed = not (scenario.sum_only_setting or uses_cell_models(scenario))
    return is_relayed and isinstance(build_method(scenario), TestedMethod)
