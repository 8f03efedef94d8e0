"""Per-beam powers from a user's columns, for the `beam` task's power gap."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cellfed_core.config.schema.data import Data
from cellfed_core.data.readers.values import Columns, Origin, validate_targets
from cellfed_core.errors import CellfedError


def compute_beam_gains_db(columns: Columns, settings: Data, origin: Origin) -> NDArray[np.float64]:
    """Return the beam powers in `columns` in dB, shape (rows, beams). `origin` locates errors."""
    powers = validate_targets(columns, origin, missing_message="the beam's power is missing")
    unit = settings.beam_unit or ("dB" if powers.min() < 0 else "linear" if np.median(powers) < 1 else None)
    if unit is None:
        raise CellfedError(f'{origin.path}: the beams\' powers could be either; set data.beam_unit to "dB" or "linear"')
    if unit == "dB":
        return powers
    if powers.min() < 0 or not powers.any():
        raise CellfedError(f'{origin.path}: data.beam_unit is "linear", but the powers are not positive')
    # A power of 0 was below the measurement threshold.
    return np.asarray(10 * np.log10(np.maximum(powers, powers[powers > 0].min())))


def label_best_beams(
    gains_db: NDArray[Any], labels: NDArray[np.str_] | None, origin: Origin
) -> tuple[NDArray[np.str_], NDArray[Any]]:
    """Return the labels and `gains_db`, padded so that a label is its column index.

    If `labels` is None, each row's label is its strongest beam.
    """
    strongest = gains_db.argmax(axis=1)
    if labels is None:
        return strongest.astype(str).astype("U7"), gains_db
    if np.strings.isdecimal(labels).all():
        for first_label in (0, 1):
            beam_indices = labels.astype(int) - first_label
            match_rate = np.mean(beam_indices == strongest)
            if match_rate > 0.5 and 0 <= beam_indices.min() <= beam_indices.max() < gains_db.shape[1]:
                return labels, np.pad(gains_db, ((0, 0), (first_label, 0)), constant_values=gains_db.min())
    raise CellfedError(
        f"{origin.path}: the labels do not number the strongest of data.beam_powers, counting from 0 or from 1; "
        "leave data.targets out to learn the strongest beam"
    )
