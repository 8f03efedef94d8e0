"""Compare each data generator with an independent computation of its documented model."""

import importlib.util

import numpy as np
import pytest

from cellfed_core.config.schema.data import Data
from cellfed_core.data.sources import open_source
from cellfed_core.errors import CellfedError
from tests.requirements import skip_unless

SPEED_OF_LIGHT_M_PER_S = 299_792_458
NON_DEFAULT_ENVIRONMENTS = {
    "positioning": "workshop",
    "beam": "trees",
    "los": "factory",
    "channel": "hills",
    "clusters": "b",
}


def generate_rows(source, environment="", subnode="ue-001", seed=0, rows=4000, **generator_settings):
    settings = Data(source=source, generated={"rows": rows, **generator_settings}, test_share=0, validation_share=0)
    return open_source(settings, seed).load(subnode, environment).training


def convert_to_complex(pairs):
    return pairs[:, ::2] + 1j * pairs[:, 1::2]


@pytest.mark.parametrize("source", NON_DEFAULT_ENVIRONMENTS)
def test_rows_depend_only_on_the_seed_and_the_id(source):
    first, repeated, *variants = (
        generate_rows(source, rows=5, **overrides).features.tolist()
        for overrides in ({}, {}, {"seed": 1}, {"subnode": "newcomer"})
    )
    assert first == repeated not in variants


@pytest.mark.parametrize("source", ["positioning", "los", "channel"])
def test_heterogeneity_scales_the_difference_between_environments(source):
    def compute_gram_distance(heterogeneity):
        default_features, alternative_features = (
            generate_rows(source, environment, heterogeneity=heterogeneity).features
            for environment in ("", NON_DEFAULT_ENVIRONMENTS[source])
        )
        return np.linalg.norm(default_features.T @ default_features - alternative_features.T @ alternative_features)

    assert 2 * compute_gram_distance(0) < compute_gram_distance(1)


def test_unknown_environment_error_suggests_a_name():
    with pytest.raises(CellfedError, match="did you mean 'workshop'"):
        generate_rows("positioning", "workshops")


def test_positioning_is_a_direct_path_and_four_mirror_images():
    rows = generate_rows("positioning", rows=20, snr_db=100)
    for (x, y), magnitudes in zip(rows.targets, rows.features, strict=True):
        response = np.zeros(12, dtype=complex)
        for image_x, image_y, factor in [(2, 2, 1), (-2, 2, -0.4), (58, 2, -0.4), (2, -2, -0.4), (2, 38, -0.4)]:
            length_m = np.linalg.norm([x - image_x, y - image_y, 3])
            delay_s = length_m / SPEED_OF_LIGHT_M_PER_S
            pulse = np.sinc(np.arange(12) - 50e6 * delay_s)
            response += factor * 10 / length_m * np.exp(-2j * np.pi * 3.5e9 * delay_s) * pulse
        assert magnitudes[:12] == pytest.approx(abs(response), abs=1e-4)


def compute_sine_offset(rows):
    """Return the direction sine of the best narrow beam minus that of the strongest wide beam, per row."""
    return (rows.targets.astype(int) - 16) / 16 - (rows.features.argmax(axis=1) - 4) / 4


def test_the_best_narrow_beam_lies_within_the_strongest_wide_one():
    rows = generate_rows("beam")
    assert rows.side.argmax(axis=1).tolist() == rows.targets.astype(int).tolist()
    assert np.mean(abs(compute_sine_offset(rows)) <= 1 / 8) > 0.9


def test_best_beam_in_trees_environment_is_mostly_the_mirrored_reflection():
    rows = generate_rows("beam", "trees")
    direct_sine = (rows.features.argmax(axis=1) - 4) / 4
    assert np.mean(abs(compute_sine_offset(rows) + 2 * direct_sine) <= 1 / 8) > 0.8


def test_misalignment_shifts_the_sine_by_the_angle_between_the_arrays():
    mean_cosine = np.sin(np.pi / 3) / (np.pi / 3)
    sine_offsets = compute_sine_offset(generate_rows("beam", "misaligned"))
    assert sine_offsets[abs(sine_offsets) < 0.5].mean() == pytest.approx(
        -np.sin(np.radians(10)) * mean_cosine, abs=0.02
    )


def test_impulse_responses_have_unit_power_and_decay_sooner_with_a_line_of_sight():
    rows = generate_rows("los", snr_db=100)
    power, is_los = rows.features**2, rows.targets == "los"
    assert power.sum(axis=1) == pytest.approx(1, abs=1e-3)
    assert is_los.mean() == pytest.approx(0.5, abs=0.03)
    assert np.mean(power[is_los].argmax(axis=1) <= 3) > 0.9
    for row_mask, decay_ns in ((is_los, 25), (~is_los, 45)):
        slope = np.polyfit(10 * np.arange(8, 24), np.log(power[row_mask, 8:24]).mean(axis=0), 1)[0]
        assert -1 / slope == pytest.approx(decay_ns, rel=0.06)


@pytest.mark.parametrize(
    ("environment", "spread_ns", "arrival_ns"), [("street", 100, 0), ("hills", 300, 0), ("repeater", 60, 600)]
)
def test_frequency_correlation_is_the_transform_of_the_delay_profile(environment, spread_ns, arrival_ns):
    response = convert_to_complex(generate_rows("channel", environment).targets)
    omega = 2 * np.pi * 120e3 * np.arange(24)
    expected = np.exp(-1e-9j * omega * arrival_ns) / (1 + 1e-9j * omega * spread_ns)
    assert np.mean(response * response[:, :1].conj(), axis=0) == pytest.approx(expected, abs=0.06)


def test_pilots_have_the_configured_snr_and_least_squares_interpolates_them():
    rows = generate_rows("channel", snr_db=10)
    pilots, estimate = convert_to_complex(rows.features), convert_to_complex(rows.side)
    assert np.mean(abs(pilots - convert_to_complex(rows.targets)[:, 1::3]) ** 2) == pytest.approx(0.1, rel=0.03)
    assert np.allclose(estimate[:, 2], (2 * pilots[:, 0] + pilots[:, 1]) / 3, atol=1e-5)


@pytest.mark.slow
def test_tr38901_channels_have_unit_power_and_are_deterministic():
    skip_unless(importlib.util.find_spec("sionna"), "install cellfed[sionna]")
    first, repeated = (generate_rows("channel", channel_model="tr38901").targets for _ in range(2))
    assert np.mean(abs(convert_to_complex(first)) ** 2) == pytest.approx(1, rel=0.05)
    assert np.array_equal(first, repeated)


def test_clusters_repeat_every_third_subnode_and_merge_at_zero_heterogeneity():
    def fit_slopes(subnode_number, **generator_settings):
        rows = generate_rows("clusters", subnode=f"ue-{subnode_number:03}", **generator_settings)
        return np.linalg.lstsq(rows.features, rows.targets - rows.targets.mean())[0]

    assert 4 * np.linalg.norm(fit_slopes(1) - fit_slopes(4)) < np.linalg.norm(fit_slopes(1) - fit_slopes(2))
    assert np.linalg.norm(fit_slopes(1, heterogeneity=0) - fit_slopes(2, heterogeneity=0)) < 0.1
