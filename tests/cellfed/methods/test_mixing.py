"""Tests of the `individualized` and `adaptive` formulas, on vectors small enough to verify manually."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

from ai_mgmt_node.aggregation.aggregators import median, trimmed_mean
from ai_mgmt_node.federation.method_runner import Federation
from cellfed import Subnode, Upload, Weights
from cellfed.methods.individualized import Individualized
from cellfed.methods.neighbours import GramMatrix
from cellfed.scenarios import load_scenario
from cellfed_core.common.vector_math import compute_count_sketch
from cellfed_core.protocol import pb
from subnode.client.evaluation import build_test_result

PLAIN_UPDATE_SETTINGS = {"federation.server_momentum": 0, "personalization.global_takes": "updates"}


def make_vector(*values):
    return np.array(values, np.float32)


class ServerHarness:
    """Server side of `Individualized`, with a zero-initialized model of two weights and `buffer_count` buffers."""

    def __init__(self, settings=(), buffer_count=0):
        tensors = [pb.TensorSpec(name="weight", dtype="float32", shape=[2])]
        tensors += [pb.TensorSpec(name="variance", dtype="float32", shape=[1], buffer=True)] * buffer_count
        header = pb.PartHeader(part=pb.PART_WHOLE, layout=pb.TensorList(tensors=tensors))
        federation = Federation(load_scenario("clusters", PLAIN_UPDATE_SETTINGS | dict(settings)))
        federation.add_variant("", pb.InitialModel(parts=[header]), {pb.PART_WHOLE: np.zeros(2 + buffer_count, "f4")})
        self.server, self.method = federation.server, Individualized()

    def make_upload(self, subnode_id, model, sample_count=1, start=None):
        """Build an upload of `model`. If `start` is set, it is a personalized model trained from `start`."""
        record = self.server.subnodes.setdefault(subnode_id, Subnode(subnode_id, "", sample_count))
        name, sent = ("own", self._make_weights(start)) if start else ("model", self.server.model)
        return Upload(record, sample_count, 1, 0, {name: self._make_weights(model)}, {name: sent})

    def aggregate(self, *uploads, all_individualized=False):
        self.server.census = pb.Census(members=9, individualized=9 * all_individualized)
        self.method.aggregate(self.server, uploads)
        self.server.cache.clear()
        return self.server.model.vectors[pb.PART_WHOLE]

    def get_personalized_model(self, subnode_id, own_share):
        record = self.server.subnodes[subnode_id]
        record.individualized, record.own_share = True, own_share
        return self.method.send(self.server, record)["own"].vectors[pb.PART_WHOLE]

    def _make_weights(self, values):
        return Weights(self.server.model.layout, {pb.PART_WHOLE: make_vector(*values)})


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [1, 1]),  # (2, 0) and the update (0, 2)
        ({"personalization.global_takes": "models"}, [1, 4]),  # (2, 0) and (0, 8)
        ({"personalization.global_takes": "models", "personalization.individualized_weight": 0.25}, [1.6, 1.6]),
        ({"personalization.individualized_weight": 0}, [2, 0]),
    ],
)
def test_global_model_aggregates_individualized_uploads_as_configured(settings, expected):
    harness = ServerHarness(settings)
    assert_allclose(
        harness.aggregate(harness.make_upload("a", (2, 0)), harness.make_upload("z", (0, 8), start=(0, 6))),
        expected,
        rtol=1e-6,
    )


def test_personalized_update_is_added_to_the_global_model():
    harness = ServerHarness()
    harness.aggregate(harness.make_upload("z", (1, 1)))
    assert_allclose(harness.aggregate(harness.make_upload("z", (0, 8), start=(0, 6))), [1, 3])


@pytest.mark.parametrize(("round_number", "momentum"), [(2, 0), (3, 1 / 4), (4, 2 / 5), (50, 0.5)])
def test_momentum_warms_up_and_applies_to_weights_but_not_buffers(round_number, momentum):
    harness = ServerHarness({"federation.server_momentum": 0.5}, buffer_count=1)
    assert_allclose(harness.aggregate(harness.make_upload("a", (2, 0, 2))), [2, 0, 2])
    harness.server.round = round_number
    assert_allclose(harness.aggregate(harness.make_upload("a", (2, 4, 3))), [2 + 2 * momentum, 4, 3], rtol=1e-6)


def test_momentum_resets_when_the_update_reverses_direction():
    harness = ServerHarness({"federation.server_momentum": 0.5})
    harness.server.round = 50
    harness.aggregate(harness.make_upload("a", (4, 0)))
    assert_allclose(harness.aggregate(harness.make_upload("a", (3, 0))), [3, 0])


def test_personalized_model_interpolates_between_local_and_neighbour_offsets():
    harness = ServerHarness({"personalization.sharpness": 0})
    average = harness.aggregate(
        harness.make_upload("a", (4, 1)), harness.make_upload("b", (1, 4)), harness.make_upload("c", (-2, -2))
    )
    assert_allclose(average, [1, 1], atol=1e-6)  # the offsets are (3, 0), (0, 3) and (-3, -3)
    for own_share, expected in ((1, [4, 1]), (0, [-0.5, 1]), (0.25, [0.625, 1])):
        assert_allclose(harness.get_personalized_model("a", own_share), expected, atol=1e-6)
    assert harness.server.mixtures["a"] == pytest.approx({"a": 0.25, "b": 0.375, "c": 0.375})


@pytest.mark.parametrize("mix", ["weights", "differences"])
def test_recentring_moves_the_global_model_to_the_mean_and_preserves_personalized_models(mix):
    def run_aggregation(all_individualized):
        harness = ServerHarness({"personalization.mix": mix})
        uploads = harness.make_upload("a", (7, 0), start=(6, 0)), harness.make_upload("b", (1, 0), start=(2, 0))
        return harness.aggregate(*uploads, all_individualized=all_individualized), harness.get_personalized_model(
            "a", 0.5
        )

    (global_before, personalized_before), (global_after, personalized_after) = (
        run_aggregation(False),
        run_aggregation(True),
    )
    assert_allclose([global_before, global_after, personalized_after], [[0, 0], [4, 0], personalized_before])


STEPS_SETTINGS = {"personalization.global_takes": "steps"}


def make_steps_upload(harness, subnode_id, global_values, personalized_values, start, step_count=20):
    """Build an individualized subnode's upload for `personalization.global_takes = "steps"`."""
    global_upload, personalized_upload = (
        harness.make_upload(subnode_id, global_values),
        harness.make_upload(subnode_id, personalized_values, start=start),
    )
    return Upload(
        global_upload.subnode,
        1,
        step_count,
        0,
        global_upload.bundles | personalized_upload.bundles,
        global_upload.sent | personalized_upload.sent,
    )


