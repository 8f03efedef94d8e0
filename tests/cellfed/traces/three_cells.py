"""Simulates three central nodes with a fixed sequence of events.

Before round 2, ue-001 and ue-002 move from site 0 to site 1, which has capacity for ue-001 only.
After round 4, the central node of cell 2 crashes, and its subnode ue-004 re-establishes in cell 0.
"""

from concurrent.futures import ThreadPoolExecutor

from tests.system.cells.network import MultiCellCluster

TRACKS_CSV = """subnode,time_s,x_m,y_m
ue-001,0,50,0
ue-001,0.01,400,50
ue-002,0,0,-50
ue-002,0.01,400,-50
ue-003,0,500,0
ue-004,0,150,300
"""
SETTINGS = {"rounds": 6, "data.source": "clusters", "data.task": "regression", "model.hidden": [4]}
SETTINGS |= {"training.iterations": 2, "selection.policy": "all"}
FEDERATION_SETTINGS = {"subnodes": 4, "method": "fedavg", "central_nodes": 3, "cell_rounds": 2, "cell_capacity": 2}
RADIO_SETTINGS = {"environment": "umi", "line_of_sight": False, "shadowing": False, "samples_per_s": 50}


def simulate_three_cells(path):
    async def inject_cell_crash(cluster):
        await cluster.wait_for_round(5)
        cluster.crash_cell(2)

    (path / "tracks.csv").write_text(TRACKS_CSV, encoding="utf-8")
    settings = {
        "federation": FEDERATION_SETTINGS,
        "radio": RADIO_SETTINGS | {"position_table": str(path / "tracks.csv")},
    }
    with ThreadPoolExecutor() as pool:  # Playwright runs an event loop in the calling thread.
        return pool.submit(MultiCellCluster(path, "handover", SETTINGS | settings).run, inject_cell_crash).result()
