"""Scores a file of the global model on the test sets that belong to no subnode."""

from pathlib import Path
from typing import Any

import torch

from cellfed.api.inputs.evaluation_data import IndexedRows
from cellfed.api.inputs.source import ProvidedSource
from cellfed.inference.evaluation import concatenate_targets, score_collections, score_tables
from cellfed.inference.trained_model import TrainedModel
from cellfed.runtime.torch_state import preserve_torch_state
from cellfed_core.config import Scenario
from cellfed_core.data.partition_source import InMemorySource
from cellfed_core.models import CUSTOM_MODEL, models
from subnode.data.collection_profile import get_row_indices


class GlobalModelScorer:
    """Picklable scorer of global model files. Retains only the training targets, for the trivial baseline."""

    def __init__(self, scenario: Scenario, source: InMemorySource) -> None:
        self._scenario, self._partitions = scenario, source.test_only_partitions
        self._collection = source.collection if isinstance(source, ProvidedSource) else None
        training_sets = [source.load(test_set_id).training for test_set_id in source.list_shard_ids()]
        self._training_targets = concatenate_targets(training_sets)

    def __call__(self, path: Path) -> dict[str, float]:
        scores = self.score_file(path)
        return {test_set_id: entry["metric"] for test_set_id, entry in scores.items() if entry["metric"] is not None}

    def score_file(self, path: Path) -> dict[str, dict[str, Any]]:
        """Return `test_rows`, `metric` and `metrics` by test set id."""
        scenario = self._scenario
        with preserve_torch_state(scenario):
            torch.set_num_threads(1)  # so that `run` and `simulate` sum in the same order
            factory = models[CUSTOM_MODEL] if scenario.model.structure == CUSTOM_MODEL else None
            model_by_id = dict.fromkeys(self._partitions, TrainedModel(path, scenario.data, factory))
            if self._collection is None:
                return score_tables(scenario, self._partitions, model_by_id, self._training_targets).subnodes
            rows = {
                test_set_id: IndexedRows(self._collection, get_row_indices(partition.rows), partition.rows.weights)
                for test_set_id, partition in self._partitions.items()
            }
            return score_collections(scenario, rows, model_by_id).subnodes
