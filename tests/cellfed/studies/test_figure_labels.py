"""Tests of the labels and ticks of a study's figures."""

import numpy as np
import pytest
from matplotlib.figure import Figure

from cellfed.cli.study_commands import _parse_labels
from cellfed.studies.figure_labels import FigureLabels
from cellfed.studies.plot import _set_data_ticks
from cellfed_core.errors import CellfedError


def test_default_labels_have_words_and_units():
    labels = FigureLabels()
    assert labels.format_setting("radio.resource_blocks") == "Resource blocks"
    assert labels.format_setting("selection.deadline_s") == "Deadline (s)"
    assert labels.format_series({"selection.policy": "best_channel"}) == "best channel"
    assert labels.format_series({"uplink.form": "a", "downlink.form": "b"}) == "Uplink form: a, Downlink form: b"


def test_custom_labels_replace_settings_and_values():
    labels = FigureLabels(_parse_labels(["radio.resource_blocks=RBs", "best_channel=Max-SNR (k=2)", "typo=x"]))
    assert labels.format_series({"policy": "best_channel", "radio.resource_blocks": "4"}) == "Max-SNR (k=2), RBs: 4"
    assert labels.custom.keys() - labels.used_keys == {"typo"}
    with pytest.raises(CellfedError, match="--label takes NAME=TEXT"):
        _parse_labels(["best_channel"])


@pytest.mark.parametrize(
    ("values", "expected_scale", "expected_texts"),
    [
        ([2, 4, 8, 16], "log", ["2", "4", "8", "16"]),
        ([3, 5, 7], "linear", ["3", "5", "7"]),
        ([0, 0.001, 1], "linear", ["0", "", "1"]),
    ],
)
def test_ticks_are_at_the_swept_values(values, expected_scale, expected_texts):
    axes = Figure().subplots()
    _set_data_ticks(axes, np.array(values, float))
    assert (list(axes.get_xticks()), axes.get_xscale()) == (values, expected_scale)
    assert [label.get_text() for label in axes.get_xticklabels()] == expected_texts
