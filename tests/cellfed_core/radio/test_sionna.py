import importlib.util
import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from cellfed_core.radio.path_loss import ENVIRONMENTS
from tests.requirements import skip_unless


@pytest.mark.slow
def test_path_loss_line_of_sight_and_shadowing_match_sionna():
    python = os.environ.get("CELLFED_SIONNA_PYTHON")
    skip_reason = "install cellfed[sionna], or name a Python that has it in CELLFED_SIONNA_PYTHON"
    skip_unless(python or importlib.util.find_spec("sionna"), skip_reason)
    cases = []
    for name, carrier_hz, line_of_sight in itertools.product(ENVIRONMENTS, (0.7e9, 3.5e9, 28e9), (True, False)):
        environment = ENVIRONMENTS[name]
        distances_m = np.geomspace(1, 150, 40) if name == "inh" else np.geomspace(10, 5000, 40)
        cases.append(
            (
                name,
                carrier_hz,
                line_of_sight,
                environment.site_height_m,
                environment.subnode_height_m,
                list(distances_m),
            )
        )
    command = [python or sys.executable, Path(__file__).with_name("sionna_reference.py")]
    output = subprocess.check_output(command, input=json.dumps(cases), text=True)
    for (name, carrier_hz, line_of_sight, *_, distances_m), sionna in zip(cases, json.loads(output), strict=True):
        environment, distances_m = ENVIRONMENTS[name], np.array(distances_m)
        loss_db = environment.compute_path_loss_db(distances_m, np.full(len(distances_m), line_of_sight), carrier_hz)
        assert loss_db == pytest.approx(sionna["path_loss_db"], abs=1e-6)
        assert environment.los_probability(distances_m) == pytest.approx(sionna["los_probability"])
        deviation_db = environment.los_shadowing_db if line_of_sight else environment.nlos_shadowing_db
        assert np.array(sionna["shadowing_db"]) == pytest.approx(deviation_db)
