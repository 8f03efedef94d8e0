"""The share count and threshold of masked sums, against SciPy's hypergeometric distribution and by simulation."""

import math

import numpy as np
import pytest
from scipy.stats import hypergeom

from cellfed_core.privacy import shamir
from cellfed_core.privacy.masking_session import MaskingSession
from cellfed_core.privacy.ring import Ring
from cellfed_core.protocol import pb
from cellfed_core.protocol.framing import ProtocolError
from tests.central_node.privacy.runs import MASKED, SMALL_ECHO, RecordingCluster, load_global_vector


def meets_bounds(count, share_count, threshold):
    degree = share_count - 1
    isolation = count * hypergeom.sf(threshold - 2, count - 1, count // 3, degree)
    partition = math.comb(count, 2) * hypergeom.pmf(degree, count, 2 * (count // 3), degree)
    failure = count * hypergeom.sf(share_count - threshold, count, count // 10, share_count)
    return isolation + partition <= 1e-6 and failure <= 1e-4 and share_count / 2 < threshold <= share_count - 7


@pytest.mark.parametrize("count", [21, 22, 32, 50, 100, 333, 1000, 20_000])
def test_the_share_count_is_the_smallest_that_meets_the_collusion_and_dropout_bounds(count):
    ring = Ring(count)
    assert meets_bounds(count, ring.share_count, ring.threshold)
    assert not any(meets_bounds(count, ring.share_count - 2, threshold) for threshold in range(ring.share_count))


@pytest.mark.parametrize("count", range(3, 40))
def test_a_small_ring_tolerates_the_stated_dropouts_and_resists_a_colluding_third(count):
    ring, dropout_count = Ring(count), min(7, count // 3, count - 3)
    assert ring.can_unmask(range(dropout_count, count), range(count))
    assert ring.share_count < count or count // 3 < ring.threshold


def test_a_colluding_third_of_1000_subnodes_recovers_no_secret():
    ring, rng = Ring(1000), np.random.default_rng(0)
    holders = np.array([ring.get_share_holders(index) for index in range(1000)])
    for _ in range(200):
        is_colluder = rng.permutation(1000) < 333
        assert is_colluder[holders[~is_colluder]].sum(axis=1).max() < ring.threshold - 1


def test_a_subnode_applies_the_requested_threshold_but_at_least_a_majority():
    def can_recover(requested_threshold, share_count):
        maskings = [MaskingSession() for _ in range(9)]
        keys = {index: masking.keys for index, masking in enumerate(maskings)}
        sealed = [
            masking.create_shares(pb.NeighbourKeys(place=index, keys=keys, threshold=requested_threshold)).sealed
            for index, masking in enumerate(maskings)
        ]
        shares = {}
        for index, masking in enumerate(maskings):
            masking.store_shares(
                pb.NeighbourShares(sealed={peer: sealed[peer][index] for peer in keys if peer != index})
            )
            masking.apply_masks(np.zeros(1, np.uint32))
            shares[index] = masking.reveal_shares(pb.UnmaskRequest(survivors=keys)).shares[0]
        return shamir.recover_secret({index: shares[index] for index in range(share_count)}) == shamir.recover_secret(
            shares
        )

    assert can_recover(7, 7) and not can_recover(7, 6)
    assert can_recover(1, 5) and not can_recover(1, 4)
    with pytest.raises(ProtocolError, match="threshold=10 exceeds the 9 share holders"):
        can_recover(10, 9)


def test_a_sum_with_a_threshold_above_the_majority_survives_dropouts(tmp_path, fixed_update_settings):
    def should_drop(subnode, message):
        return isinstance(message.body, pb.LocalModelUpload) and subnode < "ue-008"

    ring, settings = Ring(60), SMALL_ECHO | fixed_update_settings | {"federation.subnodes": 60}
    assert ring.threshold > ring.share_count // 2 + 1
    masked = RecordingCluster(tmp_path / "masked", "echo", settings | MASKED, should_drop=should_drop).run()
    plain = RecordingCluster(tmp_path / "plain", "echo", settings, should_drop=should_drop).run()
    assert [event["fields"]["dropped"] for event in masked.trace("Unmasking")] == [7]
    np.testing.assert_allclose(load_global_vector(masked), load_global_vector(plain), atol=1e-4)
