"""Rejects, before a run, settings whose size alone would exhaust memory or stall start-up."""

from cellfed_core.common.memory_limit import require_memory
from cellfed_core.config import Scenario
from cellfed_core.data.datasets.generators import GeneratedSource
from cellfed_core.data.shard import Source
from cellfed_core.errors import CellfedError
from cellfed_core.privacy.sampling import compute_sampling_rate
from central_node.selection.genetic import require_gene_count

# The accountant's time grows faster than the number of Poisson-sampled releases that it composes.
MAX_SAMPLED_PRIVATE_ROUNDS = 100_000
# Each round enumerates up to MAX_RESOURCE_BLOCKS blocks. MAX_UINT32 bounds the settings serialized as uint32.
MAX_RESOURCE_BLOCKS, MAX_UINT32 = 2**20, 2**32 - 1
# With a deadline below the clock's resolution, every request times out and its subnode rejoins indefinitely.
MIN_DEADLINE_S = 1e-6


def require_bounded_settings(scenario: Scenario) -> None:
    """Check bounds that are outside the schema, so that a stored scenario which exceeds one can still be read."""
    for key, count, max_count in (
        ("radio.resource_blocks", scenario.radio and scenario.radio.resource_blocks, MAX_RESOURCE_BLOCKS),
        ("training.batch_size", scenario.training.batch_size, MAX_UINT32),
        ("tests.every", scenario.tests.configured and scenario.tests.every, MAX_UINT32),
    ):
        if count and count > max_count:
            raise CellfedError(f"{key} = {count:,} exceeds the limit of {max_count:,}")
    if (deadline_s := scenario.federation.deadline_s) < MIN_DEADLINE_S:
        raise CellfedError(f"federation.deadline_s = {deadline_s:g} is below the minimum of {MIN_DEADLINE_S:g}")


def require_accountable_rounds(scenario: Scenario) -> None:
    """Reject a round count for which privacy accounting with Poisson sampling would be too slow."""
    is_long_private_run = scenario.privacy.epsilon and scenario.rounds > MAX_SAMPLED_PRIVATE_ROUNDS
    if is_long_private_run and compute_sampling_rate(scenario) < 1:
        raise CellfedError(
            f"rounds = {scenario.rounds:,} exceeds the limit of {MAX_SAMPLED_PRIVATE_ROUNDS:,} "
            "for privacy.epsilon with Poisson sampling"
        )


def require_solvable_selection(scenario: Scenario, initial_count: int) -> None:
    """Check the genetic solver's size limit. With one cell and no batteries, round 1 has `initial_count` candidates."""
    selection, radio = scenario.selection, scenario.radio
    has_fewer_candidates = scenario.federation.central_nodes > 1 or (radio and (radio.cells > 1 or radio.battery_j))
    if (selection.policy, selection.solver) == ("efficiency", "genetic") and not has_fewer_candidates:
        require_gene_count(initial_count)


def require_generated_rows_fit(source: Source, subnode_count: int) -> None:
    """Check that the generated rows of `subnode_count` subnodes fit in memory. File rows are checked on reading."""
    if isinstance(source, GeneratedSource):
        require_memory(
            subnode_count * source.estimate_shard_bytes(),
            f"{subnode_count:,} subnodes of {source.row_count:,} generated rows",
            "lower federation.subnodes or data.generated.rows",
        )
