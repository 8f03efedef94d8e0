"""Batches of simulations with one result table: `compare` for methods and policies, `sweep` for grids of settings."""

from cellfed.studies.comparison import compare
from cellfed.studies.grid import sweep
from cellfed.studies.tables import Findings

__all__ = ["Findings", "compare", "sweep"]
