"""Publishes model versions while a run trains, and relays the operator's rollback orders."""

import math
import statistics
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from cellfed_core.coordination.backhaul import decode_model
from cellfed_core.coordination.cells import CellClient, split_by_cell
from cellfed_core.coordination.member import Member
from cellfed_core.coordination.reports.models import GlobalModelStatus, ModelFileWriter
from cellfed_core.coordination.reports.writer import ReportWriter
from cellfed_core.coordination.signalling import SignalRelay
from cellfed_core.coordination.variants.registry import Variant, VariantRegistry
from cellfed_core.models.tasks import tasks
from cellfed_core.protocol import pb
from cellfed_core.protocol.framing import FramedMessage, ProtocolError
from cellfed_core.protocol.layout import Layout, Vectors
from cellfed_core.storage.run_directory import RunDirectory
from cellfed_core.storage.versions import VersionStore, link_file
from cellfed_core.tracing.writer import TraceWriter

# Without `lifecycle.enabled`, the interval between publications is this multiple of the last one's duration.
LIVE_INTERVAL_FACTOR, SIMULATED_INTERVAL_FACTOR = 40, 100
MIN_SIMULATED_INTERVAL_S = 5.0
# The estimates for the duration of the first publication.
SECONDS_PER_FILE, BYTES_PER_S = 0.001, 2e8
# Bounds the subnodes' models that are in memory at once.
MAX_BATCH_BYTES, MAX_BATCH_SIZE = 64 << 20, 1000


