"""The Python interface to a run."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cellfed.cli.display import format_metric_lines, get_baseline_score
from cellfed.inference.model_set import ModelSet
from cellfed.traces.curves import read_round_rows
from cellfed.traces.filters import ALL_ROUNDS, Filter
from cellfed.traces.metrics import load_task_metric
from cellfed.traces.reader import open_trace
from cellfed_core.common.registry import load_plugins, plugin_scope
from cellfed_core.config import Scenario
from cellfed_core.config.loading import read_scenario
from cellfed_core.errors import CellfedError
from cellfed_core.methods.registry import build_method
from cellfed_core.storage.migrations.reports import upgrade_summary
from cellfed_core.storage.run_directory import RunDirectory, read_document
from cellfed_core.storage.versions import VersionStore

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from cellfed.inference.trained_model import ModelFactory, TrainedModel

Row = dict[str, Any]
"""A table is a list of rows, which both `pandas.DataFrame` and `polars.DataFrame` accept."""


@dataclass(frozen=True)
class Result:
    """The run in the directory `path`. A run that trained a custom module also needs its `factory`.

    Models are those of `version` or, by default, of the version that is active at each call. The metrics of the summary
    exist once the run has finished.
    """

    path: Path | str
    factory: "ModelFactory | None" = None
    version: int | None = None

    @cached_property
    def directory(self) -> RunDirectory:
        return RunDirectory.find_existing(Path(self.path))

    @cached_property
    def scenario(self) -> Scenario:
        return read_scenario(self.directory.scenario)

    @cached_property
    def summary(self) -> dict[str, Any]:
        """The contents of summary.json."""
        if not self.directory.summary.exists():
            state = (
                "is still training" if self.directory.is_live() else "stopped early; `cellfed run --resume` resumes it"
            )
            raise CellfedError(f"there are no results or models yet, as {self.directory.path} {state}")
        return upgrade_summary(read_document(self.directory.summary), self._compute_untrained_reason)

    def _compute_untrained_reason(self) -> str:
        has_individualized = any(row["individualized"] for row in self.rounds)
        return build_method(self.scenario).why_global_is_untrained(self.scenario, has_individualized)

    @property
    def mean(self) -> float | None:
        """The task's metric on test rows, averaged over the subnodes."""
        mean: float | None = self.summary["metric"]["mean"]
        return mean

    @property
    def worst(self) -> float | None:
        """The task's metric on the test rows of the subnode with the worst value."""
        worst: float | None = self.summary["metric"]["worst"]
        return worst

    @property
    def global_mean(self) -> float | None:
        """The value of `mean` if every subnode used the global model, or None if there is no complete global model."""
        mean: float | None = self.summary["metric"]["global_mean"]
        return mean

    @cached_property
    def global_untrained_reason(self) -> str:
        """The reason why the global model is unusable for prediction, or "" if it is usable."""
        reason = self.summary["global_untrained"]
        if not reason and self.scenario.model.buffers == "local" and self.global_mean is None:
            return "its running statistics stayed on the subnodes"
        return str(reason)

    @property
    def trivial(self) -> float | None:
        """The value of `mean` for the trivial baseline: the mean target, the majority class or a series' last value."""
        baseline = get_baseline_score(self.summary["metric"])
        return baseline[1] if baseline else None

    @cached_property
    def rounds(self) -> list[Row]:
        """The rows of rounds.csv."""
        return read_round_rows(self.directory)

    @property
    def subnodes(self) -> list[Row]:
        """One row per subnode: its `id` and its entries in the summary."""
        return [{"id": subnode, **entry} for subnode, entry in self.summary["subnodes"].items()]

    def trace(self, message: str | None = None, node: str | None = None, round: int | None = None) -> Iterator[Row]:
        """Iterate over the trace's records, optionally filtered by `message` (or event) name, `node` and `round`."""
        record_filter = Filter(
            nodes=() if node is None else [node],
            rounds=ALL_ROUNDS if round is None else range(round, round + 1),
            messages=() if message is None else [message],
        )
        return open_trace(self.directory).iter_records(record_filter)

    def list_versions(self) -> list[Row]:
        """Return one row per retained version, oldest first, with its metrics and whether it is `active`."""
        store, rows = VersionStore(self.directory), []
        active_version, pinned_version = store.get_active_version(), store.read_order().version
        for version in store.list_versions():
            with suppress(CellfedError, FileNotFoundError):  # A live run may have just deleted `version`.
                document = store.read_version(version)
                global_version = None if document["global_untrained"] else document["global_version"]
                rows.append((version, document["metric"], global_version, document["published_at"]))
        if not rows and self.directory.summary.exists():  # The run was stored without versions.
            active_version, modified_at = self.summary["rounds"], self.directory.summary.stat().st_mtime
            global_version = None if self.global_untrained_reason else active_version
            rows.append((self.summary["rounds"], self.summary["metric"], global_version, modified_at))
        return [
            {"version": version, "metric": metric["name"], "mean": metric["mean"], "worst": metric["worst"]}
            | {"global_version": global_version, "published_at": published_at}
            | {"active": version == active_version, "pinned": version == pinned_version}
            for version, metric, global_version, published_at in rows
        ]

    def roll_back(self, version: int | None) -> None:
        """Make `version` active, also on the subnodes of a live run, until a call with None releases it."""
        store = VersionStore(self.directory)
        if version is not None:
            store.read_version(version)
        elif not store.read_order().id:
            raise CellfedError(f"{self.directory.path} is not rolled back")
        store.write_order(version)

    def open_models(self, version: int | None = None) -> ModelSet:
        """Return the model files of `version`, or else of this result's version, or else of the active one."""
        version = self.version if version is None else version
        version = VersionStore(self.directory).get_active_version() if version is None else version
        version = self.summary["rounds"] if version is None else version  # raises if there are no models yet
        is_private = bool(self.scenario.privacy.active_setting)
        is_finished = self.directory.summary.exists()
        test_only = tuple(self.summary["metric"].get("test_only", ())) if is_finished else ()
        # Under the lifecycle, `models/` has the last global candidate, which may have been rejected.
        if not (is_finished and version == self.summary["rounds"]) or self.scenario.lifecycle.enabled:
            return ModelSet.open_version(self.directory, version, is_private, test_only)
        summary, directory, reason = self.summary, self.directory, self.global_untrained_reason
        return ModelSet(directory, directory, summary["rounds"], summary["subnodes"], reason, is_private, test_only)

    def model(
        self, subnode: str | int | None = None, plugins: Iterable[Path | str] | None = None, version: int | None = None
    ) -> "TrainedModel":
        """Load the model of `subnode`, or the global model if `subnode` is None, at `version` or the active one.

        Code that a run directory names is never loaded implicitly: pass the `plugins` that define a custom model.
        """
        path = self.open_models(version).find_file(None if subnode is None else str(subnode))
        from cellfed.inference.trained_model import TrainedModel

        with plugin_scope(plugin_paths := list(plugins or [])):
            load_plugins(plugin_paths)
            return TrainedModel(path, self.scenario.data, self.factory)

    def evaluate(
        self,
        path: Path | str | Mapping[Any, Any] | tuple[Any, ...],
        subnode: str | int | None = None,
        plugins: Iterable[Path | str] | None = None,
        targets: Iterable[str] = (),
        collate: Callable[[list[Any]], Any] | None = None,
        version: int | None = None,
    ) -> dict[str, Any]:
        """Score labelled rows, and return `metric` (as in the summary), `all_rows` (pooled) and `subnodes`.

        Args:
            path: A file, a directory, or any `data` that `simulate` accepts. A single `(features, targets)` pair or
                dataset gets the id "test".
            subnode: The subnode whose model scores all rows. By default, a member's rows use its model, and all other
                rows use the global model.
            plugins: The files that define a custom model.
            targets: The target columns, if the run does not name them.
            collate: The function that combines a dataset's items into a batch.
            version: The version whose models are scored; by default the active one.
        """
        from cellfed.inference.evaluation import evaluate

        data = Path(path) if isinstance(path, str | PathLike) else path if isinstance(path, Mapping) else {"test": path}
        with plugin_scope(plugin_paths := list(plugins or [])):
            load_plugins(plugin_paths)
            run = replace(self, version=self.open_models(version).version)
            return evaluate(run, data, None if subnode is None else str(subnode), list(targets), collate)

    def plot(self) -> "Figure":
        """Plot the mean, the worst subnode's and the global model's metric, by round and by emulated time."""
        from matplotlib.figure import Figure

        figure = Figure(figsize=(9, 3.5), layout="constrained")
        rows = [row for row in self.rounds if row["mean"] is not None]
        panels = figure.subplots(1, 2, sharey=True)
        for axes, column, label in zip(panels, ("round", "emulated_s"), ("round", "emulated time (s)"), strict=True):
            for series in ("mean", "worst"):
                axes.plot([row[column] for row in rows], [row[series] for row in rows], label=series)
            if global_rows := [row for row in rows if row.get("global_mean") not in (None, row["mean"])]:
                global_means = [row["global_mean"] for row in global_rows]
                axes.plot([row[column] for row in global_rows], global_means, label="global model")
            axes.set_xlabel(label)
            axes.grid(alpha=0.3)
        panels[0].set_ylabel(load_task_metric(self.directory).label, parse_math=False)
        panels[0].legend()
        return figure

    def __str__(self) -> str:
        return "\n".join([f"{self.summary['rounds']} rounds, in {self.path}", *format_metric_lines(self.summary)])

    def __repr__(self) -> str:
        return f"Result({str(self.path)!r})"