def test_global_model_doubles_the_global_update_and_ignores_the_personalized_update():
    harness = ServerHarness(STEPS_SETTINGS)
    harness.aggregate(harness.make_upload("a", (1, 1)))
    assert_allclose(
        harness.aggregate(
            harness.make_upload("a", (3, 1)), make_steps_upload(harness, "z", (1, 2), (9, 9), start=(8, 8))
        ),
        [2, 2],
    )
    assert_allclose(harness.get_personalized_model("z", 1), [9, 9])


@pytest.mark.parametrize(("own_share", "steps", "scale_factor"), [(1, 20, 1), (0.5, 20, 1.5), (0, 20, 2), (0, 3, 3)])
def test_personalized_update_is_scaled_by_the_mixing_fraction(own_share, steps, scale_factor):
    harness = ServerHarness(STEPS_SETTINGS)
    upload = make_steps_upload(harness, "z", (0, 0), (9, 8), start=(8, 8), step_count=steps)
    upload.subnode.own_share = own_share
    harness.aggregate(upload)
    assert_allclose(harness.get_personalized_model("z", 1), [8 + scale_factor, 8], rtol=1e-6)


def test_movement_measures_the_personalized_model_change_since_the_last_training():
    harness = ServerHarness(STEPS_SETTINGS | {"stopping.movement": 0.01})
    harness.aggregate(make_steps_upload(harness, "z", (1, 0), (3, 0), start=(2, 0)))
    harness.aggregate(harness.make_upload("a", (7, 7)))
    harness.server.movement = 0
    harness.aggregate(make_steps_upload(harness, "z", (7, 7), (3, 4), start=(3, 0)))
    assert harness.server.movement == pytest.approx(4 / 5)


@pytest.mark.parametrize(("in_flight_buffers", "scale_factor"), [(1, 2), (1.25, 1.6), (4, 1)])
def test_global_update_scale_decreases_with_in_flight_uploads(in_flight_buffers, scale_factor):
    harness = ServerHarness(STEPS_SETTINGS)
    harness.server.buffers_under_way = in_flight_buffers
    assert_allclose(
        harness.aggregate(make_steps_upload(harness, "z", (1, 0), (2, 0), start=(1, 0))), [scale_factor, 0], rtol=1e-6
    )


