"""Tunes settings on validation rows by coordinate search, extending a grid while its best value is on the boundary."""

import math
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field

from cellfed.studies.engine import Study
from cellfed.studies.trials import Outcome, Trial
from cellfed_core.errors import CellfedError

Grids = Mapping[str, Sequence[float]]
GridPoint = dict[str, float]

MAX_GRID_EXTENSIONS = 4
MAX_PASSES = 2
MAX_STEP_RATIO = 10


def get_grid_midpoint(grids: Grids) -> GridPoint:
    """Return the point with the middle value of each of `grids`."""
    return {key: values[(len(values) - 1) // 2] for key, values in grids.items()}


def extrapolate_grid(values: Sequence[float], best: float) -> float | None:
    """Return the next value past `best` if it is an endpoint of the ascending `values`, using the last step's ratio."""
    if len(values) < 2 or values[0] <= 0 or best not in (values[0], values[-1]):
        return None
    neighbour = values[1] if best == values[0] else values[-2]
    ratio = min(max(best / neighbour, 1 / MAX_STEP_RATIO), MAX_STEP_RATIO)
    if all(isinstance(value, int) for value in values):
        return math.ceil(best * ratio) if ratio > 1 else math.floor(best * ratio) or None
    return float(f"{best * ratio:.3g}")


@dataclass
class CoordinateSearch:
    """The state of a search over `grids` that varies one setting at a time."""

    grids: Grids
    build_trial: Callable[[GridPoint], Trial]
    """Builds the trial for a point. Raises CellfedError for invalid values."""
    extend_grids: bool = True
    validate_trial: Callable[[Trial], None] = lambda _: None
    """Raises CellfedError if the method rejects a trial. Called only for values outside the initial grids."""
    outcomes: dict[tuple[float, ...], Outcome] = field(default_factory=dict)
    boundary_keys: set[str] = field(default_factory=set)
    """The settings whose score was still improving when their grid reached MAX_GRID_EXTENSIONS."""

    def __post_init__(self) -> None:
        self.best_point = get_grid_midpoint(self.grids)
        self._values = {key: list(values) for key, values in self.grids.items() if len(values) > 1}

    @property
    def best_outcome(self) -> Outcome | None:
        return self.outcomes.get(tuple(self.best_point.values()))

    def generate_batches(self) -> Generator[list[GridPoint], None, None]:
        """Yield the batches of points to evaluate next. A second pass accounts for interactions between settings."""
        for key in [*self._values] * MAX_PASSES:
            values = self._values[key]
            self.boundary_keys.discard(key)
            while True:
                points = [self.best_point | {key: value} for value in values]
                yield [point for point in points if tuple(point.values()) not in self.outcomes]
                # A tie keeps the previous best point, so the grid is not extended along a plateau.
                self.best_point = max([self.best_point, *points], key=self._get_validation_score)
                next_value = extrapolate_grid(values, self.best_point[key]) if self.extend_grids else None
                if (
                    next_value is None
                    or next_value in values
                    or not self._is_strictly_best(key)
                    or not self._is_valid_value(key, next_value)
                ):
                    break
                if len(values) == len(self.grids[key]) + MAX_GRID_EXTENSIONS:
                    self.boundary_keys.add(key)
                    break
                values[:] = sorted([*values, next_value])

    def _get_validation_score(self, point: GridPoint) -> float:
        result = self.outcomes[tuple(point.values())].result
        if result is None or (metric := result.summary["metric"])["validation_mean"] is None:
            return -math.inf
        return float(metric["validation_mean"] * (1 if metric["higher_is_better"] else -1))

    def _is_strictly_best(self, key: str) -> bool:
        alternatives = (self.best_point | {key: value} for value in self._values[key] if value != self.best_point[key])
        return self._get_validation_score(self.best_point) > max(map(self._get_validation_score, alternatives))

    def _is_valid_value(self, key: str, value: float) -> bool:
        try:
            self.validate_trial(self.build_trial(self.best_point | {key: value}))
        except CellfedError:
            return False
        return True


def run_searches(study: Study, searches: Sequence[CoordinateSearch]) -> None:
    """Run `searches` in `study` in lockstep, so that their trials run in parallel."""
    generators = [(search, search.generate_batches()) for search in searches]
    while pending := [(search, point) for search, batches in generators for point in next(filter(None, batches), [])]:
        outcomes = study.run([search.build_trial(point) for search, point in pending], is_tuning=True)
        for (search, point), outcome in zip(pending, outcomes, strict=True):
            search.outcomes[tuple(point.values())] = outcome
