"""The aggregators and attacks on cases that can be checked by hand, and against ByzFL on random inputs."""

import numpy as np
import pytest

from ai_mgmt_node.aggregation.aggregators import build_validating_aggregator, count_tolerated_attackers
from cellfed_core.attacks.kinds import attacks
from cellfed_core.config.schema.federation import Federation

ROBUST_AGGREGATORS = ("median", "trimmed_mean", "krum", "multi_krum", "geometric_median", "centered_clipping")


def aggregate_rows(name, rows, trim_fraction=0.2):
    vectors = list(np.array(rows, float).reshape(len(rows), -1))
    return build_validating_aggregator(name, trim_fraction)(vectors, np.full(len(rows), 1 / len(rows)))


@pytest.mark.parametrize(
    ("name", "rows", "expected"),
    [
        ("trimmed_mean", [0, 1, 2, 6, 1000], [3]),
        # The sums of squared distances to the three nearest others are 59, 41, 29, 101 and about 3e6.
        ("krum", [0, 1, 3, 7, 1000], [3]),
        ("multi_krum", [0, 1, 3, 7, 1000], [2.75]),
        # The point from which the triangle's corners are 120 degrees apart.
        ("geometric_median", [[-1, 0], [1, 0], [0, 1000]], [0, 3**-0.5]),
        # From the median 0 with radius 1, each of three steps is v <- v + (-1 - 2 v + 1 - v + 1) / 5 = 0.4 v + 0.2.
        ("centered_clipping", [-1, 0, 0, 1, 1000], [0.312]),
    ],
)
def test_aggregator_matches_a_case_computed_by_hand(name, rows, expected):
    assert aggregate_rows(name, rows) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("count", "fraction", "expected"), [(15, 0.2, 3), (10, 0.25, 3), (10, 0.5, 4), (2, 0.4, 0)])
def test_the_attacker_count_is_rounded_up_and_stays_a_minority(count, fraction, expected):
    assert count_tolerated_attackers(count, fraction) == expected


@pytest.mark.parametrize("name", ROBUST_AGGREGATORS)
def test_aggregator_tolerates_two_fifths_of_huge_vectors_by_default(name):
    honest = 100 + np.random.default_rng(0).normal(0, 1e-3, (12, 30))
    result = aggregate_rows(name, [*honest, *np.full((8, 30), 1e18)], Federation().trim_fraction)
    assert np.abs(result - 100).max() < 1e-2


@pytest.mark.parametrize("name", ROBUST_AGGREGATORS)
@pytest.mark.parametrize("count", [1, 2, 5])
def test_aggregator_returns_the_common_value_of_equal_vectors(name, count):
    assert aggregate_rows(name, [[1, 2]] * count).tolist() == [1, 2]


@pytest.mark.parametrize(
    ("kind", "expected"), [("sign_flip", [-2, -4]), ("ipm", [-4, -8]), ("alie", [3.5, 7]), ("label_flip", [9, 9])]
)
def test_attack_matches_a_case_computed_by_hand(kind, expected):
    honest = np.array([[1.0, 2], [2, 4], [3, 6]])  # means 2 and 4, standard deviations 1 and 2
    assert attacks[kind](np.array([9.0, 9]), honest, None).tolist() == expected


def test_the_gaussian_attack_has_the_standard_deviation_of_its_scale():
    noise = attacks["gaussian"](np.ones(40_000), None, np.random.default_rng(0), scale=3)
    assert (noise.mean(), noise.std()) == pytest.approx((0, 3), abs=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
def test_aggregators_and_attacks_agree_with_byzfl(seed):
    byzfl = pytest.importorskip("byzfl")
    rng = np.random.default_rng(seed)
    rows = rng.normal(size=(count := int(rng.integers(5, 30)), 40)) * rng.lognormal(size=(count, 1))
    attacker_count, centre = int(rng.integers((count + 1) // 2)), np.median(rows, axis=0)
    radius = float(np.median(np.linalg.norm(rows - centre, axis=1)))
    references = {
        "mean": byzfl.Average(),
        "median": byzfl.Median(),
        "trimmed_mean": byzfl.TrMean(attacker_count),
        "krum": byzfl.Krum(attacker_count),
        "multi_krum": byzfl.MultiKrum(attacker_count),
        "geometric_median": byzfl.GeometricMedian(nu=1e-9, T=2000),
        "centered_clipping": byzfl.CenteredClipping(L=3, tau=radius),
    }
    references["centered_clipping"].m = centre  # its constructor rejects every initial centre
    for name, reference in references.items():
        tolerance = 1e-5 if name == "geometric_median" else 1e-12
        assert aggregate_rows(name, rows, attacker_count / count) == pytest.approx(reference(rows), abs=tolerance), name
    references = {
        "sign_flip": byzfl.SignFlipping(),
        "ipm": byzfl.InnerProductManipulation(),
        "alie": byzfl.ALittleIsEnough(),
    }
    for kind, reference in references.items():
        assert attacks[kind](rows[0], rows, rng) == pytest.approx(reference(rows), abs=1e-12), kind
    np.random.seed(seed)
    assert attacks["gaussian"](rows[0], rows, np.random.RandomState(seed)) == pytest.approx(byzfl.Gaussian()(rows))
