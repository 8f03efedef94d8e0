"""Adds test-only subnodes, such as those in a data set's published test file, to a finished run's summary."""

from typing import TYPE_CHECKING

from cellfed.api.results import Result
from cellfed_core.config import Scenario
from cellfed_core.data.partition_source import InMemorySource
from cellfed_core.data.shard import Source
from cellfed_core.models.tasks import tasks
from cellfed_core.storage.model_files import read_saved_state
from cellfed_core.storage.run_directory import RunDirectory, write_document

if TYPE_CHECKING:
    from cellfed.inference.holdout_scorer import GlobalModelScorer


def create_holdout_scorer(scenario: Scenario, source: Source) -> "GlobalModelScorer | None":
    """Return a scorer for the test-only rows of `source`, or None, without importing torch, if there are none."""
    if not isinstance(source, InMemorySource) or not source.test_only_partitions:
        return None
    from cellfed.inference.holdout_scorer import GlobalModelScorer

    return GlobalModelScorer(scenario, source)


def score_test_only_subnodes(directory: RunDirectory, source: Source) -> None:
    """Score the test-only subnodes of `source` with the global model, or list them in `left_out` if it is unusable."""
    if not isinstance(source, InMemorySource) or not source.test_only_partitions or not directory.summary.exists():
        return
    from cellfed.inference.evaluation import aggregate_subnode_metrics
    from cellfed.inference.holdout_scorer import GlobalModelScorer

    result = Result(directory.path)
    summary, metric = result.summary, result.summary["metric"]
    test_only_ids = [subnode_id for subnode_id in source.test_only_partitions if subnode_id not in summary["subnodes"]]
    can_predict = directory.get_model_path().exists() and not read_saved_state(directory.get_model_path()).is_incomplete
    if test_only_ids and can_predict and not result.global_untrained_reason:
        scores = GlobalModelScorer(result.scenario, source).score_file(directory.get_model_path())
        has_global_metric = metric.get("global_mean") is not None or len(metric["left_out"]) == len(summary["subnodes"])
        default_entry = dict.fromkeys(next(iter(summary["subnodes"].values())))
        default_entry |= {"type": "global", "group": 0, "rounds_selected": 0, "training_rows": 0, "present": False}
        default_entry["model"] = directory.get_model_path().relative_to(directory.path).as_posix()
        for subnode_id in test_only_ids:
            summary["subnodes"][subnode_id] = (
                default_entry | scores[subnode_id] | {"global_metric": scores[subnode_id]["metric"]}
            )
        unscored_ids = (subnode_id for subnode_id in test_only_ids if scores[subnode_id]["metric"] is None)
        metric["left_out"] = sorted({*metric["left_out"], *unscored_ids})
        counted_entries = [
            entry for subnode_id, entry in summary["subnodes"].items() if subnode_id not in metric["left_out"]
        ]
        task = tasks[result.scenario.data.task]
        metric |= aggregate_subnode_metrics(task, counted_entries) | {"test_only": test_only_ids}
        if has_global_metric:
            global_entries = [entry | {"metrics": {task.metric: entry["global_metric"]}} for entry in counted_entries]
            global_metrics = aggregate_subnode_metrics(task, global_entries)
            metric |= {"global_mean": global_metrics["mean"], "global_worst": global_metrics["worst"]}
    else:
        metric["left_out"] = sorted({*metric["left_out"], *test_only_ids})
    write_document(directory.summary, summary)
