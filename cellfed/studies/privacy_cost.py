"""The cumulative privacy budget of a study's runs."""

from collections.abc import Sequence

from cellfed.studies.trials import Outcome


def describe_privacy_cost(reported: Sequence[Outcome], tuning: Sequence[Outcome]) -> list[str]:
    """Return lines on the total budget of the `reported` and `tuning` runs, or [] if none sets `privacy.epsilon`.

    Failed runs are included, since they may have consumed their budget.
    """
    trials = {outcome.trial.name: outcome.trial for outcome in (*reported, *tuning)}
    budgets = {name: trial.scenario.privacy for name, trial in trials.items() if trial.scenario.privacy.epsilon}
    if not budgets:
        return []
    epsilons = [privacy.epsilon for privacy in budgets.values() if privacy.epsilon]
    total_delta = min(sum(privacy.delta for privacy in budgets.values()), 1)
    tuning_count = len(budgets.keys() - {outcome.trial.name for outcome in reported})
    epsilon_range = " to ".join(f"{epsilon:g}" for epsilon in sorted({min(epsilons), max(epsilons)}))
    lines = [
        f"Privacy: every run spends a full privacy.epsilon of {epsilon_range}, and this study has {len(budgets)} "
        f"({tuning_count} for tuning, {len(budgets) - tuning_count} reported).",
        f"On the same rows, they add up to at most epsilon {sum(epsilons):g} at delta {total_delta:g}.",
    ]
    if unprotected_count := len(trials) - len(budgets):
        lines.append(f"That excludes the runs without privacy.epsilon ({unprotected_count}), which nothing bounds.")
    return [*lines, "The table, and any choice of settings, use exact metrics that no epsilon covers."]
