"""Builds a shard source from the `data` argument of `simulate` and `run`."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from cellfed.api.inputs.agreement import require_agreement, require_common_form
from cellfed.api.inputs.collections import ArrayCollection, Collate, ConcatenatedCollection
from cellfed.api.inputs.custom_model import CustomModel
from cellfed.api.inputs.ignored_labels import (
    get_ignore_index,
    has_labelled_row,
    mark_ignored_labels,
    reset_ignore_index,
)
from cellfed.api.inputs.subnode_rows import SubnodeRows, parse_subnode_rows
from cellfed.api.inputs.targets import InferredTask, build_row_form, infer_task, is_array
from cellfed.inference.arrays import to_numpy_array
from cellfed_core.config import Scenario
from cellfed_core.config.loading import apply_overrides
from cellfed_core.config.schema.data import Data
from cellfed_core.data.partition_source import InMemorySource
from cellfed_core.data.provided_rows import ProvidedShard
from cellfed_core.data.sample_weights import DEFAULT_WEIGHT_COLUMN
from cellfed_core.data.shard import Shard
from cellfed_core.data.sources import prepare_arrays
from cellfed_core.errors import CellfedError, describe_error, escape_unprintable
from cellfed_core.methods.registry import build_method
from cellfed_core.models import BUILT_IN_LOSSES, NO_LABEL, is_built_in_structure, losses
from cellfed_core.models.randomness import use_seeded_generators
from cellfed_core.models.tasks import tasks
from cellfed_core.models.tensors import Nested
from cellfed_core.protocol import pb

# Number of rows read from each dataset to infer the target type.
SAMPLE_ROW_COUNT = 64
# Tables store numbers as float64, which represents integers exactly up to this value.
MAX_EXACT_INTEGER = 2**53
RowsBySubnode = dict[str, SubnodeRows]


@dataclass(frozen=True)
class _SubnodeMetadata:
    form: bytes
    """A serialized `RowForm`, because a protobuf message cannot be pickled."""
    feature_names: tuple[str, ...]
    target_names: tuple[str, ...]
    example: tuple[Nested, Nested] | None


class ProvidedSource(InMemorySource):
    """A shard source over in-memory arrays or datasets that the calling program provides."""

    def __init__(
        self,
        tables: tuple[Any, Any],
        settings: Data,
        seed: int,
        metadata: Mapping[str, _SubnodeMetadata],
        collection: ConcatenatedCollection | None,
    ) -> None:
        super().__init__(prepare_arrays(*tables, settings), seed)
        self._metadata, self.collection = metadata, collection
        for note in self.notes:
            logging.getLogger("cellfed").info("%s", escape_unprintable(note))
        if excluded_ids := sorted(metadata.keys() - set(self.list_shard_ids())):
            logging.getLogger("cellfed").warning(
                "These subnodes are excluded, as no training row has both a target and a positive sample weight: %s",
                escape_unprintable(", ".join(excluded_ids[:20])),
            )

    def load(self, shard_id: str, environment: str = "") -> Shard:
        shard = super().load(shard_id, environment)
        metadata = self._metadata[environment or shard_id]
        names = {
            attribute: getattr(metadata, attribute) or getattr(shard, attribute)
            for attribute in ("feature_names", "target_names")
        }
        form = pb.RowForm.FromString(metadata.form)
        return ProvidedShard(**vars(shard) | names, form=form, collection=self.collection, example=metadata.example)


def build_provided_source(
    scenario: Scenario, data: Any, test_data: Any, collate: Collate | None, model: CustomModel | None, task: str | None
) -> tuple[Scenario, ProvidedSource]:
    """Return the updated `scenario` and a source over `data` and `test_data`, batched by `collate`.

    If `task` is None, it is inferred from the targets and the outputs of `model`.
    """
    with use_seeded_generators(scenario.seed):
        rows, test_rows = read_entries(data, "", collate), read_entries(test_data or {}, "the test data of ", collate)
        if not rows:
            raise CellfedError("the data has no subnodes")
        ignore_index = get_ignore_index(scenario.training.loss) if scenario.data.ignore_labels else NO_LABEL
        if ignore_index != NO_LABEL:
            rows = {name: mark_ignored_labels(entry, ignore_index) for name, entry in rows.items()}
            test_rows = {name: mark_ignored_labels(entry, ignore_index) for name, entry in test_rows.items()}
        reference_entry = next(iter(rows.values()))
        if model and model.saved_model_info:
            saved_spec = model.saved_model_info[1]
            features, targets = tuple(saved_spec.features.names), tuple(saved_spec.targets.names)
            model_columns = replace(reference_entry, feature_names=features, target_names=targets)
            reference_entry = reference_entry.reorder_columns_like(model_columns)
        rows = {name: entry.reorder_columns_like(reference_entry) for name, entry in rows.items()}
        test_rows = {name: entry.reorder_columns_like(reference_entry) for name, entry in test_rows.items()}
        test_rows = {
            name: entry.reorder_columns_like(rows.get(name, reference_entry)) for name, entry in test_rows.items()
        }
        if scenario.data.missing or scenario.data.window:  # both settings require in-memory tables
            rows = {name: load_into_memory(entry) for name, entry in rows.items()}
            test_rows = {name: load_into_memory(entry) for name, entry in test_rows.items()}
        samples, readable_ids = _read_sample_batches(rows, require_all=bool(scenario.privacy.epsilon))
        if ignore_index != NO_LABEL:
            reset_ignore_index(samples[readable_ids[0]][1])

        def get_example_batch(name: str) -> tuple[Nested, Nested]:
            collection = rows[name if name in readable_ids else readable_ids[0]].rows
            return collection.load_batch(np.arange(2) % len(collection))

        loss = None if scenario.training.loss in (None, *BUILT_IN_LOSSES) else losses[str(scenario.training.loss)]
        count_outputs_per_target = cache(
            lambda: model.count_outputs_per_target(*get_example_batch(readable_ids[0])) if model else None
        )
        guess = infer_task([targets for _, targets in samples.values()], task, loss, count_outputs_per_target)
        scenario = apply_overrides(scenario, {"data.task": guess.task})
        forms = {
            name: build_row_form(*sample, ragged=bool(collate), one_hot=guess.one_hot)
            for name, sample in samples.items()
        }
        if scenario.privacy.epsilon:
            guesses = {
                name: infer_task([targets], task, loss, count_outputs_per_target)
                for name, (_, targets) in samples.items()
            }
            descriptions = {name: _describe_guess(subnode_guess) for name, subnode_guess in guesses.items()}
            require_agreement(
                descriptions, _describe_guess(guess), "the task", "set data.task to the one that fits all"
            )
            require_common_form(forms)
            _require_common_integer_range(rows, test_rows)
        _unify_dtypes(list(forms.values()), scenario.data)
        for form in forms.values() if ignore_index != NO_LABEL else ():
            form.ignore_index = ignore_index
        is_table = not guess.one_hot and all(
            fits_table(entry, scenario) for entry in (*rows.values(), *test_rows.values())
        )
        metadata = {
            name: _SubnodeMetadata(
                forms[name].SerializeToString(),
                entry.feature_names,
                entry.target_names,
                None if is_table else get_example_batch(name),
            )
            for name, entry in rows.items()
        }
    if is_table:
        tables = tuple({name: get_table(entry) for name, entry in split.items()} for split in (rows, test_rows))
        return scenario, ProvidedSource(
            (tables[0], tables[1]), scenario.get_loading_settings(), scenario.seed, metadata, None
        )
    _reject_unsupported_settings(scenario, forms[readable_ids[0]])
    return scenario, _build_collection_source(rows, test_rows, scenario, metadata)


def read_entries(data: Any, prefix: str, collate: Collate | None) -> RowsBySubnode:
    """Parse `data` into rows by subnode id. `prefix` starts error messages, and `collate` batches datasets."""
    if not isinstance(data, Mapping):
        raise CellfedError("data must be a dict from each subnode's id to (features, targets) or a torch dataset")
    rows = {
        str(name): parse_subnode_rows(f"{prefix}subnode {str(name)!r}", provided, collate)
        for name, provided in data.items()
    }
    if len(rows) < len(data):
        raise CellfedError("two subnodes have the same id after conversion to a string")
    return rows


def load_into_memory(entry: SubnodeRows) -> SubnodeRows:
    """Return `entry` with its dataset read into arrays."""
    if isinstance(entry.rows, ArrayCollection):
        return entry
    arrays = [
        to_numpy_array(values, "a dataset") if is_array(values) else values
        for values in entry.rows.load_batch(np.arange(len(entry.rows)))
    ]
    return replace(entry, rows=ArrayCollection(arrays[0], arrays[1], len(entry.rows)))


def _read_sample_batches(rows: RowsBySubnode, require_all: bool) -> tuple[dict[str, tuple[Nested, Nested]], list[str]]:
    """Return each subnode's arrays or first batch, and the ids of the readable datasets.

    Unless `require_all`, an unreadable dataset uses another subnode's sample and fails later, in its rounds.
    """
    samples: dict[str, tuple[Nested, Nested]] = {}
    errors = []
    for name, entry in rows.items():
        if isinstance(entry.rows, ArrayCollection):
            samples[name] = entry.rows.features, entry.rows.targets
            continue
        try:
            samples[name] = entry.rows.load_batch(np.arange(min(SAMPLE_ROW_COUNT, len(entry.rows))))
        except Exception as error:
            if require_all:
                raise CellfedError(
                    f"the dataset of subnode {name!r} cannot be read: {describe_error(error)}"
                ) from error
            errors.append(error)
    if not samples:
        raise CellfedError(f"no subnode's dataset can be read: {describe_error(errors[0])}")
    return {name: samples.get(name) or next(iter(samples.values())) for name in rows}, list(samples)


def _describe_guess(guess: InferredTask) -> str:
    return f"{guess.task!r} with one-hot labels" if guess.one_hot else repr(guess.task)


def _require_common_integer_range(rows: RowsBySubnode, test_rows: RowsBySubnode) -> None:
    """Require large integers in all `rows` and `test_rows` or none: one such array changes every subnode's split."""
    ranges = {
        f"{name}{suffix}": "large integers" if _has_large_integers(entry.rows.features) else "small numbers"
        for split, suffix in ((rows, ""), (test_rows, " (test data)"))
        for name, entry in split.items()
        if isinstance(entry.rows, ArrayCollection) and is_array(entry.rows.features)
    }
    remedy = "keep integer features within 2**53, or pass datasets"
    require_agreement(ranges, next(iter(ranges.values()), None), "how they are stored", remedy)


