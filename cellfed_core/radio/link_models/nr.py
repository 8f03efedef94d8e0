"""An NR shared channel with one layer: link adaptation to a BLER target, repetitions, and HARQ with Chase combining."""

import math

import numpy as np

from cellfed_core.config.schema.radio import Radio
from cellfed_core.radio.keyed_random import Floats, Ints
from cellfed_core.radio.link_models.base import MAX_REPETITIONS, Direction, LinkQuality
from cellfed_core.radio.link_models.transport_blocks import MCS_TABLES, compute_transport_block
from cellfed_core.radio.rates import convert_to_decibels

SUBCARRIERS_PER_PRB, DMRS_ELEMENTS_PER_PRB = 12, 12
# The shared channel's symbols by slot type. One downlink symbol is the PDCCH. A special slot has 10 downlink symbols,
# and its remainder is the guard period and sounding.
DATA_SYMBOLS = {"uplink": {"U": 14}, "downlink": {"D": 13, "S": 9}}
# By modulation order, the distance from the Shannon limit at which 10% of the code blocks fail. Fitted to Sionna
# 2.2's LDPC curves in AWGN.
GAPS_DB = {2: 0.7, 4: 1.4, 6: 2.1, 8: 2.5}
# 1 / (1 + exp(LOGISTIC_SCALE z)) is within 0.01 of the Gaussian tail Q(z).
LOGISTIC_SCALE = 1.702


class NrLink:
    """Selects the highest MCS that meets `bler_target`, and repeats the lowest one if none does."""

    upload_retransmissions = 0
    uses_estimates = True

    def __init__(self, settings: Radio, direction: Direction) -> None:
        self._settings = settings
        prb_count, schemes = settings.count_prbs(direction), MCS_TABLES[settings.mcs_table]
        self.bandwidth_hz = prb_count * settings.prb_width_hz
        symbols_by_slot = DATA_SYMBOLS[direction]
        pattern, full_symbols = settings.tdd_pattern or next(iter(symbols_by_slot)), max(symbols_by_slot.values())
        self.duty_cycle = sum(symbols_by_slot.get(slot, 0) for slot in pattern) / (full_symbols * len(pattern))
        elements_per_prb = SUBCARRIERS_PER_PRB * full_symbols - DMRS_ELEMENTS_PER_PRB - settings.overhead_elements
        blocks = [compute_transport_block(scheme, prb_count, elements_per_prb) for scheme in schemes]
        self.block_bits, self._code_block_counts = np.array(blocks, float).T
        self._peak_bps = self.block_bits * 1000 * 2**settings.numerology * self.duty_cycle

        # Small blocks are rounded up and have a relatively large CRC, which can exceed the scheme's nominal rate.
        element_count = prb_count * elements_per_prb
        nominal_bits = np.array([scheme.modulation_order * scheme.code_rate for scheme in schemes])
        bits_per_element = np.maximum(nominal_bits, (self.block_bits + 16) / element_count)
        limit = 2**bits_per_element - 1
        # The waterfall's width follows from the normal approximation at the code block's length.
        dispersion = (1 - (1 + limit) ** -2) * self._code_block_counts / element_count
        self._slope_per_db = LOGISTIC_SCALE / (10 / math.log(10) * np.sqrt(dispersion) * (1 + 1 / limit))
        gaps_db = np.array([GAPS_DB[scheme.modulation_order] for scheme in schemes])
        self._midpoint_db = convert_to_decibels(limit) + gaps_db - math.log(9) / self._slope_per_db
        code_block_target = 1 - (1 - settings.bler_target) ** (1 / self._code_block_counts)
        thresholds_db = self._midpoint_db + np.log(1 / code_block_target - 1) / self._slope_per_db
        self._thresholds = 10 ** (np.minimum.accumulate(thresholds_db[::-1])[::-1] / 10)
        self.outage_bps = float(self._peak_bps[0]) / (MAX_REPETITIONS + 1)

    def compute_quality(self, sinr: Floats, mean_sinr: Floats, estimated_sinr: Floats) -> LinkQuality:
        max_attempts = 1 + self._settings.retransmissions
        # The outer loop corrects an estimate that is too high for HARQ to recover from.
        assumed_sinr = np.minimum(estimated_sinr, max_attempts * sinr)
        mcs = np.maximum(np.searchsorted(self._thresholds, assumed_sinr, side="right") - 1, 0)
        repetitions = np.maximum(np.ceil(self._thresholds[0] / assumed_sinr), 1)
        sinr_db, retransmissions = convert_to_decibels(sinr * repetitions), np.zeros(sinr.shape)
        for attempt_count in range(1, max_attempts):
            retransmissions += self.compute_bler(mcs, sinr_db + 10 * math.log10(attempt_count))
        residual_bler = self.compute_bler(mcs, sinr_db + 10 * math.log10(max_attempts))
        # RLC resends the blocks that HARQ fails to deliver, unless `packet_errors` lets them lose the upload.
        error_rate = residual_bler * self._settings.packet_errors
        attempts = (1 + retransmissions) / (1 - residual_bler + error_rate)
        rate_bps = self._peak_bps[mcs] / (repetitions * attempts)
        return LinkQuality(sinr, rate_bps, error_rate, mcs.astype(float), attempts - 1)

    def compute_bler(self, mcs: Ints, sinr_db: Floats) -> Floats:
        """Return the probability that a transport block with `mcs` fails at the combined `sinr_db`."""
        success = 0.5 + 0.5 * np.tanh(self._slope_per_db[mcs] * (sinr_db - self._midpoint_db[mcs]) / 2)
        return np.asarray(1 - success ** self._code_block_counts[mcs])

    def describe_transmission(self, size: int, mcs: float, harq_retransmissions: float) -> dict[str, int]:
        block_count = math.ceil(8 * size / self.block_bits.item(int(mcs)))
        return {
            "mcs": int(mcs),
            "transport_blocks": block_count,
            "harq_retransmissions": round(block_count * harq_retransmissions),
        }
