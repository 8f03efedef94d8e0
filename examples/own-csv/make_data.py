"""Writes this example's synthetic Wi-Fi scans: four phones in three rooms, and a new scan from each room."""

import csv
import math
import random
from pathlib import Path

EXAMPLE_DIRECTORY = Path(__file__).parent
SCANS_PER_ROOM = 20
ACCESS_POINTS = {"ap_north": (10, 12), "ap_south": (10, 0), "ap_west": (0, 6), "ap_east": (20, 6)}
ROOMS = {"office": (3, 8), "kitchen": (10, 3), "lab": (17, 8)}
PHONE_GAINS_DB = {"11": 0, "12": 2, "13": -6, "14": -1}
SENSITIVITY_DBM, MISSING_MARKER = -82, 100


def simulate_scan(room: str, gain_db: float, rng: random.Random) -> list[int]:
    """Return the RSSI per access point near the centre of `room`, from log-distance path loss with shadowing."""
    position = [rng.gauss(centre, 1) for centre in ROOMS[room]]
    losses_db = [35 * math.log10(1 + math.dist(position, access_point)) for access_point in ACCESS_POINTS.values()]
    levels_dbm = [round(rng.gauss(gain_db - 38 - loss_db, 3)) for loss_db in losses_db]
    return [level if level >= SENSITIVITY_DBM else MISSING_MARKER for level in levels_dbm]


def write_csv(name: str, rows: list[list]) -> None:
    with (EXAMPLE_DIRECTORY / name).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)


if __name__ == "__main__":
    rng = random.Random(0)
    visits = [(phone, room) for phone in PHONE_GAINS_DB for room in ROOMS for _ in range(SCANS_PER_ROOM)]
    scans = [[phone, *simulate_scan(room, PHONE_GAINS_DB[phone], rng), room] for phone, room in visits]
    write_csv("scans.csv", [["phone", *ACCESS_POINTS, "room"], *scans])
    write_csv(
        "new-scans.csv", [list(ACCESS_POINTS), *(simulate_scan(room, PHONE_GAINS_DB["13"], rng) for room in ROOMS)]
    )