def _unify_dtypes(forms: list[pb.RowForm], settings: Data) -> None:
    """Promote `forms` to common dtypes in place: subnodes may mix integers and floats; imputed values are floats."""
    feature_forms = [form.features for form in forms if form.HasField("features")]
    for array_forms in (feature_forms, [form.targets[0] for form in forms]):
        dtype_names = {array_form.dtype for array_form in array_forms}
        for array_form in array_forms if len(dtype_names) > 1 else ():
            array_form.dtype = "str" if "str" in dtype_names else np.result_type(*dtype_names).name
    for form in forms if settings.missing else ():
        if form.features.dtype not in ("", "str"):
            form.features.dtype = np.result_type(form.features.dtype, np.float32).name


def fits_table(entry: SubnodeRows, scenario: Scenario) -> bool:
    """Return whether `entry` can be stored as a table under `scenario`."""
    rows, task = entry.rows, tasks[scenario.data.task]
    if not isinstance(rows, ArrayCollection) or not (is_array(rows.features) and is_array(rows.targets)):
        return False
    if scenario.data.missing or scenario.data.window:
        return True
    if task.as_given or (task.labels and rows.targets.size > len(rows)):
        return False
    return not _has_large_integers(rows.features)


def _has_large_integers(features: Any) -> bool:
    return bool(features.dtype.kind in "iu" and features.size and np.abs(features).max() > MAX_EXACT_INTEGER)


