"""Shortcuts for many subnodes must not change a result."""

import numpy as np
import pytest

import cellfed
from cellfed_core.common.vector_math import MAX_STACKED_SIZE, compute_weighted_sum

SETTINGS = {
    "rounds": 2,
    "federation.subnodes": 7,
    "selection.policy": "random",
    "selection.fraction": 0.3,
    "model.hidden": [4],
    "data.generated.rows": 30,
    "training.iterations": 2,
}


@pytest.mark.parametrize("radio_settings", [{}, {"radio.environment": "umi"}])
def test_batched_procedures_give_the_same_rounds(tmp_path, monkeypatch, radio_settings):
    def simulate_rounds(name):
        result = cellfed.simulate("clusters", set=SETTINGS | radio_settings, out=tmp_path / name)
        return [row | {"wall_s": 0} for row in result.rounds], (tmp_path / name / "measurements.jsonl").read_text()

    expected_rows, expected_measurements = simulate_rounds("concurrent")
    for module in ("central_node.link.session", "central_node.rounds.round"):
        monkeypatch.setattr(f"{module}.MAX_CONCURRENT_PROCEDURES", 2)
    assert simulate_rounds("batched") == (expected_rows, expected_measurements)


@pytest.mark.parametrize("size", [1, 2, 193, MAX_STACKED_SIZE, MAX_STACKED_SIZE + 1])
def test_weighted_sum_adds_the_vectors_in_order(size):
    rng = np.random.default_rng(size)
    vectors, weights = list(rng.standard_normal((300, size), np.float32)), rng.random(300)
    expected = sum(vector * weight for vector, weight in zip(vectors, weights.astype(np.float32), strict=True))
    assert compute_weighted_sum(vectors, weights).tobytes() == expected.tobytes()
