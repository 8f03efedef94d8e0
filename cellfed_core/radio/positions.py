"""Subnode positions and signal levels for the viewer's map."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cellfed_core.radio.network import RadioNetwork
from cellfed_core.radio.rates import convert_to_decibels


def build_position_fields(network: RadioNetwork, ids: Sequence[str], elapsed_s: float) -> dict[str, Any]:
    """Return the fields of a Positions event for `ids` at `elapsed_s`; empty if `network` has no geometry."""
    settings = network.settings
    if network.rate_table or network.drive_test:
        return {}
    points, gains = network.compute_positions(ids, elapsed_s), network.compute_gains(ids, elapsed_s)
    columns = {
        "x_m": points.real,
        "y_m": points.imag,
        "received_dbm": settings.central_power_dbm + convert_to_decibels(gains[:, 0]),
        "sinr_db": convert_to_decibels(network.links.compute_downlink_sinr(gains, network.downlink_noise_w)),
    }
    return {
        "cells": settings.cells,
        "radius_m": network.layout.radius_m,
        "subnodes": list(ids),
        "serving": network.get_serving_cells(ids).tolist(),
        **{name: np.round(values, 1).tolist() for name, values in columns.items()},
    }


def build_layout_fields(network: RadioNetwork) -> dict[str, Any]:
    """Return the fields of a Positions event that describe sectors or a gain map; empty for the plain hexagons."""
    sites = [[round(site.real, 1), round(site.imag, 1)] for site in network.layout.sites.tolist()]
    if network.gain_map:
        return {"sites": sites, "coverage": network.gain_map.build_coverage_fields()}
    return (
        {"sites": sites, "azimuths_deg": network.layout.azimuths_deg.tolist()} if network.settings.sectors > 1 else {}
    )
