"""Masks and noise leave the model as accurate as their arithmetic and their budget allow."""

import numpy as np
import pytest
from torch import nn

import cellfed
from cellfed_core.coordination.progress import Progress
from cellfed_core.privacy import secure_random
from cellfed_core.privacy.budget import PrivacyBudget
from cellfed_core.privacy.update_scale import UpdateScale
from cellfed_core.privacy.updates import UpdateSections, WeightedUpdate
from cellfed_core.protocol import pb
from cellfed_core.protocol.layout import PartLayout
from tests.central_node.privacy.runs import MASKED, SMALL_ECHO, RecordingCluster
from tests.cluster import make_linear_data

TENSORS = [pb.TensorSpec(name=name, dtype="float32", shape=[4]) for name in ("first", "second")]
SECTIONS = UpdateSections({pb.PART_WHOLE: PartLayout(pb.TensorList(tensors=TENSORS))})


def compute_masked_mean(scale, update, term_count):
    """Sum `term_count` equal terms, whose rounding errors add up. Return the mean and the number of attempts."""
    for attempt_count in (1, 2):
        codec = WeightedUpdate(SECTIONS, scale.select_format(term_count))
        mean, magnitudes = codec.decode_sum(codec.encode_term(update, 1 / term_count) * np.uint32(term_count))
        if not scale.adapt_format(magnitudes, term_count):
            return mean, attempt_count
    raise AssertionError("the sum was discarded twice")


@pytest.mark.parametrize("term_count", [3, 1000, 1023, 65_536])
@pytest.mark.parametrize("magnitude", [1e-30, 1e-8, 1, 1e6, 1e30])
def test_masked_mean_is_accurate_at_any_magnitude_and_subnode_count(term_count, magnitude):
    scale, update = UpdateScale(Progress(), 2), magnitude * np.array([1, -0.7, 1e-5, 0, 1e-8, -3e-8, 2e-8, 0])
    for factor in (1, 30, 1):
        mean, attempt_count = compute_masked_mean(scale, factor * update, term_count)
        np.testing.assert_allclose(mean, factor * update, rtol=1e-2)
        np.testing.assert_allclose(mean[:2], factor * update[:2], rtol=1e-6)
        assert attempt_count == 1 or (factor == 1 and magnitude in (1e-30, 1e30))


def test_sum_outside_the_range_is_repeated_and_divergence_is_rejected():
    scale = UpdateScale(Progress(), 2)
    compute_masked_mean(scale, np.full(8, 1e-9), 10)
    assert compute_masked_mean(scale, np.full(8, 5.0), 10) == (pytest.approx([5.0] * 8), 2)
    with pytest.raises(cellfed.CellfedError, match=r"an oversized update: a change of 1e\+06"):
        compute_masked_mean(scale, np.full(8, 1e6), 10)


def build_zero_linear():
    module = nn.Linear(2, 1, bias=False)
    nn.init.zeros_(module.weight)
    return module


@pytest.mark.parametrize("slope", [1e-9, 1e5])
def test_masked_run_matches_plain_run_at_any_weight_scale(slope):
    data = {
        name: (features, slope * targets)
        for name, (features, targets) in make_linear_data(dict.fromkeys("abc", 1)).items()
    }
    settings = {"rounds": 3, "federation.method": "fedavg", "training.optimizer": "sgd", "data.scaling": "none"}
    plain, masked = (
        cellfed.simulate(model=build_zero_linear, data=data, set=settings | privacy).model().module.weight.detach()
        for privacy in ({}, MASKED)
    )
    assert plain[0, 0] != 0
    np.testing.assert_allclose(masked, plain, rtol=1e-3)


