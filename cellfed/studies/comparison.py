"""`compare`: evaluates methods, selection policies, timings and access schemes over seeds, each with tuned settings."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from cellfed.api.entry_points import Model, OptionalCallable, SubnodeData
from cellfed.api.results import Row
from cellfed.runtime.preflight.parts import check_requirements, list_parts
from cellfed.scenarios import ScenarioLike, get_scenario_name
from cellfed.studies.custom_inputs import CustomInputs, add_training_overrides
from cellfed.studies.differences import Scores, collect_scores, compare_with_best
from cellfed.studies.engine import ProgressCallback, Study, open_study, validate_trials
from cellfed.studies.paper import write_paper_outputs
from cellfed.studies.references import KNN, compute_reference_lines
from cellfed.studies.run_metrics import (
    aggregate_outcomes,
    collect_results,
    compute_mean_if_complete,
    find_time_to_target_s,
    get_last_round_end_s,
)
from cellfed.studies.tables import Findings
from cellfed.studies.trials import Outcome, Trial, build_seed_trials, require_run_count
from cellfed.studies.tuning import CoordinateSearch, GridPoint, Grids, get_grid_midpoint, run_searches
from cellfed.studies.tuning_grids import build_tuning_grids
from cellfed_core.aggregation.requirements import find_conflicts
from cellfed_core.common.registry import load_plugins, plugin_scope
from cellfed_core.config import Scenario
from cellfed_core.config.loading import apply_overrides
from cellfed_core.errors import CellfedError, suggest_choice
from cellfed_core.methods.registry import build_method
from cellfed_core.methods.registry import methods as method_registry
from cellfed_core.models.tasks import tasks

DEFAULT_BASELINES = ("fedavg", "local")
# Round limit for time-limited runs; it only terminates a run whose rounds have near-zero duration.
MAX_ROUNDS = 100_000
TUNING_SEED_OFFSET = 10_000
LEARNING_RATE_KEY = "training.learning_rate"
METHOD_COLUMNS = ("global_mean", "individualized", "uplink_bytes", "downlink_bytes")
POLICY_COLUMNS = ("rounds", "emulated_s", "mean_age_s", "jain_index", "airtime_s", "energy_j")


SETTING_BY_AXIS = {
    "method": "federation.method",
    "policy": "selection.policy",
    "timing": "federation.timing",
    "access": "uplink.access",
}


class Variant(NamedTuple):
    """One combination of the compared axes. An empty `timing` or `access` selects the scenario's value."""

    method: str
    policy: str
    timing: str = ""
    access: str = ""

    @property
    def labels(self) -> dict[str, str]:
        return {axis: value for axis, value in self._asdict().items() if value}

    @property
    def radio(self) -> tuple[str, ...]:
        """The policy, timing and access scheme."""
        return self[1:]


class _VariantResults(NamedTuple):
    search: CoordinateSearch
    outcomes: list[Outcome]
    """The outcomes on the reported seeds, with the best settings of `search`."""


