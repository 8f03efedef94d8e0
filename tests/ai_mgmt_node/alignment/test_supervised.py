"""Subnodes with different numbers of antennas and beams federate."""

import numpy as np
import pytest

import cellfed

SIZES = {"small": (4, 3), "medium": (6, 4), "large": (8, 6), "largest": (10, 8)}
parametrize_alignment_mode = pytest.mark.parametrize("alignment_mode", ["stretch", "compress"])


def generate_beam_data(inputs, classes, seed=0):
    """Return features and labels, where the label is the index of the one elevated input."""
    rng = np.random.default_rng([seed, inputs])
    labels = rng.permutation(np.arange(240) % classes)
    return rng.normal(0, 0.2, (240, inputs)) + np.eye(inputs)[labels], labels


def run_federation(mode, **overrides):
    scenario = {"rounds": 10, "model": {"hidden": [32], "alignment": mode}, "training": {"iterations": 10}}
    return cellfed.simulate(
        scenario, data={name: generate_beam_data(*size) for name, size in SIZES.items()}, set=overrides
    )


def assert_every_variant_predicts_accurately(result):
    for name, size in SIZES.items():
        features, labels = generate_beam_data(*size, seed=1)
        assert np.mean(result.model(name).predict(features).astype(int) == labels) > 0.9, name


@parametrize_alignment_mode
@pytest.mark.parametrize("method", ["fedavgm", "adaptive"])
def test_every_size_learns_its_classes(alignment_mode, method):
    result = run_federation(
        alignment_mode, **{"federation.method": method, "downlink.form": "difference", "federation.decay": 0.1}
    )
    assert_every_variant_predicts_accurately(result)


def test_stretched_subnodes_end_with_the_same_weights_where_their_sizes_overlap():
    result = run_federation("stretch", **{"federation.method": "fedavg", "rounds": 2})
    small, large = (result.model(name).module for name in ("small", "large"))
    assert small[0].weight.equal(large[0].weight[:, :4])
    assert small[-1].weight.equal(large[-1].weight[:3])


@parametrize_alignment_mode
def test_a_newcomer_larger_than_any_member_attaches_mid_training(alignment_mode):
    result = run_federation(alignment_mode, events=[{"round": 4, "subnode": "largest", "action": "attach"}])
    assert [record["round"] for record in result.trace("Admission", "largest")] == [4]
    assert 0 < result.summary["subnodes"]["largest"]["rounds_selected"] <= 7
    assert_every_variant_predicts_accurately(result)


def test_without_alignment_a_different_size_is_rejected_and_the_setting_is_named():
    data = {"a": generate_beam_data(4, 3), "b": generate_beam_data(4, 3, seed=1), "c": generate_beam_data(6, 3)}
    result = cellfed.simulate({"rounds": 1}, data=data)
    (refusal,) = result.trace("Refusal", "c")
    assert "model.alignment" in refusal["fields"]["reason"]
    assert list(result.summary["subnodes"]) == ["a", "b"]
