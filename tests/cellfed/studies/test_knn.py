import numpy as np
import pytest

from cellfed.studies.knn import evaluate_knn
from cellfed_core.data.shard import Rows, Shard
from cellfed_core.models.tasks import tasks


def make_linear_rows(*positions):
    return Rows(np.array(positions, float)[:, None], np.array(positions, float)[:, None])


def test_pooled_knn_uses_the_rows_of_other_subnodes():
    """Weighting two neighbours by inverse distance interpolates a line exactly."""
    shard = Shard(make_linear_rows(0), make_linear_rows(1), make_linear_rows(3))
    all_training_rows = [shard.training, make_linear_rows(4)]
    assert evaluate_knn(tasks["position"], [shard], all_training_rows, is_local=True)[0] == [3]
    (error,), choice = evaluate_knn(tasks["position"], [shard], all_training_rows, is_local=False)
    assert (error, choice.weighting) == (pytest.approx(0, abs=1e-6), "inverse distance")


def test_knn_hyperparameters_are_selected_on_validation_rows_only():
    training = Rows(np.array([[0.0], [1.0], [1.1], [1.2]]), np.array(["rare", "usual", "usual", "usual"]))
    minority, majority = (Rows(np.array([[0.1]]), np.array([label])) for label in ("rare", "usual"))
    for validation, test, accuracy in ((minority, minority, 1), (minority, majority, 0), (majority, minority, 0)):
        assert evaluate_knn(tasks["classification"], [Shard(training, validation, test)], [training], True)[0] == [
            accuracy
        ]


def test_powered_representation_is_selected_when_weak_rssi_values_are_noise():
    rng = np.random.default_rng(0)

    def generate_scans(row_count):
        positions = rng.uniform(0, 100, (row_count, 1))
        rssi_dbm = -30 - 3 * abs(positions - np.arange(0, 101, 10))
        return Rows(np.c_[np.maximum(rssi_dbm, -105), rng.choice([-105, -85], (row_count, 60))], positions)

    shard = Shard(generate_scans(200), generate_scans(50), generate_scans(50))
    shard.test.features[0, 0] = np.nan
    (error,), choice = evaluate_knn(tasks["position"], [shard], [shard.training], True)
    assert choice.representation.startswith("powered") and error < 1
