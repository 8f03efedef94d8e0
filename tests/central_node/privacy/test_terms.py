"""The arithmetic of private sums, without any node."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cellfed_core.errors import CellfedError
from cellfed_core.privacy import name_terms, secure_random, shamir, statistics, word_encoding
from cellfed_core.privacy.masking_session import MaskingSession
from cellfed_core.privacy.ring import Ring, compute_share_count
from cellfed_core.privacy.statistics import Moments
from cellfed_core.privacy.updates import ClippedUpdate, UpdateSections, WeightedUpdate, encode_bounded_term
from cellfed_core.protocol import pb
from cellfed_core.protocol.framing import ProtocolError
from cellfed_core.protocol.layout import PartLayout

TENSORS = [
    pb.TensorSpec(name="weight", dtype="float32", shape=[3]),
    pb.TensorSpec(name="running_var", dtype="float32", shape=[2], buffer=True),
    pb.TensorSpec(name="batches", dtype="int64", shape=[], buffer=True),
]
SECTIONS = UpdateSections({pb.PART_WHOLE: PartLayout(pb.TensorList(tensors=TENSORS))})


def sum_terms(terms):
    return np.sum(list(terms), axis=0, dtype=np.uint32)


def test_any_majority_of_shares_gives_the_secret_and_fewer_do_not():
    secret = b"\xff\xff" + bytes(range(30))
    shares = shamir.split_secret(secret, 7)
    for count in (3, 4):
        for indices in itertools.combinations(range(7), count):
            assert (shamir.recover_secret({index: shares[index] for index in indices}) == secret) == (count == 4)


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.integers(-(2**70), 2**70), min_size=1, max_size=200))
def test_wide_integers_add_up_exactly(integers):
    assert word_encoding.decode_wide_integers(
        sum_terms(word_encoding.encode_wide_integers([item], 5) for item in integers), 5
    ) == [sum(integers)]


def test_buffers_of_any_scale_are_averaged_and_an_excessive_change_is_reported():
    updates = np.array([[1, -100, 1e-4, 3e9, 1e-6, 20], [3, 100, 3e-4, -1e9, 3e-6, 40]])
    codec = WeightedUpdate(
        SECTIONS, pb.FixedPointFormat(exponents=[7], words_per_value=2, digit_bits=30, max_change=128)
    )
    mean, _ = codec.decode_sum(sum_terms(map(codec.encode_term, updates, (0.1, 0.3))))
    np.testing.assert_allclose(mean, (updates[0] + 3 * updates[1]) / 4, rtol=1e-9)
    with pytest.raises(CellfedError, match="an oversized update: a change of 200"):
        codec.encode_term(np.array([200.0, 0, 0, 0, 0, 0]), 0.5)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.floats(), min_size=1, max_size=30), st.floats(1e-5, 1))
def test_term_norm_never_exceeds_its_weight(vector, share):
    with np.errstate(all="ignore"):
        assert np.linalg.norm(word_encoding.decode_values(encode_bounded_term(np.array(vector), share))) <= share


def test_weights_and_buffers_are_clipped_separately_and_counters_are_unchanged():
    codec, clip_norms = ClippedUpdate(SECTIONS), [1.0, 100.0]
    vector = codec.build_clipped_vector(np.array([3.0, 0, 4, 6, 8, 20]), clip_norms)
    update, votes = codec.decode_update_and_votes(vector, clip_norms)
    np.testing.assert_allclose(update, [0.6, 0, 0.8, 6, 8, 0])
    np.testing.assert_allclose(votes, [1, -1])
    assert np.linalg.norm(codec.build_clipped_vector(np.full(6, 1e6), clip_norms)) == pytest.approx(1)


def test_the_noise_is_standard_normal():
    from scipy.stats import kstest

    assert kstest(secure_random.draw_normal(200_000), "norm").pvalue > 1e-7


def test_the_sum_of_names_gives_each_with_its_weight():
    name_lists = [["a", "b", "c", "d"], ["a"], ["a", "é" * 40, "x", "y"], [f"n{index}" for index in range(256)]]
    weights = name_terms.decode_name_weights(sum_terms(name_terms.encode_names(item, 1.0) for item in name_lists))
    assert weights == dict.fromkeys(name_lists[3], 1 / 16) | dict.fromkeys(name_lists[0] + name_lists[2], 0.5) | {
        "a": 2.0
    }
    with pytest.raises(CellfedError, match="list the classes"):
        name_terms.decode_name_weights(
            sum_terms(name_terms.encode_names([f"{k} {n}" for n in range(500)], 1.0) for k in "ab")
        )


def test_summed_moments_keep_metre_precision_at_large_offsets():
    rng, group = np.random.default_rng(0), pb.ColumnEstimate(units=[0, 1])
    tables = [rng.normal([4_864_900 + index, 0], [0.5, 1e-9], (rows, 2)) for index, rows in enumerate((5, 50, 500))]
    terms = (statistics.encode_moments([Moments(item.mean(0), item.var(0))], len(item)) for item in tables)
    ((means, variances),) = statistics.decode_pooled_moments(sum_terms(terms), [group])
    np.testing.assert_allclose([means, variances], [np.vstack(tables).mean(0), np.vstack(tables).var(0)], rtol=1e-8)


def test_noisy_statistics_find_columns_of_any_offset_and_scale():
    rng, count, multiplier = np.random.default_rng(0), 1000, 4.65
    centres, scales = np.array([4_864_900, -90, 0, 3e-7]), np.array([80, 12, 1e6, 1e-8])
    local_moments = [Moments(centres + 0.5 * scales * rng.standard_normal(4), 0.75 * scales**2) for _ in range(count)]
    column_groups = [pb.ColumnEstimate(units=range(4), centres=[0] * 4, radii=[0] * 4)]

    def compute_noisy_mean(build_vector):
        vectors = np.array([build_vector([item], column_groups) for item in local_moments])
        assert np.linalg.norm(vectors, axis=1).max() <= 1 + 1e-12
        return vectors.mean(0) + multiplier / count * rng.standard_normal(vectors.shape[1]), multiplier / count

    for _ in range(3):
        statistics.update_radii(*compute_noisy_mean(statistics.build_radius_votes), column_groups)
        ((means, variances),) = statistics.update_means(
            *compute_noisy_mean(statistics.build_mean_vector), column_groups
        )
    assert np.abs((means - centres) / scales).max() < 0.2
    assert np.abs(np.log2(np.sqrt(variances) / scales)).max() < 1


@pytest.mark.parametrize("count", [3, 16, 32, 70, 1000])
def test_a_ring_survives_seven_dropouts_or_a_tenth(count):
    ring, rng = Ring(count), np.random.default_rng(0)
    dropout_count = min(max(7, count // 10), count // 3 if count > 3 else 0)
    assert all(
        index in ring.get_share_holders(holder)
        for index in range(count)
        for holder in ring.get_share_holders(index)[:2]
    )
    patterns = [rng.permutation(count)[dropout_count:].tolist() for _ in range(20)] + [
        range(min(dropout_count, 7), count)
    ]
    assert all(ring.can_unmask(set(survivors), range(count)) for survivors in patterns)
    assert compute_share_count(count) <= max(15, 9 * math.log2(count))


def test_partitioned_ring_is_not_unmasked():
    ring = Ring(200)
    survivors = set(range(200)) - set(range(ring.share_count // 2)) - set(range(100, 100 + ring.share_count // 2))
    assert not ring.can_unmask(survivors, range(200))
    assert not ring.can_unmask(survivors, participants=())


def set_up_neighbours(count):
    maskings = [MaskingSession() for _ in range(count)]
    keys = {index: item.keys for index, item in enumerate(maskings)}
    sealed = [
        item.create_shares(pb.NeighbourKeys(place=index, keys=keys)).sealed for index, item in enumerate(maskings)
    ]
    return maskings[0], pb.NeighbourShares(sealed={index: sealed[index][0] for index in range(1, count)})


def test_subnode_masks_and_unmasks_once_and_rejects_too_few_survivors():
    masking, shares = set_up_neighbours(7)
    masking.store_shares(shares)
    masking.apply_masks(np.zeros(4, np.uint32))
    with pytest.raises(ProtocolError, match="out of order"):
        masking.apply_masks(np.zeros(4, np.uint32))
    with pytest.raises(ProtocolError, match="too few"):
        masking.reveal_shares(pb.UnmaskRequest(survivors=[0, 1, 2, 50]))
    with pytest.raises(ProtocolError, match="out of order"):
        masking.reveal_shares(pb.UnmaskRequest(survivors=range(7)))


def test_tampered_share_is_detected():
    masking, shares = set_up_neighbours(3)
    shares.sealed[1] = shares.sealed[2]
    with pytest.raises(CellfedError, match="modified in transit"):
        masking.store_shares(shares)
