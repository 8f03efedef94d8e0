"""The data overview that `cellfed check` prints for a scenario."""

import logging
from collections.abc import Iterator, Sequence

import numpy as np

from cellfed_core.config import Scenario
from cellfed_core.config.schema.data import Data
from cellfed_core.data.columns.features import align_shard_columns, get_required_columns, merge_column_names
from cellfed_core.data.datasets.generators import GeneratedSource
from cellfed_core.data.partition_source import InMemorySource
from cellfed_core.data.shard import Shard, Source
from cellfed_core.data.validation.setting_hints import iter_setting_hints
from cellfed_core.errors import escape_unprintable
from cellfed_core.models.tasks import tasks

MAX_LISTED_GENERATED_ROWS = 200_000


def format_data_overview(
    scenario: Scenario, source: Source, scheduled_ids: Sequence[str], initial_count: int
) -> Iterator[str]:
    """Yield the lines that describe the data of `scenario` in `source`.

    `scheduled_ids` lists the `initial_count` initial subnodes, followed by the subnodes that events attach.
    """
    task = tasks[scenario.data.task]
    yield f"task      {scenario.data.task} ({task.metric}), {scenario.federation.method}, {scenario.rounds} rounds"
    if scenario.reinforcement:
        yield "There are no rows: the subnodes learn from episodes."
        return
    if not (ids := source.list_shard_ids()):
        yield "There is no data.path, so each subnode provides a private file: cellfed subnode --data FILE"
        return

    listed_ids = scheduled_ids if isinstance(source, GeneratedSource) else list(dict.fromkeys([*scheduled_ids, *ids]))
    first_shard, width = source.load(ids[0]), max(len(name) for name in (*listed_ids, "subnode"))
    first_shard = _add_initial_subnode_columns(first_shard, source, scheduled_ids[:initial_count], scenario.data)
    yield f"features  {_describe_columns(first_shard.feature_names, first_shard.training.features.shape[1:])}"
    yield f"targets   {_describe_columns(first_shard.target_names, first_shard.training.targets.shape[1:])}"
    if first_shard.training.degrees:
        yield "          These are degrees. Errors are in metres, and predictions in degrees."
    if scenario.data.window:
        yield f"windows   of {scenario.data.window} rows, {scenario.data.horizon} ahead; the table counts windows"
    yield ""
    yield f"{'subnode':{width}}  training  validation    test"
    totals, matching_rows = np.zeros(3, dtype=int), []
    for index, name in enumerate(listed_ids):
        if isinstance(source, GeneratedSource) and index * source.row_count >= MAX_LISTED_GENERATED_ROWS:
            yield f"and {len(listed_ids) - index} more with the same row counts"
            totals = totals // index * len(listed_ids)
            break
        shard = align_shard_columns(source.load(name), first_shard.feature_names, scenario.data)
        counts = (len(shard.training), len(shard.validation), len(shard.test))
        totals += counts
        if not isinstance(source, GeneratedSource) and _has_same_features(first_shard, shard):
            matching_rows.append(shard.training)
        notes = [source.get_environment(name)] if isinstance(source, GeneratedSource) else []
        late_notes = ["can attach later"] if index >= initial_count else []
        notes += [*_iter_shard_notes(shard, first_shard, scenario.data), *late_notes]
        yield _format_table_row(name.ljust(width), counts, notes)
    yield _format_table_row("total".ljust(width), totals.tolist(), [f"{len(listed_ids)} subnodes"])
    hints = iter_setting_hints(scenario.data, first_shard, matching_rows) if matching_rows else ()
    messages = [*collect_source_notes(source), *hints]
    if messages:
        yield from ["", *messages]


def collect_source_notes(source: Source) -> list[str]:
    """Return notes on the automatic changes to the rows of `source`, and on its test-only rows."""
    if not isinstance(source, InMemorySource):
        return []
    notes, test_only = list(source.notes), source.test_only_partitions
    if row_count := sum(len(partition.rows) for partition in test_only.values()):
        notes.append(f"{row_count} test rows belong to no subnode that trains; the global model is scored on them.")
    return notes


def log_source_notes(source: Source) -> None:
    """Log the notes of `source` as warnings."""
    for note in collect_source_notes(source):
        logging.getLogger("cellfed").warning("%s", escape_unprintable(note))


def format_column_names(names: Sequence[str], max_listed: int = 8) -> str:
    """Join `names` with commas, abbreviated if there are more than `max_listed`."""
    if len(names) <= max_listed:
        return ", ".join(names)
    return f"{', '.join(names[:3])}, ..., {names[-1]} ({len(names)} columns)"


def _add_initial_subnode_columns(
    first_shard: Shard, source: Source, initial_ids: Sequence[str], settings: Data
) -> Shard:
    """Add to `first_shard` the category and transmitter columns that only other initial subnodes have."""
    if not first_shard.feature_names or isinstance(source, GeneratedSource):
        return first_shard
    required = get_required_columns(first_shard.feature_names, settings)
    name_lists = (source.load(name).feature_names for name in initial_ids)
    matching_name_lists = (
        subnode_names for subnode_names in name_lists if get_required_columns(subnode_names, settings) == required
    )
    names = merge_column_names([first_shard.feature_names, *matching_name_lists])
    return align_shard_columns(first_shard, names, settings)


def _format_table_row(name: str, counts: Sequence[int], notes: Sequence[str]) -> str:
    return f"{name}  {counts[0]:8}  {counts[1]:10}  {counts[2]:6}  {'; '.join(notes)}".rstrip()


def _describe_columns(names: Sequence[str], shape: tuple[int, ...]) -> str:
    return format_column_names(names) if names else f"an array of {' x '.join(map(str, shape))}"


def _has_same_features(first_shard: Shard, shard: Shard) -> bool:
    same_shape = shard.training.features.shape[1:] == first_shard.training.features.shape[1:]
    return same_shape and shard.feature_names == first_shard.feature_names


def _iter_shard_notes(shard: Shard, first_shard: Shard, settings: Data) -> Iterator[str]:
    if tasks[settings.task].labels:
        class_count = len(np.unique(shard.training.targets))
        yield f"{class_count} class{'' if class_count == 1 else 'es'}"
    if not len(shard.test):
        yield "no test rows, so excluded from the metric"
    required = (get_required_columns(compared.feature_names, settings) for compared in (first_shard, shard))
    if not _has_same_features(first_shard, shard) and not (
        first_shard.feature_names and next(required) == next(required)
    ):
        yield f"other features: {_describe_columns(shard.feature_names, shard.training.features.shape[1:])}"