def test_one_diverging_subnode_drops_out_of_masked_sums(monkeypatch):
    class Diverging(cellfed.Method):
        def train(self, local, received):
            return {"model": received["model"] * (1e15 if local.id == "ue-002" else 1.01)}

    monkeypatch.setitem(cellfed.method.entries, "diverging", Diverging)
    settings = {"federation.method": "diverging", "rounds": 2}
    data = make_linear_data(dict.fromkeys(["ue-001", "ue-002", "ue-003", "ue-004"], 1))
    result = cellfed.simulate(model=lambda: nn.Linear(2, 1), data=data, set=MASKED | settings)
    assert [record["destinations"] for record in result.trace("Aggregation")] == [["ue-001", "ue-003", "ue-004"]] * 2
    assert result.model().module.weight.abs().max() < 1


def test_fixed_point_exponents_survive_a_restart(tmp_path, fixed_update_settings):
    settings = SMALL_ECHO | MASKED | fixed_update_settings | {"federation.subnodes": 3, "rounds": 3}
    cluster = RecordingCluster(tmp_path, "echo", settings)
    result = cluster.run(lambda cluster: cluster.crash_in_aggregation("central", 2))
    word_counts = [
        message.body.term.format.words_per_value
        for subnode, message in cluster.sent
        if subnode == "ue-001" and isinstance(message.body, pb.TrainingInstruction) and message.body.term.share
    ]
    assert word_counts == [3, 2, 2, 2] and result.summary["rounds"] == 3


def test_stored_clip_norm_in_feature_units_is_reset(monkeypatch):
    initialize = PrivacyBudget.__post_init__

    def load_older_clip_norms(self):
        initialize(self)
        self.progress.clip_norms, self.progress.has_normalized_statistics = [0.3, 1e-6], False

    monkeypatch.setattr(PrivacyBudget, "__post_init__", load_older_clip_norms)
    monkeypatch.setattr(secure_random, "draw_normal", np.zeros)
    result = cellfed.simulate(
        model=lambda: nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 1)),
        data=make_linear_data(dict.fromkeys("abc", 1)),
        set={"privacy.epsilon": 40, "rounds": 2, "training.iterations": 1, "data.scaling": "none"},
    )
    first, second = (record["fields"]["clip_norms"] for record in result.trace("Noise"))
    assert first == pytest.approx([0.3, 0.7 * 2]) and 0.7 < second[1] < first[1]


def test_noise_is_not_rejected_as_an_outlier(caplog):
    result = cellfed.simulate("echo", set=SMALL_ECHO | {"privacy.epsilon": 0.01, "federation.subnodes": 2, "rounds": 2})
    assert result.summary["rounds"] == len(list(result.trace("Noise"))) == 2 and not list(result.trace("Rejected"))
    assert caplog.text.count("privacy.epsilon = 0.01 adds noise") == 1


@pytest.mark.parametrize(
    ("privacy", "subnode_count", "epsilon"), [({}, 12, 40), pytest.param(MASKED, 60, 8, marks=pytest.mark.thorough)]
)
def test_running_statistics_converge_for_features_of_any_unit(monkeypatch, privacy, subnode_count, epsilon):
    rng, means, deviations = np.random.default_rng(0), np.array([-80, 3e4, 0.5]), np.array([10, 900, 0.02])
    monkeypatch.setattr(secure_random, "draw_normal", rng.standard_normal)
    data = {
        f"s{index}": (rng.normal(means, deviations, (200, 3)), rng.normal(size=200)) for index in range(subnode_count)
    }
    settings = {"privacy.epsilon": epsilon, "rounds": 40, "federation.method": "fedavg", "federation.measure_every": 0}
    result = cellfed.simulate(
        model=lambda: nn.Sequential(nn.BatchNorm1d(3, momentum=0.5), nn.Linear(3, 1)),
        data=data,
        set=settings | privacy | {"training.iterations": 1},
    )
    layer = result.model().module[0]
    assert np.abs((layer.running_mean.numpy() - means) / deviations).max() < 0.2
    np.testing.assert_allclose(layer.running_var.sqrt(), deviations, rtol=0.2)
