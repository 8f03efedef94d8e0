"""Update transforms: custom ones with and without `[privacy]`, and quantized private sums."""

import numpy as np
import pytest

import cellfed
from cellfed_core.aggregation.transforms import TRANSFORMS, create_transforms
from cellfed_core.aggregation.transforms.base import SumPlan, Update, UpdateTransform
from cellfed_core.aggregation.transforms.masking import Masking
from cellfed_core.aggregation.transforms.quantization import Quantization, exceeds_bound
from cellfed_core.config import SubnodeSettings
from cellfed_core.coordination.progress import Progress
from cellfed_core.privacy import secure_random
from cellfed_core.privacy.updates import UpdateSections
from cellfed_core.privacy.word_encoding import pack_lanes, unpack_lanes
from cellfed_core.protocol import pb
from cellfed_core.protocol.layout import PartLayout
from tests.cellfed.runtime.commands import run_to_completion
from tests.central_node.privacy.runs import MASKED, SMALL_ECHO, FixedUpdateMethod, load_global_vector
from tests.cluster import read_model_bytes

VALUE_COUNT = 1001
EPSILON = {"privacy.epsilon": 8}
TENSORS = pb.TensorList(tensors=[pb.TensorSpec(name="weight", dtype="float32", shape=[VALUE_COUNT])])
SECTIONS = UpdateSections({pb.PART_WHOLE: PartLayout(TENSORS)})


def prepare_quantizer(compression, term_count, **privacy):
    settings = SubnodeSettings(
        data={"path": "rows.csv", "targets": ["y"]}, uplink={"compression": compression}, privacy=privacy
    )
    (quantizer,) = (transform for transform in create_transforms(settings) if isinstance(transform, Quantization))
    quantizer.prepare_sum(plan := SumPlan(SECTIONS, Progress(update_rms=1.0), None, term_count))
    plan.term.share = 1 / term_count
    return quantizer, plan.term


def quantize_vector(quantizer, term, vector, seed=0):
    with np.errstate(all="ignore"):
        quantizer.apply(update := Update(SECTIONS, vector.copy(), term=term, weight=term.share, seed=seed))
    return update.words


def decode_words(quantizer, term, words):
    quantizer.invert(aggregate := Update(SECTIONS, np.zeros(VALUE_COUNT), words, term))
    return aggregate


@pytest.fixture
def simulate_fixed_updates(monkeypatch):
    monkeypatch.setitem(cellfed.method.entries, "planted", FixedUpdateMethod)
    monkeypatch.setattr(secure_random, "draw_normal", np.zeros)
    defaults = SMALL_ECHO | {"federation.method": "planted", "federation.subnodes": 4, "rounds": 3}
    defaults["model.megabytes"] = 0.02
    return lambda settings, **arguments: cellfed.simulate("echo", set=defaults | settings, **arguments)


