"""Preflight for `[privacy]`: bounds, derived settings and the expected effect of the noise."""

import math
from typing import Any

from cellfed_core.config import Scenario
from cellfed_core.coordination.triggers import compute_buffer_size
from cellfed_core.data.datasets.generators.beam import NARROW_BEAM_COUNT
from cellfed_core.data.datasets.public import FASHION_CLASSES
from cellfed_core.errors import CellfedError
from cellfed_core.models.tasks import tasks
from cellfed_core.privacy.accounting import Release, compute_epsilon, is_within_budget
from cellfed_core.privacy.budget import STATISTICS_SUM_COUNT, compute_round_multiplier, compute_statistics_multiplier
from cellfed_core.privacy.ledger import load_inherited_releases
from cellfed_core.privacy.masks import MIN_TERM_COUNT
from cellfed_core.privacy.ring import compute_share_count
from cellfed_core.privacy.sampling import compute_sampling_rate, get_non_poisson_reason, is_sample_secret
from cellfed_core.privacy.word_encoding import MAX_TERM_COUNT

PUBLIC_CLASSES = {
    "beam": [f"{beam:02}" for beam in range(NARROW_BEAM_COUNT)],
    "los": ("los", "nlos"),
    "fashion-mnist": FASHION_CLASSES,
}
# Keyed by the noise per value of the mean update, as a fraction of the clip norm. Approximate, for small networks.
NOISE_ASSESSMENTS = (
    (0.01, "Expect a few percent more error than without noise."),
    (0.04, "Expect tens of percent more error than without noise."),
    (math.inf, "Expect the global model to learn little or nothing, and training alone to do better."),
)


def derive_privacy_settings(scenario: Scenario, initial_count: int) -> dict[str, Any]:
    """Return the overrides that `[privacy]` implies. Raise CellfedError if a setting would break its guarantees."""
    privacy, overrides = scenario.privacy, dict[str, Any]()
    if not privacy.active_setting:
        return overrides
    if scenario.limits.subnodes > MAX_TERM_COUNT:
        raise CellfedError(f"under {privacy.active_setting}, limits.subnodes is at most {MAX_TERM_COUNT}")
    if scenario.data.source in PUBLIC_CLASSES and not privacy.classes:
        overrides["privacy.classes"] = list(PUBLIC_CLASSES[scenario.data.source])
    if privacy.secure_aggregation:
        message = f"privacy.secure_aggregation needs {MIN_TERM_COUNT} subnodes in a round"
        if initial_count < MIN_TERM_COUNT:
            raise CellfedError(f"{message}, and only {initial_count} start")
        block_count = scenario.radio and scenario.radio.resource_blocks
        cells_per_sum = 1 if scenario.federation.cell_rounds > 1 else scenario.federation.central_nodes
        if block_count and block_count * cells_per_sum < MIN_TERM_COUNT:
            raise CellfedError(f"{message}, and radio.resource_blocks is {block_count}")
        overrides["federation.quorum"] = max(scenario.federation.quorum, MIN_TERM_COUNT)
    return overrides


def require_privacy_budget(scenario: Scenario) -> None:
    """Raise CellfedError unless the remaining epsilon covers the statistics and at least one round."""
    if not (inherited := load_inherited_releases(scenario)):
        return
    privacy, spent = scenario.privacy, _list_setup_releases(scenario)
    first_round = Release(
        compute_round_multiplier(scenario, spent, scenario.budgeted_rounds), compute_sampling_rate(scenario), 1
    )
    if not is_within_budget([*spent, first_round], privacy):
        raise CellfedError(
            f"the model to start from has spent epsilon {compute_epsilon(inherited, privacy):.3g}, "
            "which leaves too little "
            f"of privacy.epsilon = {privacy.epsilon:g}; that is the budget of both runs together"
        )


def describe_privacy_impact(scenario: Scenario) -> list[str]:
    """Return the privacy lines that `cellfed check` prints for the validated `scenario`."""
    privacy, initial_count, lines = scenario.privacy, scenario.federation.subnodes or 1, []
    federation = scenario.federation
    block_count = ((scenario.radio and scenario.radio.resource_blocks) or initial_count) * federation.central_nodes
    participant_count = min(max((scenario.selection.fraction or 1) * initial_count, 1), block_count, initial_count)
    if federation.timing == "buffered":
        participant_count = compute_buffer_size(scenario, initial_count)
    if privacy.secure_aggregation:
        count = max(round(participant_count), MIN_TERM_COUNT)
        neighbour_count = compute_share_count(count) - 1
        lines.append(f"Secure aggregation: in a round of {count} subnodes, each masks with {neighbour_count} others.")
    if not privacy.epsilon:
        return lines
    multiplier = compute_round_multiplier(scenario, _list_setup_releases(scenario), scenario.budgeted_rounds)
    rate = compute_sampling_rate(scenario)
    participant_count = rate * initial_count if rate < 1 else participant_count
    noise, (low_noise_limit, _) = multiplier / participant_count, NOISE_ASSESSMENTS[0]
    noise *= federation.central_nodes**0.5 if federation.cell_rounds > 1 else 1  # Each cell adds noise.
    lines.append(
        f"Differential privacy: epsilon {privacy.epsilon:g} at delta {privacy.delta:g} "
        f"over {scenario.budgeted_rounds} rounds takes a noise multiplier of {multiplier:.3g}."
    )
    if cause := get_non_poisson_reason(scenario):
        lines += [f"Amplification by sampling does not apply, as {cause}."] * (participant_count < initial_count)
    else:
        lines.append(f"Each subnode is sampled with probability {rate:.3g}, which amplifies privacy.")
        lines += ["To keep the sample secret, models are sent whole and by unicast."] * is_sample_secret(scenario)
    lines.append(
        f"With {participant_count:.0f} subnodes in a round, each value's noise is {noise:.2%} of the clip norm."
    )
    lines.append(next(assessment for max_noise, assessment in NOISE_ASSESSMENTS if noise <= max_noise))
    if noise > low_noise_limit:
        lines.append(
            f"This budget needs {noise * participant_count / low_noise_limit:.0f} subnodes in a round, or fewer rounds."
        )
    if privacy.delta * initial_count >= 1:
        lines.append(f"A delta this large could fully disclose one of {initial_count} subnodes.")
    return lines


def _list_setup_releases(scenario: Scenario) -> list[Release]:
    sum_count = STATISTICS_SUM_COUNT * (scenario.data.scaling not in ("none", "subnode"))
    multiplier = compute_statistics_multiplier(scenario.privacy)
    has_names = bool(scenario.data.categories or (tasks[scenario.data.task].labels and not scenario.privacy.classes))
    inherited_releases = load_inherited_releases(scenario)
    return [*inherited_releases, *[Release(multiplier / 2, 1, 1)] * has_names, Release(multiplier, 1, sum_count)]
