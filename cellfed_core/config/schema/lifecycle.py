"""The [lifecycle] section."""

from pydantic import Field

from cellfed_core.config.schema.section import Section


class Lifecycle(Section):
    """[Continuous operation](lifecycle.md): monitoring the models on new rows, and retraining them after drift."""

    enabled: bool = False
    """After `rounds`, the run monitors new rows and retrains until it is stopped, or until a replay ends."""
    last_round: int | None = Field(default=None, ge=1, lt=2**31)
    """Ends the run after this round. By default a simulation ends once it is idle and no event is pending."""
    interval_s: float = Field(default=2.0, gt=0)
    """The time between two checks of an idle live run."""
    retraining_rounds: int = Field(default=15, ge=1)
    """The length of one retraining, over which the learning rate's schedule repeats."""
    drift_factor: float = Field(default=1.25, ge=1)
    """A significant increase of the loss is reported as drift if it exceeds this factor."""
    obsolete_factor: float = Field(default=4.0, ge=1)
    """If the loss on new rows increases by this factor, the subnode drops its old rows and retrains for `rounds`."""
    growth_factor: float = Field(default=1.04, gt=1)
    """A subnode is also retrained once its training rows have grown by this factor."""
    history_rounds: int = Field(default=500, ge=10)
    """The trace and the reports retain between one and two times this many rounds."""
    private_retrainings: int = Field(default=3, ge=0)
    """Under `privacy.epsilon`: the number of retrainings that the budget covers, in addition to `rounds`."""
    private_interval_rounds: int = Field(default=100, ge=1)
    """Under `privacy.epsilon`: the rounds from one retraining to the next. A replay retrains in every period."""
