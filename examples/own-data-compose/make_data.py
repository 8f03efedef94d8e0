"""Writes this example's synthetic path-loss readings: four sites in one table, and a harbour in a separate file."""

import csv
import math
import random
from pathlib import Path

EXAMPLE_DIRECTORY = Path(__file__).parent
ROWS_PER_SITE = 120
PATH_LOSS_EXPONENTS = {"campus": 2.9, "suburb": 3.0, "village": 2.8, "downtown": 3.7, "harbour": 2.1}


def simulate_reading(site: str, rng: random.Random) -> list[str | float]:
    """Return one row: free-space loss to 1 m, the exponent of `site` beyond it, 4 dB per wall, and shadowing."""
    distance_m, carrier_ghz, wall_count = rng.randint(30, 400), rng.choice([0.8, 2.1, 3.5]), rng.randint(0, 3)
    loss_db = (
        32.4 + 20 * math.log10(carrier_ghz) + 10 * PATH_LOSS_EXPONENTS[site] * math.log10(distance_m) + 4 * wall_count
    )
    return [site, distance_m, carrier_ghz, wall_count, round(rng.gauss(loss_db, 2), 1)]


def write_readings(path: Path, sites: list[str]) -> None:
    rng = random.Random(path.name)
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["site", "distance_m", "carrier_ghz", "walls", "path_loss_db"])
        writer.writerows(simulate_reading(site, rng) for site in sites for _ in range(ROWS_PER_SITE))


if __name__ == "__main__":
    write_readings(
        EXAMPLE_DIRECTORY / "common/readings.csv", [site for site in PATH_LOSS_EXPONENTS if site != "harbour"]
    )
    write_readings(EXAMPLE_DIRECTORY / "private/harbour.csv", ["harbour"])
