"""The single point at which a sum receives differential privacy noise, after the ledger has recorded its cost."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from cellfed_core.config import Scenario
from cellfed_core.config.schema.privacy import Privacy
from cellfed_core.coordination.progress import Progress
from cellfed_core.errors import CellfedError
from cellfed_core.privacy import secure_random
from cellfed_core.privacy.accounting import Release, compute_epsilon, find_min_noise_multiplier, is_within_budget
from cellfed_core.privacy.ledger import PrivacyLedger, add_release
from cellfed_core.privacy.sampling import compute_sampling_rate
from cellfed_core.protocol.layout import Vector
from cellfed_core.tracing.writer import CENTRAL_NODE_NAME, TraceWriter

# The number of sums for the column statistics, and their fraction of the budget in Gaussian precision.
STATISTICS_SUM_COUNT, STATISTICS_BUDGET_FRACTION = 6, 0.1
# If little budget remains, the run ends early instead of exceeding this multiple of the default noise.
MAX_NOISE_FACTOR = 2.0


def compute_statistics_multiplier(privacy: Privacy) -> float:
    """Return the noise multiplier for each column statistics sum under `privacy`."""
    return find_min_noise_multiplier([], 1, 1, privacy) * math.sqrt(STATISTICS_SUM_COUNT / STATISTICS_BUDGET_FRACTION)


def compute_round_multiplier(scenario: Scenario, previous_releases: Sequence[Release], remaining_rounds: int) -> float:
    """Return the noise multiplier for the `remaining_rounds` of `scenario`, given `previous_releases`."""
    rate, privacy = compute_sampling_rate(scenario), scenario.privacy
    required_multiplier = find_min_noise_multiplier(previous_releases, rate, max(remaining_rounds, 1), privacy)
    if math.isfinite(required_multiplier) and not is_within_budget(
        [Release(required_multiplier / MAX_NOISE_FACTOR, rate, scenario.budgeted_rounds)], privacy
    ):
        return required_multiplier
    return MAX_NOISE_FACTOR * find_min_noise_multiplier([], rate, scenario.budgeted_rounds, privacy)


@dataclass
class PrivacyBudget:
    """Adds noise to sums and enforces `privacy.epsilon`."""

    scenario: Scenario
    ledger: PrivacyLedger
    progress: Progress
    trace: TraceWriter

    def __post_init__(self) -> None:
        self.sampling_rate = compute_sampling_rate(self.scenario)

    @cached_property
    def noise_multiplier(self) -> float:
        """The noise multiplier of the rounds. It is recomputed from the remaining budget after a restart."""
        remaining_rounds = self.scenario.budgeted_rounds - self.progress.training_rounds
        return compute_round_multiplier(self.scenario, self.ledger.releases, remaining_rounds)

    @property
    def is_exhausted(self) -> bool:
        return not self._can_afford_release(self.noise_multiplier, self.sampling_rate)

    def release_noisy_sum(
        self, total: Vector, noise_multiplier: float, rate: float, step: str, **trace_fields: Any
    ) -> Vector:
        """Record the release, and return `total` plus Gaussian noise with deviation `noise_multiplier`.

        `total` sums at most one vector of norm <= 1 per subnode, sampled with probability `rate`.
        """
        self.record_release(noise_multiplier, rate, step, **trace_fields)
        return total + noise_multiplier * secure_random.draw_normal(len(total))

    def record_release(self, noise_multiplier: float, rate: float, step: str, **trace_fields: Any) -> None:
        """Durably record and trace one release. Raise CellfedError if it would exceed the budget."""
        if not self._can_afford_release(noise_multiplier, rate):
            raise CellfedError(f"the budget of privacy.epsilon = {self.scenario.privacy.epsilon:g} is spent")
        self.ledger.record_release(noise_multiplier, rate)
        noise_fields = {
            "noise_multiplier": noise_multiplier,
            "sampling_rate": rate,
            "epsilon": self.build_report()["epsilon"],
        }
        self.trace.record_event(
            "Noise", step, CENTRAL_NODE_NAME, **noise_fields, delta=self.scenario.privacy.delta, **trace_fields
        )
        self.trace.flush()

    def build_report(self) -> dict[str, Any]:
        """Return the spent epsilon, delta, the budget and the releases."""
        privacy, releases = self.scenario.privacy, self.ledger.releases
        return {
            "epsilon": compute_epsilon(releases, privacy),
            "delta": privacy.delta,
            "budget": privacy.epsilon,
            "releases": [release._asdict() for release in releases],
        }

    def _can_afford_release(self, noise_multiplier: float, rate: float) -> bool:
        return is_within_budget(add_release(self.ledger.releases, noise_multiplier, rate), self.scenario.privacy)
