"""The [simulation] section."""

from pydantic import Field

from cellfed_core.config.schema.section import Section


class Simulation(Section):
    """How `simulate` uses the machine. No result depends on these settings."""

    worker_count: int | None = Field(default=None, ge=1, le=1024)
    """The processes that train and evaluate; by default as many cores as save time, and 1 in a study."""
