"""Ray-traces district.xml with Sionna RT, and writes the gain map that district.toml trains on.

pip install sionna-rt
python make_gain_map.py
cellfed simulate district.toml

Without a GPU, Sionna RT needs a recent LLVM, such as Debian's libllvm19, named in DRJIT_LIBLLVM_PATH.
"""

from pathlib import Path

import numpy as np
from sionna import rt

DIRECTORY = Path(__file__).parent
SITES_M = [(-70.0, -5.0, 12.0), (75.0, 40.0, 12.0)]

scene = rt.load_scene(str(DIRECTORY / "district.xml"))
scene.frequency = 3.5e9
scene.tx_array = scene.rx_array = rt.PlanarArray(num_rows=1, num_cols=1, pattern="iso", polarization="V")
for index, position in enumerate(SITES_M):
    scene.add(rt.Transmitter(f"site-{index}", position=position))

radio_map = rt.RadioMapSolver()(
    scene,
    center=(0, 0, 1.5),
    orientation=(0, 0, 0),
    size=(280, 200),
    cell_size=(5, 5),
    samples_per_tx=10**6,
    max_depth=4,
    refraction=False,
)
centres_m = radio_map.cell_centers.numpy()
with np.errstate(divide="ignore"):  # cellfed fills the points that no ray reached
    gain_db = 10 * np.log10(radio_map.path_gain.numpy())
np.savez_compressed(
    DIRECTORY / "district.npz",
    gain_db=gain_db,
    x_m=centres_m[0, :, 0],
    y_m=centres_m[:, 0, 1],
    sites_m=np.array(SITES_M)[:, :2],
)
print(f"Wrote district.npz; rays reached {np.isfinite(gain_db).any(axis=0).mean():.0%} of its points.")