@pytest.mark.parametrize("lane_count", [1, 2, 3, 5, 6])
def test_lane_sums_are_exact_at_both_limits(lane_count):
    limit = (2 ** (32 // lane_count - 1) - 1) // 3
    terms = np.random.default_rng(0).choice([-limit, limit], (3, 200))
    total = np.sum([pack_lanes(term, lane_count) for term in terms], axis=0, dtype=np.uint32)
    np.testing.assert_array_equal(unpack_lanes(total, lane_count)[:200], terms.sum(axis=0))


@pytest.mark.parametrize("compression", ["float16", "int8", "qsgd", "sign"])
@pytest.mark.parametrize("term_count", [1, 3, 15, 1000, 65_536])
def test_sensitivity_bound_holds_for_adversarial_vectors(compression, term_count):
    quantizer, term = prepare_quantizer(compression, term_count, epsilon=1)
    format, rng = term.quantization, np.random.default_rng(0)
    # Vectors whose rotation is one spike, or lies halfway between two levels everywhere.
    spike, flat = (
        decode_words(quantizer, term, pack_lanes(integers, format.lane_count)).vector
        for integers in (np.eye(VALUE_COUNT)[0], np.ones(VALUE_COUNT))
    )
    directions = [spike, flat, np.eye(VALUE_COUNT)[0], np.ones(VALUE_COUNT), rng.standard_cauchy(VALUE_COUNT)]
    vectors = [size * vector / np.linalg.norm(vector) for vector in directions for size in (1, 1e300)]
    for seed, vector in enumerate([*vectors, flat * term_count / 2, spike * np.nan, np.full(VALUE_COUNT, np.inf)]):
        words = quantize_vector(quantizer, term, vector, seed)
        decoded = decode_words(quantizer, term, words).vector
        assert np.linalg.norm(decoded) <= term.share * format.sensitivity and not exceeds_bound(words, term)
        # The worst-case sum overflows no lane, so one term changes the decoded sum by exactly its own value.
        total = decode_words(quantizer, term, words * np.uint32(term_count)).vector
        np.testing.assert_allclose(total, term_count * decoded, atol=1e-9)
    level = np.ceil(term.share * format.max_level)
    assert exceeds_bound(pack_lanes(np.full(VALUE_COUNT, level), format.lane_count), term)


@pytest.mark.parametrize("privacy", [{"epsilon": 1}, {"secure_aggregation": True}])
def test_rounding_is_unbiased(privacy):
    quantizer, term = prepare_quantizer("sign", 15, **privacy)
    vector = np.random.default_rng(0).standard_t(2, VALUE_COUNT)
    vector *= (1 if "epsilon" in privacy else VALUE_COUNT**0.5) / np.linalg.norm(vector)
    terms = [quantize_vector(quantizer, term, vector, seed) for seed in range(300)]
    mean = 15 * np.mean([decode_words(quantizer, term, words).vector for words in terms], axis=0)
    assert mean @ vector / (vector @ vector) == pytest.approx(1, abs=0.02)
    assert np.linalg.norm(mean - vector) < 0.12 * np.linalg.norm(vector)


def test_masked_sum_outside_the_range_is_discarded_and_the_range_adapts():
    quantizer, term = prepare_quantizer("int8", 3, secure_aggregation=True)
    words = quantize_vector(quantizer, term, np.full(VALUE_COUNT, 50.0)) * np.uint32(3)
    assert "outside the quantizer's range" in decode_words(quantizer, term, words).discard_reason
    assert quantizer.plan.progress.update_rms == pytest.approx(50)


@pytest.mark.parametrize("privacy", [MASKED, MASKED | EPSILON])
def test_masked_sum_equals_the_plain_sum_of_the_quantized_terms(simulate_fixed_updates, monkeypatch, privacy):
    terms, totals, apply, invert = [], [], Masking.apply, Masking.invert
    monkeypatch.setattr(Masking, "apply", lambda self, update: (terms.append(update.words.copy()), apply(self, update)))
    monkeypatch.setattr(Masking, "invert", lambda self, total: (totals.append(total.words.copy()), invert(self, total)))
    exact = load_global_vector(simulate_fixed_updates(privacy))
    exact_size = len(terms[-1])
    quantized = load_global_vector(simulate_fixed_updates(privacy | {"uplink.compression": "int8"}))
    np.testing.assert_array_equal(totals[-1], np.sum(terms[-4:], axis=0, dtype=np.uint32))
    assert len(terms[-1]) <= exact_size * (0.51 if "privacy.epsilon" in privacy else 0.33)
    assert 0 < np.abs(quantized - exact).max() < 1e-4


def test_quantized_masked_run_resumes_bit_identically(simulate_fixed_updates):
    settings = MASKED | {"uplink.compression": "qsgd"}
    resumed = simulate_fixed_updates(settings, out=simulate_fixed_updates(settings | {"rounds": 2}).path, resume=True)
    np.testing.assert_array_equal(load_global_vector(resumed), load_global_vector(simulate_fixed_updates(settings)))


@pytest.mark.slow
def test_quantized_masked_run_on_real_processes_gives_the_simulations_models(tmp_path):
    settings = {"uplink.compression": "int8", "rounds": 3, "federation.subnodes": 4, "federation.method": "fedavg"}
    run_to_completion(tmp_path / "run", settings | {"privacy.secure_aggregation": "true"}, scenario="los")
    assert read_model_bytes(tmp_path / "run") == read_model_bytes(cellfed.simulate("los", set=settings | MASKED).path)


class Scaling(UpdateTransform):
    def get_enabling_setting(self):
        return "scaling"

    def apply(self, update):
        update.values *= 0.25

    def invert(self, aggregate):
        aggregate.values /= 0.25


class Zeroing(Scaling):
    def apply(self, update):
        update.values *= 0


@pytest.mark.parametrize(
    "settings",
    [
        {},
        MASKED,
        pytest.param(EPSILON, marks=pytest.mark.thorough),
        pytest.param({"federation.central_nodes": 2}, marks=pytest.mark.thorough),
        pytest.param(MASKED | {"federation.central_nodes": 2}, marks=pytest.mark.thorough),
    ],
)
def test_custom_transform_needs_only_an_entry_in_the_list(simulate_fixed_updates, monkeypatch, settings):
    models = []
    for transforms in ([], [Scaling], [Zeroing]):
        monkeypatch.setattr("cellfed_core.aggregation.transforms.TRANSFORMS", transforms + TRANSFORMS)
        models.append(load_global_vector(simulate_fixed_updates(settings | {"rounds": 1})))
    np.testing.assert_allclose(models[1], models[0], atol=2e-6)
    assert np.abs(models[2] - models[0]).max() > 1e-3