def test_personalized_model_has_separate_momentum():
    harness = ServerHarness(STEPS_SETTINGS | {"federation.server_momentum": 0.5})
    harness.server.round = 50
    harness.aggregate(make_steps_upload(harness, "z", (0, 0), (2, 0), start=(1, 0)))
    harness.aggregate(make_steps_upload(harness, "z", (0, 0), (2, 3), start=(2, 0)))
    assert_allclose(harness.get_personalized_model("z", 1), [2 + 0.7 * 0.5 * 1, 3], rtol=1e-6)


@pytest.mark.parametrize("mix", ["weights", "differences"])
def test_personalized_model_of_an_unselected_subnode_is_unchanged(mix):
    harness = ServerHarness(STEPS_SETTINGS | {"personalization.mix": mix})
    harness.aggregate(make_steps_upload(harness, "z", (1, 0), (9, 9), start=(8, 8)))
    harness.aggregate(harness.make_upload("a", (-5, 4)))
    assert_allclose(harness.get_personalized_model("z", 1), [9, 9])


def test_personalized_model_is_unchanged_without_neighbours():
    harness = ServerHarness()
    harness.aggregate(harness.make_upload("a", (4, 1)))
    assert_allclose(harness.get_personalized_model("a", 0), [4, 1])


def test_an_unselected_subnode_still_serves_as_a_neighbour():
    harness = ServerHarness({"personalization.neighbours": 1})
    harness.aggregate(
        harness.make_upload("a", (1, 0)), harness.make_upload("absent", (3, 0)), harness.make_upload("c", (-4, 0))
    )
    harness.aggregate(harness.make_upload("a", (2, 0)), harness.make_upload("c", (-2, 0)))
    assert_allclose(harness.get_personalized_model("a", 0), [3, 0], atol=1e-6)


def test_mixing_differences_adds_the_mixed_updates_to_the_previous_personalized_model():
    harness = ServerHarness({"personalization.mix": "differences"})
    harness.aggregate(harness.make_upload("a", (1, 1)))
    harness.aggregate(
        harness.make_upload("a", (14, 0), start=(10, 0)), harness.make_upload("b", (-10, 8), start=(-10, 0))
    )
    assert_allclose(harness.get_personalized_model("a", 0.75), [10 + 0.75 * 4, 0.25 * 8])


@pytest.mark.parametrize(
    ("similarity", "similarities"), [("cosine", (1, 0)), ("euclidean", (1 - 4 / 13.75, 1 - 5 / 13.75))]
)
def test_neighbours_are_weighted_by_similarity_and_sample_count(similarity, similarities):
    """The offsets of a, b and c are (1, 0), (3, 0) and (0, 2). With the fourth, the mean squared norm is 6.875."""
    harness = ServerHarness({"personalization.sharpness": math.log(3), "personalization.similarity": similarity})
    for name, samples, offset in (("a", 1, (1, 0)), ("b", 1, (3, 0)), ("c", 2, (0, 2)), ("far", 1, (-(13.5**0.5), 0))):
        harness.method.catch_up(harness.server, harness.make_upload(name, offset, samples))
    harness.get_personalized_model("a", 0)
    mixing_weights = harness.server.mixtures["a"]
    assert mixing_weights["b"] / mixing_weights["c"] == pytest.approx(
        3 ** similarities[0] / (2 * 3 ** similarities[1]), rel=1e-5
    )


def test_centred_cosines_subtract_the_mean_offset():
    offsets = [make_vector(11, 10), make_vector(9, 10), make_vector(10, 12), make_vector(10, 8)]
    assert_allclose(GramMatrix(offsets, centred=True).compute_cosines(0), [1, -1, 0, 0], atol=1e-6)


def test_subnode_without_similar_neighbours_mixes_uniformly():
    harness = ServerHarness(STEPS_SETTINGS)
    harness.aggregate(
        harness.make_upload("a", (4, 0)), harness.make_upload("b", (-1, 3)), harness.make_upload("c", (-3, -3))
    )
    harness.get_personalized_model("a", 0)
    assert harness.server.mixtures["a"] == pytest.approx({"a": 0, "b": 0.5, "c": 0.5})