@dataclass(frozen=True)
class _ComparisonPlan:
    scenario: Scenario
    seeds: int
    inputs: CustomInputs
    grids: Mapping[str, Grids]
    """The tuning grids, keyed by method name."""
    extend_grids: bool
    time_share: float

    def build_trials(self, variant: Variant, point: GridPoint) -> list[Trial]:
        """Return one trial per seed for `variant`, with the settings in `point`."""
        overrides = {SETTING_BY_AXIS[axis]: value for axis, value in variant.labels.items()}
        scenario = apply_overrides(self.scenario, overrides | point)
        labels = variant.labels | {"learning_rate": scenario.training.learning_rate}
        return build_seed_trials(scenario, labels, self.seeds, self.inputs)

    def run_variants(
        self, study: Study, time_references: Mapping[Variant, _VariantResults | None]
    ) -> dict[Variant, _VariantResults]:
        """Tune and run each variant in `time_references`.

        A variant is limited to the emulated time of its reference or, if that is None, to the scenario's `rounds`.
        """
        searches = {
            variant: CoordinateSearch(
                self.grids[variant.method],
                partial(self._build_tuning_trial, variant, reference),
                self.extend_grids,
                _validate_trial,
            )
            for variant, reference in time_references.items()
        }
        run_searches(study, list(searches.values()))
        trials = {
            variant: [
                self._apply_time_budget(trial, time_references[variant])
                for trial in self.build_trials(variant, search.best_point)
            ]
            for variant, search in searches.items()
        }
        outcomes = iter(study.run([trial for variant_trials in trials.values() for trial in variant_trials]))
        return {
            variant: _VariantResults(searches[variant], [next(outcomes) for _ in trials[variant]])
            for variant in time_references
        }

    def _build_tuning_trial(self, variant: Variant, reference: _VariantResults | None, point: GridPoint) -> Trial:
        overrides = {"seed": self.scenario.seed + max(TUNING_SEED_OFFSET, self.seeds), "federation.measure_every": 0}
        (trial,) = replace(self, seeds=1).build_trials(variant, point | overrides)
        searched = {key: point[key] for key, values in self.grids[variant.method].items() if len(values) > 1}
        labels = {**trial.labels, **{key: value for key, value in searched.items() if key != LEARNING_RATE_KEY}}
        return self._apply_time_budget(replace(trial, labels=labels), reference)

    def _apply_time_budget(self, trial: Trial, reference: _VariantResults | None) -> Trial:
        """Limit `trial` to the emulated time of `reference`. Keep the scenario's `rounds` if the reference failed."""
        reference_outcomes = [*reference.outcomes, *filter(None, [reference.search.best_outcome])] if reference else []
        times_s = {result.scenario.seed: get_last_round_end_s(result) for result in collect_results(reference_outcomes)}
        if not (time_s := times_s.get(trial.scenario.seed)):
            return trial
        overrides = {"stopping.emulated_s": self.time_share * time_s, "rounds": max(MAX_ROUNDS, trial.scenario.rounds)}
        return replace(trial, scenario=apply_overrides(trial.scenario, overrides))


