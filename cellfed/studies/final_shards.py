"""Loads the shards on which a finished run was evaluated."""

from dataclasses import replace

from cellfed.api.results import Result
from cellfed_core.data.columns.features import align_shard_columns, merge_column_names
from cellfed_core.data.partition_source import InMemorySource
from cellfed_core.data.shard import Shard, Source


def load_final_shards(run: Result, source: Source) -> dict[str, Shard]:
    """Load each subnode's shard from `source`, for its final `surroundings` in `run` and in the shared column order."""
    surroundings = {
        move_event["destinations"][0]: move_event["fields"]["surroundings"] for move_event in run.trace("Moved")
    }
    test_only = source.test_only_partitions if isinstance(source, InMemorySource) else {}
    shards = {}
    for subnode_id in run.summary["subnodes"]:
        if partition := test_only.get(subnode_id):
            empty_rows = replace(
                partition.rows, features=partition.rows.features[:0], targets=partition.rows.targets[:0]
            )
            shards[subnode_id] = Shard(empty_rows, empty_rows, partition.rows, partition.feature_names)
        else:
            shards[subnode_id] = source.load(subnode_id, surroundings.get(subnode_id, ""))
    name_lists = [shard.feature_names for subnode_id, shard in shards.items() if subnode_id not in test_only]
    feature_names = merge_column_names(name_lists)
    return {
        subnode_id: align_shard_columns(shard, feature_names, run.scenario.data) for subnode_id, shard in shards.items()
    }