@dataclass
class VersionPublisher:
    """Writes `versions/` in the run directory.

    The global model of version N is fetched after round N, and published after round N + 1, in which the subnodes have
    received and measured it.
    """

    cells: CellClient
    fetch_global_model: Callable[[str, Layout], Awaitable[Vectors]]
    get_untrained_reason: Callable[[bool], str]
    variants: VariantRegistry
    reports: ReportWriter
    files: ModelFileWriter
    trace: TraceWriter
    trace_name: str
    is_live: bool

    def __post_init__(self) -> None:
        self._scenario, self._store = self.files.scenario, VersionStore(self.files.directory)
        self._registry, self._progress = self.reports.registry, self.reports.progress
        self._is_compared = self._scenario.lifecycle.enabled
        self._global_models: dict[int, Vectors] = {}
        self._published_at, self._duration_s = time.monotonic(), 0.0
        self._activation_count = self._count_activations()
        self._idle_round_count, self._idle_version = self._progress.idle_rounds, 0
        self._order_id, self._informed_ids = "", set[str]()

    async def synchronize(self) -> None:
        """Publish a version if one is due, and relay a new rollback order. Call this between rounds."""
        start_time = time.monotonic()
        if (version := self._select_version()) is not None:
            await self._publish_version(version)
            self._published_at = time.monotonic()
            self._duration_s = self._published_at - start_time
        await self._fetch_if_due()
        await self._relay_order()

    async def start(self) -> None:
        """Fetch the global model that a resumed run's subnodes compare next."""
        if self._is_compared:
            await self._fetch_if_due()

    async def _fetch_if_due(self) -> None:
        finished_rounds = self._progress.finished_rounds
        oldest_version = finished_rounds - self._is_compared
        self._global_models = {key: model for key, model in self._global_models.items() if key >= oldest_version}
        # An idle round repeats the models, and its version would only evict an older one.
        if self._scenario.privacy.epsilon and self._progress.idle_rounds > self._idle_round_count:
            self._idle_round_count, self._idle_version = self._progress.idle_rounds, finished_rounds
        if finished_rounds not in (0, self._idle_version, *self._global_models) and self._is_due():
            variant = self._get_first_variant()
            self._global_models[finished_rounds] = (
                await self.fetch_global_model(variant.id, variant.layout) if variant.federated_parts else {}
            )

    def publish_final_version(self) -> None:
        """Publish the files in `models/` as the last version."""
        version, directory = self._progress.finished_rounds, self.files.directory
        staging, previous = self._store.create_staging_directory(), self._read_previous(version)
        for path in directory.models.glob("*.safetensors"):
            link_file(path, staging.models / path.name)
        reason = self._get_global_refusal(self.files)
        description = {"global_version": version, "global_untrained": reason}
        if previous and not self._is_global_accepted(version):
            staging.get_model_path().unlink(missing_ok=True)
            description = self._link_global_model(previous, staging)
        self._commit_version(version, staging, description, dict.fromkeys(self._registry.members, ""))

    def _is_due(self) -> bool:
        if self._is_compared:
            return True
        file_count = len(self._registry.members) + 1
        duration_s = self._duration_s or file_count * (SECONDS_PER_FILE + self._get_model_bytes() / BYTES_PER_S)
        elapsed_s = time.monotonic() - self._published_at
        if not self.is_live:
            return elapsed_s >= max(SIMULATED_INTERVAL_FACTOR * duration_s, MIN_SIMULATED_INTERVAL_S)
        return elapsed_s >= LIVE_INTERVAL_FACTOR * duration_s or 2 * duration_s < self._scenario.federation.min_round_s

    def _select_version(self) -> int | None:
        """Return the version to publish now: after any activation or, if subnodes report none, the fetched one."""
        finished_rounds = self._progress.finished_rounds
        if not self._is_compared or self._scenario.privacy.epsilon:
            version = finished_rounds - 1
            is_published = self._is_compared and version in self._store.list_versions()
            return version if version in self._global_models and not is_published else None
        if (activation_count := self._count_activations()) == self._activation_count:
            return None
        self._activation_count = activation_count
        reported_version = max(member.reported_version for member in self._registry.members.values())
        return min(reported_version, finished_rounds)

    async def _publish_version(self, version: int) -> None:
        staging, previous = self._store.create_staging_directory(), self._read_previous(version)
        files = replace(self.files, directory=staging, is_retained=lambda _: False, global_status=GlobalModelStatus())
        previous_digests = {subnode: entry["digest"] for subnode, entry in previous.get("subnodes", {}).items()}
        digests, state = await self._collect_models(version, previous.get("version"), previous_digests, files)
        for subnode in previous_digests.keys() - digests.keys():
            if (path := self._store.get_directory(previous["version"]).get_model_path(subnode)).exists():
                link_file(path, staging.get_model_path(subnode))
                digests[subnode] = previous_digests[subnode]
        global_model = self._global_models.get(version)
        if global_model and all(map(_is_finite, global_model.values())) and self._is_global_accepted(version):
            files.save_model_file(self._get_first_variant(), None, global_model, state)
            description = {"global_version": version, "global_untrained": self._get_global_refusal(files)}
        else:
            description = self._link_global_model(previous, staging)
        self._commit_version(version, staging, description, digests)
        if self._is_compared:
            global_version = description["global_version"]
            self.trace.record_event(
                "VersionPublished", "", self.trace_name, version=version, global_version=global_version
            )
            self._release_after_activation()

    async def _collect_models(
        self, version: int, previous_version: int | None, known_digests: dict[str, str], files: ModelFileWriter
    ) -> tuple[dict[str, str], pb.SavedState]:
        """Save the subnodes' changed models with `files`. Return their digests, and the module state of one of them."""
        members = [member for member in self._registry.list_active_members() if member.keeps_versions]
        batch_size = max(1, min(MAX_BATCH_SIZE, MAX_BATCH_BYTES // max(self._get_model_bytes(), 1)))
        digests, states = {}, {"": pb.SavedState()}

        def build_request(subnode: str) -> bytes:
            request = pb.PublicationRequest(version=version, known_digest=known_digests.get(subnode, ""))
            if previous_version is not None and not self._is_compared:
                request.previous_version = previous_version
            return FramedMessage.from_body(request).header

        for start in range(0, len(members), batch_size):
            ids_by_cell = split_by_cell(self._get_cells(members[start : start + batch_size]))
            fields = {
                cell: {"signals": {subnode: build_request(subnode) for subnode in subnodes}}
                for cell, subnodes in ids_by_cell.items()
            }
            for report in (await self.cells.run_step(pb.CELL_STEP_PUBLISH, fields_by_cell=fields)).values():
                for message in report.get_messages(pb.PublishedModel):
                    body = message.body
                    variant = self.variants[self._registry.members[body.subnode].variant]
                    if {header.part for header in body.parts} == variant.layout.keys() - {pb.PART_FROZEN}:
                        with suppress(ProtocolError):  # A malformed model leaves the subnode's previous one in place.
                            model = decode_model(variant.layout, body.parts, message.payload)
                            files.save_model_file(variant, body.subnode, model, body.saved_state)
                            digests[body.subnode], states[body.subnode] = body.digest, body.saved_state
        return digests, states[max(states)]

    def _is_global_accepted(self, version: int) -> bool:
        """Return whether at least half of the subnodes that compared the global model of `version` found it better."""
        if not self._is_compared or self._scenario.privacy.epsilon:
            return True
        members = self._registry.members.values()
        votes = [member.global_is_better for member in members if member.compared_global_version == version]
        return bool(votes) and 2 * sum(votes) >= len(votes)

    def _link_global_model(self, previous: dict[str, Any], staging: RunDirectory) -> dict[str, Any]:
        if previous and (path := self._store.get_directory(previous["version"]).get_model_path()).exists():
            link_file(path, staging.get_model_path())
        return {key: previous.get(key) for key in ("global_version", "global_untrained")}

    def _commit_version(
        self, version: int, staging: RunDirectory, description: dict[str, Any], digests: dict[str, str]
    ) -> None:
        task, members = tasks[self._scenario.data.task], self._registry.members
        subnodes = {
            subnode: {
                "type": member.type,
                "metric": member.metrics.get(task.metric),
                "digest": digests.get(subnode, ""),
            }
            for subnode, member in sorted(members.items())
        }
        metrics = [member.metrics for member in self._registry.list_active_members()]
        values = [member_metrics[task.metric] for member_metrics in metrics if task.metric in member_metrics]
        is_measured = bool(values) and math.isfinite(sum(values))
        metric = {
            "name": task.metric,
            "mean": statistics.fmean(values) if is_measured else None,
            "worst": (min if task.higher_is_better else max)(values) if is_measured else None,
        }
        document = {"version": version, "published_at": time.time(), **description, "metric": metric}
        version_bytes = self._get_model_bytes() * (len(members) + 1)
        self._store.commit_version(staging, document | {"subnodes": subnodes}, version_bytes)

    async def _relay_order(self) -> None:
        if not (order := self._store.read_order()).id:
            return
        if order.id != self._order_id:
            self._order_id, self._informed_ids = order.id, set()
        members = (member for member in self._registry.list_active_members() if member.keeps_versions)
        if cohort := self._get_cells(member for member in members if member.id not in self._informed_ids):
            command = pb.RollbackCommand(version=order.version, order=order.id)
            responses, _ = await SignalRelay(self.cells.run_step, cohort, "").send_requests(
                dict.fromkeys(cohort, command)
            )
            self._informed_ids |= responses.keys()

    def _release_after_activation(self) -> None:
        """Make the newest version active once a subnode has left the pinned one, which it does only if that fails."""
        order, members = self._store.read_order(), self._registry.members.values()
        if order.version is not None and order.id == self._order_id and any(member.has_left_pin for member in members):
            self._store.write_order(None, order.id)

    def _read_previous(self, version: int) -> dict[str, Any]:
        """Return the document that `version` inherits unchanged models from: the active one, or {} if there is none."""
        previous_version = max((number for number in self._store.list_versions() if number <= version), default=None)
        if self._is_compared and (pinned_version := self._store.read_order().version) in self._store.list_versions():
            previous_version = pinned_version
        return {} if previous_version is None else self._store.read_version(previous_version)

    def _count_activations(self) -> int:
        return sum(member.activation_count for member in self._registry.members.values())

    def _get_first_variant(self) -> Variant:
        return next(iter(self.variants.values()))

    def _get_model_bytes(self) -> int:
        return sum(part.raw_size for part in self._get_first_variant().layout.values())

    def _get_global_refusal(self, files: ModelFileWriter) -> str:
        """Return the reason why the global model that `files` saved is unusable, or ""."""
        has_individualized = any(member.individualized for member in self._registry.members.values())
        if reason := self.get_untrained_reason(has_individualized) or files.global_status.get_refusal_reason():
            return reason
        has_local_buffers = self._scenario.model.buffers == "local" and pb.PART_KEPT in self._get_first_variant().layout
        return "its running statistics stayed on the subnodes" * has_local_buffers

    def _get_cells(self, members: Iterable[Member]) -> dict[str, int]:
        """Return the central node's index for each of `members`. A single central node may emulate several cells."""
        return {member.id: member.cell * (self._scenario.federation.central_nodes > 1) for member in members}


def _is_finite(vector: Any) -> bool:
    return math.isfinite(float(abs(vector).max(initial=0)))
