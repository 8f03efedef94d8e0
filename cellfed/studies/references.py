"""The reference lines of a comparison: kNN and tree ensembles on its runs' data, per subnode and pooled."""

import statistics
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import Any, NamedTuple

from cellfed.api.results import Result, Row
from cellfed.runtime.preflight.scenario_checks import check_scenario
from cellfed.studies.differences import Scores
from cellfed.studies.engine import Study
from cellfed.studies.final_shards import load_final_shards
from cellfed.studies.knn import evaluate_knn
from cellfed.studies.run_metrics import collect_results
from cellfed.studies.trees import BOOSTING, FOREST, evaluate_trees
from cellfed.studies.trials import Outcome, Trial
from cellfed_core.common.registry import plugin_scope
from cellfed_core.data.shard import Rows, Shard
from cellfed_core.models.tasks import Task, tasks
from cellfed_core.storage.run_directory import read_document, write_document

KNN = "kNN"
CACHE_NAMES = {KNN: "knn.json", FOREST: "forest.json", BOOSTING: "boosting.json"}
SCOPES = {"per subnode": True, "pooled": False}
# Limit on training rows * test rows * features; about one minute on one core.
MAX_MULTIPLICATIONS = 1e12
# Limit on training rows * features, times the outputs or classes for boosting.
MAX_TREE_VALUES = 3e7
MAX_TREE_SUBNODES = 200


class ReferenceLine(NamedTuple):
    """A baseline's table row and its per-subnode scores."""

    row: Row
    scores: Scores


def compute_reference_lines(study: Study, outcomes_by_variant: Sequence[Sequence[Outcome]]) -> dict[str, ReferenceLine]:
    """Return the baselines by name, on the seeds of the variant in `outcomes_by_variant` with the most results.

    A baseline that is missing for any seed is omitted.
    """
    outcomes = max(outcomes_by_variant, key=lambda variant_outcomes: len(collect_results(variant_outcomes)))
    lines_by_seed = {
        outcome.trial.scenario.seed: _get_cached_results(study, outcome.trial, outcome.result)
        for outcome in outcomes
        if outcome.result
    }
    references = {}
    for name in (f"{kind} {scope}" for kind in CACHE_NAMES for scope in SCOPES):
        if lines_by_seed and all(name in lines for lines in lines_by_seed.values()):
            seed_results = [lines[name] for lines in lines_by_seed.values()]
            means, worst_values, choices = ([line[key] for line in seed_results] for key in ("mean", "worst", "choice"))
            spread = statistics.stdev(means) if len(means) > 1 else None
            aggregates = {"mean": statistics.fmean(means), "spread": spread, "worst": statistics.fmean(worst_values)}
            row = {"reference": name, "seeds": len(lines_by_seed), **aggregates, "choices": choices}
            scores_by_seed = {seed: lines[name].get("subnodes", {}) for seed, lines in lines_by_seed.items()}
            references[name] = ReferenceLine(row, scores_by_seed)
    return references


def _get_cached_results(study: Study, trial: Trial, run: Result) -> dict[str, Any]:
    kinds = CACHE_NAMES if find_spec("sklearn") else [KNN]
    paths = {kind: run.directory.path / CACHE_NAMES[kind] for kind in kinds}
    if missing_kinds := [kind for kind, path in paths.items() if not path.exists()]:
        with plugin_scope(trial.scenario.plugins):
            validated = check_scenario(trial.scenario, trial.inputs.prepare_scenario(trial.scenario)[1], live=False)
            task = tasks[trial.scenario.data.task]
            is_supported = task.labels or trial.scenario.data.task in ("position", "regression")
            shards = load_final_shards(run, validated.source) if is_supported else {}
            for kind in missing_kinds:
                write_document(paths[kind], _compute_results(study, kind, task, shards, run))
    return {name: line for path in paths.values() for name, line in read_document(path).items()}


def _compute_results(study: Study, kind: str, task: Task, shards: Mapping[str, Shard], run: Result) -> dict[str, Any]:
    evaluated = {name: shard for name, shard in shards.items() if name not in run.summary["metric"]["left_out"]}
    if not evaluated or any(getattr(shard, "collection", None) for shard in evaluated.values()):
        return {}
    training, evaluated_shards = [shard.training for shard in shards.values()], list(evaluated.values())
    if _is_too_large(kind, task, training, evaluated_shards):
        study.report_progress(f"{kind} is skipped, as the data is too large for it")
        return {}
    shapes = {
        (shard.feature_names, shard.test.features.shape[1:], shard.test.targets.shape[1:]) for shard in shards.values()
    }
    can_fit_locally = all(map(len, training)) and len({targets for _, _, targets in shapes}) == 1
    lines = {}
    for scope, is_local in SCOPES.items():
        if len(shapes) > 1 and not (is_local and can_fit_locally):
            continue
        if kind == KNN:
            values, parameters = evaluate_knn(task, evaluated_shards, training, is_local)
            choice = parameters._asdict()
        else:
            values, choice = evaluate_trees(kind, task, evaluated_shards, training, is_local, run.scenario.seed), {}
        lines[f"{kind} {scope}"] = {
            "mean": statistics.fmean(values),
            "worst": (min if task.higher_is_better else max)(values),
            "choice": choice,
            "subnodes": dict(zip(evaluated, values, strict=True)),
        }
    return lines


def _is_too_large(kind: str, task: Task, training: Sequence[Rows], shards: Sequence[Shard]) -> bool:
    value_count = sum(rows.features.size for rows in training)
    if kind == KNN:
        return value_count * sum(len(shard.test) for shard in shards) > MAX_MULTIPLICATIONS
    if kind == BOOSTING:  # It fits one ensemble for each class or output.
        labels = {label for rows in training for label in rows.targets} if task.labels else ()
        value_count *= len(labels) or training[0].targets.shape[1]
    return value_count > MAX_TREE_VALUES or len(shards) > MAX_TREE_SUBNODES