def compare(
    scenario: ScenarioLike | None = None,
    *,
    methods: Sequence[str] = (),
    policies: Sequence[str] = (),
    timings: Sequence[str] = (),
    accesses: Sequence[str] = (),
    seeds: int = 3,
    learning_rates: Sequence[float] = (),
    tune: bool = True,
    target: float | None = None,
    equal_rounds: bool = False,
    time_share: float = 1.0,
    model: "Model | None" = None,
    data: "SubnodeData | None" = None,
    test_data: "SubnodeData | None" = None,
    collate: "OptionalCallable" = None,
    loss: "OptionalCallable" = None,
    optimizer: "OptionalCallable" = None,
    schedule: "OptionalCallable" = None,
    unit: str | None = None,
    labels: Mapping[str, str] | None = None,
    set: Mapping[str, Any] | None = None,
    out: Path | str | None = None,
    jobs: int | None = None,
    ray: str | None = None,
    note: ProgressCallback | None = None,
) -> Findings:
    """Run every combination of `methods`, `policies`, `timings` and `accesses` on `seeds` seeds, and tabulate them.

    The reference variant has the policy `all`, synchronous timing and orthogonal access, or else the first value of
    each list. It runs for the scenario's `rounds`. Unless `equal_rounds` is set, every other variant runs for
    `time_share` of the emulated time that the reference took with the same method and seed.

    Each method's hyperparameters and the learning rate are tuned on a seed that is not reported, starting from
    `learning_rates`. If `tune` is False, only those rates are evaluated.

    `note` is called with a progress line after each run. The arguments from `model` to `schedule` are as for
    `simulate`. `unit` replaces the metric's unit in the figures, table.tex and the viewer. `labels` maps a setting, a
    value, "metric" or a default label to its text in the figures and table.tex.
    """
    inputs, set = CustomInputs(model, data, test_data, collate), add_training_overrides(set, loss, optimizer, schedule)
    settings, _, _ = inputs.prepare_scenario(scenario, set)
    policies = list(dict.fromkeys(policies or [settings.selection.policy]))
    radio_configurations = _list_radio_configurations(policies, timings, accesses)
    compares_methods = bool(methods) or len(radio_configurations) == 1
    methods = _resolve_methods(methods, settings, len(radio_configurations))
    rates = sorted({float(rate) for rate in learning_rates})
    if not 0 < time_share < 1e6:
        raise CellfedError(f"the time share must be a positive number, not {time_share}")
    if len(rates) > 1 and not _has_validation_rows(settings):
        raise CellfedError("learning rates are chosen on validation rows, but data.validation_share is 0")
    require_run_count(len(methods) * len(radio_configurations), seeds)
    for rate in rates:
        apply_overrides(settings, {LEARNING_RATE_KEY: rate})
    rate_grid = {LEARNING_RATE_KEY: rates} if rates else {}
    grids = {
        method: {**rate_grid, **(_build_method_grids(method, settings, set, tune) if compares_methods else {})}
        for method in methods
    }
    plan = _ComparisonPlan(settings, seeds, inputs, grids, tune, time_share)
    variants = [Variant(method, *radio) for method in methods for radio in radio_configurations]
    midpoint_trials = (plan.build_trials(variant, get_grid_midpoint(grids[variant.method]))[0] for variant in variants)
    validate_trials(midpoint_trials, get_scenario_name(scenario))

    reference = max(
        radio_configurations, key=lambda radio: (radio[1] == "synchronous", radio[2] == "orthogonal", radio[0] == "all")
    )
    with open_study(f"compare-{get_scenario_name(scenario)}", out, jobs, ray, note, unit) as study:
        round_limited_variants = {variant: None for variant in variants if equal_rounds or variant.radio == reference}
        results = plan.run_variants(study, round_limited_variants)
        references = {method: results[Variant(method, *reference)] for method in methods}
        time_limited_variants = {variant: references[variant.method] for variant in variants if variant not in results}
        results |= plan.run_variants(study, time_limited_variants)
        results = {variant: results[variant] for variant in variants}

        columns = [*["method"] * (len(methods) > 1 or len(radio_configurations) == 1), *_find_varied_axes(variants)]
        lines = (
            compute_reference_lines(study, [variant_results.outcomes for variant_results in results.values()])
            if "method" in columns
            else {}
        )
        reference_scores = {name: line.scores for name, line in lines.items()}
        table = [_build_table_row(variant, results, reference_scores) for variant in variants]
        columns += [*["learning_rate"] * (len(rates) > 1), "mean", "spread", "worst"]
        if is_timed := len(radio_configurations) > 1 or target is not None:
            columns += ["time_to_target_s", "reached"]
            for row, variant in zip(table, variants, strict=True):
                reference_outcomes = references[variant.method].outcomes
                row |= _compute_time_to_target_columns(results[variant].outcomes, reference_outcomes, target)
        columns += [*METHOD_COLUMNS * ("method" in columns), *POLICY_COLUMNS * (len(radio_configurations) > 1)]
        columns += ["settings"] * any(row["settings"] for row in table)
        final_outcomes = [outcome for variant_results in results.values() for outcome in variant_results.outcomes]
        tuning_outcomes = [
            outcome for variant_results in results.values() for outcome in variant_results.search.outcomes.values()
        ]
        findings = Findings(
            study.path, table, final_outcomes, columns, tuning_outcomes, [line.row for line in lines.values()]
        )
        findings.write()
        write_paper_outputs(findings, is_timed, labels, study.report_progress)
    return findings


def _list_radio_configurations(
    policies: Sequence[str], timings: Sequence[str], accesses: Sequence[str]
) -> list[tuple[str, ...]]:
    """Return all combinations of the three axes, excluding the invalid buffered analog ones unless no other remains."""
    combinations = list(product(policies, dict.fromkeys(timings or [""]), dict.fromkeys(accesses or [""])))
    return [combination for combination in combinations if combination[1:] != ("buffered", "analog")] or list(
        combinations
    )


def _find_varied_axes(variants: Collection[Variant]) -> list[str]:
    return [axis for axis in Variant._fields[1:] if len({getattr(variant, axis) for variant in variants}) > 1]


def _has_validation_rows(scenario: Scenario) -> bool:
    return bool(scenario.data.validation_share or scenario.data.split_by)