def test_signature_is_the_output_difference_of_personalized_and_global_models(monkeypatch):
    harness = ServerHarness({"personalization.similarity_of": "outputs"})
    monkeypatch.setattr(type(harness.server), "outputs", lambda server, model, subnode: 2 * model.flat())
    harness.aggregate(harness.make_upload("a", (1, 1)))
    harness.aggregate(harness.make_upload("a", (4, 1)))
    assert_allclose(harness.server.subnodes["a"].state["signature"], [6, 0])


@pytest.mark.parametrize("settings", [{}, STEPS_SETTINGS], ids=["updates", "steps"])
def test_mixed_differences_are_anchored_at_the_previous_personalized_model(settings):
    harness = ServerHarness(settings | {"personalization.mix": "differences"})
    harness.aggregate(harness.make_upload("z", (1, 1)))
    harness.aggregate(make_steps_upload(harness, "z", (1, 1), (14, 0), start=(10, 0)))
    state = harness.server.subnodes["z"].state
    assert_allclose([state["anchor"].flat(), state["offset"].flat()], [[9, -1], [4, 0] if settings else [0, 0]])


def test_sketches_preserve_cosine_similarity():
    first, noise = np.random.default_rng(0).standard_normal((2, 75_000), np.float32)
    assert GramMatrix([compute_count_sketch(first), compute_count_sketch(0.6 * first + 0.8 * noise)]).compute_cosines(
        0
    )[1] == pytest.approx(0.6, abs=0.05)


def test_the_median_and_the_trimmed_mean_ignore_an_outlier():
    uploads, weights = [make_vector(value) for value in (0, 1, 2, 6, 1000)], np.full(5, 0.2)
    assert (median(uploads, weights), trimmed_mean(uploads, weights, 0.1)) == (2, 3)


def test_a_result_gives_the_gain_of_the_best_candidate_and_its_standard_error():
    signalling = pb.TestSignalling(threshold=3, form=pb.RESULT_FORM_LOSSES)
    result = build_test_result(
        signalling, pb.MODEL_TYPE_GLOBAL, make_vector(4, 4), [make_vector(4, 2), make_vector(3, 1)]
    )
    assert (result.global_loss, result.individualized_loss) == (4, 2)
    assert (result.global_above, result.individualized_above) == (True, False)
    assert list(result.candidate_gains) == [0.25, 0.5]
    # The per-row gains are 1 and 3: standard error 1, divided by loss 4.
    assert result.gain_error == pytest.approx(0.25)


def test_gram_matrix_computes_only_the_expected_rows():
    vectors = np.random.default_rng(0).standard_normal((700, 5), np.float32)
    gram, unit_vectors = GramMatrix(list(vectors)), vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    gram.expect_rows([650, 3, 300])
    for index, block_rows in ((650, [650, 3, 300]), (300, [650, 3, 300]), (7, [7])):
        assert_allclose(gram.compute_cosines(index), unit_vectors @ unit_vectors[index], atol=1e-5)
        assert list(gram._block) == block_rows


def test_shifted_sketches_give_the_neighbours_of_rebased_offsets(monkeypatch):
    harness, rng = ServerHarness({"personalization.global_takes": "steps"}), np.random.default_rng(0)
    for first_id in (0, 40):  # the first 40 subnodes keep an older origin
        ids = range(first_id, first_id + 40)
        harness.aggregate(*(harness.make_upload(str(id), rng.normal(first_id / 40, 1, 2)) for id in ids))
    from_sketches = [harness.get_personalized_model(id, 0.0) for id in ("0", "79")]
    harness.server.cache.clear()
    monkeypatch.setattr("cellfed.methods.mixing.MAX_EXACT_SUBNODES", 100)
    assert_allclose(from_sketches, [harness.get_personalized_model(id, 0.0) for id in ("0", "79")], rtol=1e-6)


@pytest.mark.parametrize(("bounds_losses", "expected_index"), [(False, 0), (True, 1)])
def test_bounded_gains_prefer_the_accurate_model_to_the_unconfident_one(bounds_losses, expected_index):
    unconfident, accurate = -np.log([0.45] * 10), -np.log([0.99] * 9 + [1e-6])
    result = build_test_result(
        pb.TestSignalling(), pb.MODEL_TYPE_GLOBAL, -np.log([0.3] * 10), [unconfident, accurate], bounds_losses
    )
    assert np.argmax(result.candidate_gains) == expected_index
