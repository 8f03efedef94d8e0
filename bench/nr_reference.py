"""Compares the NR link model and the calibration layouts with Sionna: the tables of docs/radio-results.md.

python bench/nr_reference.py [blocks] [throughput] [calibration]    needs cellfed[sionna]
"""

import itertools
import sys

import numpy as np
import torch
from sionna import sys as sionna_sys
from sionna.phy import config
from sionna.phy.channel import tr38901
from sionna.phy.nr.utils import calculate_tb_size, decode_mcs_index

from cellfed_core.config.schema.radio import Radio
from cellfed_core.radio.keyed_random import Floats
from cellfed_core.radio.link_models.nr import NrLink
from cellfed_core.radio.link_models.transport_blocks import MCS_TABLES, compute_transport_block
from cellfed_core.radio.network import RadioNetwork

PERCENTILES = (5, 50, 95)
DROP_COUNT, SUBNODES_PER_SECTOR = 40, 2


def compare_blocks() -> None:
    """Count the transport block sizes that differ, over every MCS, number of PRBs and three overheads."""
    case_count = mismatch_count = 0
    for (table, schemes), element_count in itertools.product(MCS_TABLES.items(), (156, 144, 96)):
        mcs, prb_counts = torch.cartesian_prod(torch.arange(len(schemes)), torch.arange(1, 276)).T
        orders, rates = decode_mcs_index(mcs, table_index=table, is_pusch=False)
        coded_bits = orders * prb_counts * element_count
        expected = calculate_tb_size(orders, rates, num_coded_bits=coded_bits, return_cw_length=False)[0]
        for index, prb_count, bits in zip(mcs.tolist(), prb_counts.tolist(), expected.tolist(), strict=True):
            case_count += 1
            mismatch_count += compute_transport_block(schemes[index], prb_count, element_count).bits != bits
    print(f"{mismatch_count} of {case_count} transport block sizes differ")


def compare_throughput() -> None:
    """Compare the uplink rate with the mean that Sionna's inner loop delivers at a BLER target of 10%."""
    sinr = 10 ** (np.arange(31) / 10)
    abstraction = sionna_sys.PHYAbstraction()
    adaptation = sionna_sys.InnerLoopLinkAdaptation(abstraction, bler_target=0.1)
    print("| MCS table | PRBs | mean difference | largest | SINRs beyond 10%, dB |")
    for table, prb_count in itertools.product((1, 2), (5, 25, 106)):
        # Only Sionna's PDSCH curves cover these tables without transform precoding.
        arguments = {"mcs_table_index": table, "mcs_category": 1, "sinr_eff": torch.tensor(sinr)}
        arguments["num_allocated_re"] = torch.full(sinr.shape, 156 * prb_count)
        mcs = adaptation(**arguments)
        orders, rates = decode_mcs_index(mcs, table_index=table, is_pusch=False)
        bits = calculate_tb_size(orders, rates, num_coded_bits=orders * 156 * prb_count, return_cw_length=False)[0]
        expected_bps = (1000 * bits * (1 - abstraction(mcs, **arguments)[3])).numpy()
        link = NrLink(Radio(link_model="nr", mcs_table=table, bandwidth_hz=180e3 * prb_count), "uplink")
        difference = link.compute_quality(sinr, sinr, sinr).rate_bps / expected_bps - 1
        outliers = {index: f"{difference[index]:+.0%}" for index in np.flatnonzero(abs(difference) > 0.1).tolist()}
        print(f"| {table} | {prb_count} | {abs(difference).mean():.1%} | {abs(difference).max():.1%} | {outliers} |")


def sample_sionna_loss_db(environment: str, penetration: str) -> Floats:
    """Return Sionna's coupling loss, with a row per subnode and a column per sector."""
    element = tr38901.PanelArray(1, 1, "single", "V", "38.901", carrier_frequency=6e9)
    column = tr38901.PanelArray(10, 1, "single", "V", "38.901", carrier_frequency=6e9)
    scenario_type = {"uma": tr38901.UMaScenario, "umi": tr38901.UMiScenario}[environment]
    scenario = scenario_type(6e9, penetration, element, column, "downlink")
    topology = sionna_sys.gen_tr38901_multicell_topology(environment, DROP_COUNT // 2, SUBNODES_PER_SECTOR, 6e9)
    scenario.set_topology(*topology)
    generator = tr38901.LSPGenerator(scenario)
    generator.topology_updated_callback()
    parameters = generator()
    zenith = torch.deg2rad(scenario.los_zod)
    azimuth = (torch.deg2rad(scenario.los_aod) - topology[3][..., :1] + np.pi) % (2 * np.pi) - np.pi
    element_gain = sum(field**2 for field in column.ant_pol1.field(zenith, azimuth))
    phases = (
        2 * np.pi * column.ant_pos[:, 2] / (299_792_458 / 6e9) * (zenith.cos()[..., None] - np.cos(np.radians(102)))
    )
    array_gain = torch.exp(1j * phases).sum(-1).abs() ** 2 / 10
    loss_db = parameters.pathloss - 10 * torch.log10(parameters.sf * element_gain * array_gain)
    return np.asarray(loss_db.transpose(1, 2).reshape(-1, 57).numpy(), float)


def compare_calibration() -> None:
    """Compare the percentiles of the serving cell's coupling loss and of the downlink SINR without fading."""
    config.seed = 0
    ids = [f"ue{index}" for index in range(57 * SUBNODES_PER_SECTOR)]
    print("| preset | quantity | cellfed: 5%, 50%, 95% | Sionna |")
    for environment in ("uma", "umi"):
        settings = Radio.model_validate({"preset": f"{environment}_calibration"})
        power_dbm, noise_dbm = settings.central_power_dbm, -174 + 10 * np.log10(20e6) + 9
        drops = [power_dbm - RadioNetwork(settings, seed).compute_received_dbm(ids, 0) for seed in range(DROP_COUNT)]
        rows: dict[str, list[str]] = {"coupling loss": [], "geometry": []}
        for losses_db in (drops, [sample_sionna_loss_db(environment, model) for model in ("low", "high")]):
            snr = 10 ** ((power_dbm - np.concatenate(losses_db) - noise_dbm) / 10)
            geometry_db = 10 * np.log10(snr.max(axis=1) / (snr.sum(axis=1) - snr.max(axis=1) + 1))
            for name, values in zip(rows, (np.concatenate(losses_db).min(axis=1), geometry_db), strict=True):
                rows[name].append(", ".join(f"{value:.1f}" for value in np.percentile(values, PERCENTILES)))
        for name, columns in rows.items():
            print(f"| `{settings.preset}` | {name}, dB | {' | '.join(columns)} |")


if __name__ == "__main__":
    comparisons = {"blocks": compare_blocks, "throughput": compare_throughput, "calibration": compare_calibration}
    for comparison_name in sys.argv[1:] or comparisons:
        comparisons[comparison_name]()