def _build_method_grids(method: str, scenario: Scenario, overridden: Collection[str], tune: bool) -> Grids:
    """Return the tuning grids of `method`. A single-value grid needs no search, so it applies even without `tune`."""
    with plugin_scope(scenario.plugins):
        load_plugins(scenario.plugins)
        grids = build_tuning_grids(apply_overrides(scenario, {"federation.method": method}), overridden)
        can_tune = tune and _has_validation_rows(scenario) and tasks[scenario.data.task].metric != "none"
    return {key: values for key, values in grids.items() if can_tune or len(values) == 1}


def _build_table_row(
    variant: Variant, results: Mapping[Variant, _VariantResults], references: Mapping[str, Scores]
) -> Row:
    """Return the row of `variant`, compared with the other methods on its radio configuration.

    If there is only one method, it is compared with all other variants.
    """
    search, outcomes = results[variant]
    compares_methods = any(other_variant.method != variant.method for other_variant in results)
    label_axes = ["method"] if compares_methods else _find_varied_axes(results)
    competitors = {
        " under ".join(other_variant.labels[axis] for axis in label_axes): collect_scores(
            collect_results(other_results.outcomes)
        )
        for other_variant, other_results in results.items()
        if other_variant != variant and (other_variant.radio == variant.radio or not compares_methods)
        if not _is_centralized_baseline(other_variant.method)
    }
    tuned_settings = {"settings": {key: value for key, value in search.best_point.items() if key != LEARNING_RATE_KEY}}
    scores = collect_results(outcomes)
    knn = {name: knn_scores for name, knn_scores in references.items() if name.startswith(KNN)}
    differences = compare_with_best(scores, competitors) | compare_with_best(scores, knn, "knn_")
    differences |= compare_with_best(scores, references, "reference_")
    return aggregate_outcomes(outcomes) | differences | tuned_settings | {"at_edge": sorted(search.boundary_keys)}


def _is_centralized_baseline(method: str) -> bool:
    return method in method_registry.entries and method_registry[method].pools_rows


def _resolve_methods(requested: Sequence[str], scenario: Scenario, radio_count: int) -> list[str]:
    with plugin_scope(scenario.plugins):
        load_plugins(scenario.plugins)
        if "every" in requested:
            return [method for method in method_registry.entries if _is_method_compatible(method, scenario)]
        for method in requested:
            if method not in method_registry.entries:
                raise CellfedError(
                    f"unknown method {method!r}; {suggest_choice(method, [*method_registry.entries, 'every'])}"
                )
    return list(dict.fromkeys(requested or [scenario.federation.method, *DEFAULT_BASELINES * (radio_count == 1)]))


def _validate_trial(trial: Trial) -> None:
    with plugin_scope(trial.scenario.plugins):
        load_plugins(trial.scenario.plugins)
        check_requirements(trial.scenario)
        build_method(trial.scenario).check(trial.scenario)


def _is_method_compatible(name: str, scenario: Scenario) -> bool:
    changed = apply_overrides(scenario, {"federation.method": name})
    try:
        build_method(changed).check(changed)
    except CellfedError:
        return False
    return set(find_conflicts(list_parts(changed))) <= set(find_conflicts(list_parts(scenario)))


def _compute_time_to_target_columns(
    outcomes: Sequence[Outcome], references: Sequence[Outcome], target: float | None
) -> Row:
    """Return the time-to-target columns. If `target` is None, use the final metric of `references` on the same seed."""
    final_rounds = {result.scenario.seed: result.rounds[-1] for result in collect_results(references)}
    target_values, times_s, time_fractions = [], [], []
    for result in collect_results(outcomes):
        final_round = final_rounds.get(result.scenario.seed, {})
        target_value = final_round.get("mean") if target is None else target
        higher_is_better = result.summary["metric"]["higher_is_better"]
        time_s = None if target_value is None else find_time_to_target_s(result.rounds, target_value, higher_is_better)
        target_values.append(target_value)
        times_s.append(time_s)
        time_fractions.append(time_s / final_round["emulated_s"] if time_s and final_round else None)
    return {
        "target": compute_mean_if_complete(target_values),
        "reached": sum(time_s is not None for time_s in times_s),
        "time_to_target_s": compute_mean_if_complete(times_s),
        "time_to_target_share": compute_mean_if_complete(time_fractions),
    }
