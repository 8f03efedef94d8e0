"""Prints Sionna's reference values for the links on standard input. Requires Sionna, but not cellfed."""

import json
import sys

import torch
from sionna.phy.channel import tr38901


def compute_reference_values(name, carrier_hz, line_of_sight, site_height_m, subnode_height_m, distances_m):
    common_arguments = {"carrier_frequency": carrier_hz, "precision": "double"}
    array = tr38901.PanelArray(1, 1, "single", "V", "omni", **common_arguments)
    scenario_type, option = {"uma": (tr38901.UMaScenario, "low"), "umi": (tr38901.UMiScenario, "low")}.get(
        name, (tr38901.InHScenario, "open")
    )
    scenario = scenario_type(carrier_hz, option, array, array, "downlink", precision="double")
    subnodes = torch.tensor([[[distance_m, 0, subnode_height_m] for distance_m in distances_m]], dtype=torch.float64)
    site = torch.tensor([[[0, 0, site_height_m]]], dtype=torch.float64)
    zeros, indoors = torch.zeros_like(subnodes), torch.full(subnodes.shape[:2], name == "inh")
    scenario.set_topology(subnodes, site, zeros, torch.zeros_like(site), zeros, indoors, line_of_sight)
    return {
        "path_loss_db": scenario.basic_pathloss.flatten().tolist(),
        "los_probability": scenario.los_probability.flatten().tolist(),
        # Sionna keeps this deviation in bels.
        "shadowing_db": (10 * scenario.lsp_log_std[..., 3]).flatten().tolist(),
    }


if __name__ == "__main__":
    json.dump([compute_reference_values(*case) for case in json.load(sys.stdin)], sys.stdout)
