"""The progress of a run."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(slots=True)
class TuningState:
    """The best round's validation scores, and the adjustments of `training.auto_tune`."""

    rate_factor: float = 1.0
    step_factor: int = 1
    weight_decay: float = 0.0
    best_round: int = 0
    best_scores: dict[str, list[Any]] = field(default_factory=dict)
    improved_round: int = 0
    """The last round whose models were better than all earlier ones by more than rounding."""
    plateau_round_count: int = 0
    """The number of validated rounds since `improved_round`."""
    worse_round_count: int = 0
    """The number of consecutive rounds that were clearly worse than the best."""
    backtracked_round: int = 0
    restoration_count: int = 0
    period_round: int = 0
    period_scores: dict[str, list[Any]] = field(default_factory=dict)
    """The scores of `period_round`, against which the next period's improvement is measured."""
    step_size_sum: float = 0.0
    """The sum of rate times steps over the rounds that led to the current models, in units of round 1."""
    best_step_size_sum: float = 0.0


@dataclass(slots=True)
class Progress:
    """A run's counters and adaptive parameters. The field names are keys in the checkpoint."""

    # Written by the round loop.
    finished_rounds: int = 0
    wall_s: float = 0.0
    emulated_s: float = 0.0
    planned_s: float = 0.0
    """The sum of the rounds' planned durations. Unlike `emulated_s`, it is unaffected by repairs and restarts."""
    lost_rounds: int = 0
    """The number of rounds repeated on a new channel after an unusable sum; in format 2, after any radio loss."""
    unaggregated_rounds: int = 0
    """The number of `finished_rounds` that ended without aggregation because the radio lost their uploads."""
    consecutive_unaggregated_rounds: int = 0
    rejected_uploads: int = 0
    stopped_by: str = ""

    # Written by the life cycle.
    period: int = 0
    """The period up to which the subnodes have loaded their rows."""
    idle_rounds: int = 0
    last_training_round: int = 0
    retraining_rounds_left: int = 0
    retraining_ids: list[str] = field(default_factory=list)
    """The subnodes that caused the retraining in progress."""
    retraining_count: int = 0
    drift_checks: int = 0
    drift_reports: int = 0
    prequential_sum: float = 0.0
    """The sum over `prequential_count` periods of the subnodes' mean metric on that period's test rows."""
    prequential_count: int = 0
    # Written by the tuner.
    tuning: TuningState = field(default_factory=TuningState)

    # Written by the uplinks of `[privacy]`.
    clip_norms: list[float] = field(default_factory=list)
    has_normalized_statistics: bool = True
    """False while the last of `clip_norms`, that of running statistics, is in the features' units, as in format 2."""
    update_exponents: list[int] = field(default_factory=list)
    """The fixed-point exponent of each trainable tensor in the next masked sum; empty until a sum has measured them."""
    update_rms: float = 0.0
    """The root mean square of the last masked sum's terms, which sets the next quantizer's range; 0 if unknown."""

    # Written by the coordinator.
    logged_metrics: dict[str, float] = field(default_factory=dict)
    """The figures that the method logged in the last round: the server's, and the means of the subnodes'."""

    # Written by the holdout evaluation.
    holdout_metrics: dict[str, float | None] = field(default_factory=dict)
    """The global model's latest metric on each holdout test set. A checkpoint stores NaN as None."""
    holdout_round: int = 0
    """The round of the model that `holdout_metrics` measures."""

    # Written by the reports.
    totals: dict[str, float] = field(default_factory=dict)
    """The cumulative bytes, airtime and energy."""
    open_row: dict[str, Any] | None = None
    """The last round's row of rounds.csv, which is written once that round's models have been measured."""

    def __post_init__(self) -> None:
        if isinstance(self.tuning, dict):  # read from a checkpoint
            self.tuning = TuningState(**self.tuning)

    @property
    def training_rounds(self) -> int:
        return self.finished_rounds - self.idle_rounds

    @property
    def round(self) -> int:
        """The round in progress. It starts from the models of version `round - 1`."""
        return self.finished_rounds + 1
