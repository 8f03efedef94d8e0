"""The settings of `radio.preset`: the large-scale calibration layouts of 3GPP TR 38.901, table 7.8-1, at 6 GHz."""

import math
from typing import Any

_CALIBRATION = {
    "cells": 57,
    "sectors": 3,
    "wrap_around": True,
    "indoor_fraction": 0.8,
    "carrier_hz": 6e9,
    "downlink_bandwidth_hz": 20e6,
}
RADIO_PRESETS: dict[str, dict[str, Any]] = {
    "uma_calibration": _CALIBRATION | {"environment": "uma", "radius_m": 500 / math.sqrt(3), "central_power_dbm": 49},
    "umi_calibration": _CALIBRATION | {"environment": "umi", "radius_m": 200 / math.sqrt(3), "central_power_dbm": 44},
}