def get_table(entry: SubnodeRows) -> tuple[Any, ...]:
    """Return the features, targets and split columns of the array-backed `entry`."""
    return entry.rows.features, entry.rows.targets, entry.split_columns  # type: ignore[union-attr]


def _reject_unsupported_settings(scenario: Scenario, form: pb.RowForm) -> None:
    settings, is_plain = scenario.data, form.HasField("features") and not form.ragged and not form.targets[0].name
    for is_requested, setting_description in (
        (is_built_in_structure(scenario.model.structure), f"model.structure {scenario.model.structure!r}"),
        (settings.scaling != "none", f"data.scaling {settings.scaling!r}"),
        (scenario.personalization.similarity_of == "outputs", 'personalization.similarity_of "outputs"'),
    ):
        if is_requested and not is_plain:
            raise CellfedError(
                f"{setting_description} needs rows that are one array of features and one of targets, with no `collate`"
            )
    if settings.missing or settings.window:
        raise CellfedError(
            "data.missing and data.window need one array of features, and numbers or one label as targets"
        )
    if settings.scaling == "subnode" and build_method(scenario).pools_rows:
        raise CellfedError('pooling rows under data.scaling "subnode" needs plain arrays')


def _build_collection_source(
    rows: RowsBySubnode, test_rows: RowsBySubnode, scenario: Scenario, metadata: Mapping[str, _SubnodeMetadata]
) -> ProvidedSource:
    """Build a source that splits a table of row indices into the concatenated collection."""
    collection = ConcatenatedCollection([entry.rows for entry in (*rows.values(), *test_rows.values())])
    offsets = iter(collection.offsets)

    def build_index_tables(split: RowsBySubnode) -> dict[str, tuple[Any, ...]]:
        return {
            name: (next(offsets) + np.arange(len(entry.rows)), np.zeros(len(entry.rows)), get_columns(entry))
            for name, entry in split.items()
        }

    def get_columns(entry: SubnodeRows) -> Mapping[str, Any]:
        """Return the split columns of `entry`, with zero weights if it has no labels. Other subnodes filter locally."""
        if not (tasks[scenario.data.task].labels and scenario.data.ignore_labels) or has_labelled_row(entry):
            return entry.split_columns
        return {**entry.split_columns, scenario.data.weight_column or DEFAULT_WEIGHT_COLUMN: np.zeros(len(entry.rows))}

    loading_overrides = {"task": "regression", "scaling": "none", "split": "random"}
    settings = scenario.get_loading_settings().model_copy(update=loading_overrides)
    index_tables = (build_index_tables(rows), build_index_tables(test_rows))
    return ProvidedSource(index_tables, settings, scenario.seed, metadata, collection)
