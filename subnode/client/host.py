"""The resources and settings shared by the subnodes of one process."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from cellfed_core.config import SubnodeSettings
from cellfed_core.data.shard import Source
from cellfed_core.errors import CellfedError
from cellfed_core.storage.run_directory import encode_file_name, format_model_file_name
from cellfed_core.transport.link import Link, LinkFactory, Receiver
from subnode.client.identity import generate_identity, load_or_create_identity
from subnode.client.local_state import LocalStateStore
from subnode.execution.executor import CohortExecutor
from subnode.learners.echo import EchoLearner
from subnode.learners.learner import Learner
from subnode.privacy.final_model import get_unoccupied_path
from subnode.serving.history import ModelHistory

if TYPE_CHECKING:
    from subnode.learners.shared_network import NetworkCache

read_settings = lru_cache(maxsize=1)(SubnodeSettings.model_validate_json)


@dataclass
class Host:
    """The connection factory, executor, directories and defaults shared by the subnodes of one process."""

    connect: LinkFactory
    receiver: Receiver
    executor: CohortExecutor
    state_directory: Path | None = None
    """The directory for optimizer state and personal models; None keeps them in memory only."""
    saves_every_round: bool = True
    keeps_state: bool = False
    """Retain the state directory when training ends, so that the run can be extended."""
    model_directory: Path | None = None
    """The directory for final models under `[privacy]`. The default is a per-run directory beside `state_directory`."""
    always_saves_models: bool = False
    """Save final models in `model_directory` also without `[privacy]`."""
    is_standalone: bool = False
    """The subnodes were started separately from the run, so each keeps its active model in `model_directory`."""
    on_history_opened: Callable[[str, Path], None] = lambda _subnode_id, _directory: None
    """Called with a subnode's id and the directory of its model history, once the run is known."""
    source: Source | None = None
    """Overrides the scenario's data source."""
    private_tests: Path | None = None
    """The test file of a subnode that has a private data file."""
    mu: float = 0.01
    """The proximal coefficient that is used if the training instruction has no `mu`."""
    capability: float = 0.0
    connect_timeout_s: float = 10.0
    """The timeout for the first connection to the central node."""
    reconnect_timeout_s: float = 600.0
    """The timeout for reconnecting to the central node."""
    connect_to: Callable[[str], Awaitable[Link]] | None = None
    """Connects to the central node at an address, in a run that has several."""
    fallback_addresses: Sequence[str] = ()
    """Central node addresses that are tried in order, through `connect_to`, when `connect` fails."""
    on_multiple_cells: Callable[[], None] = lambda: None
    """Called when the run has several central nodes, so that an unresponsive one times out and another is tried."""
    _sources: dict[str, Source] = field(default_factory=dict)

    @cached_property
    def identity(self) -> bytes:
        return load_or_create_identity(self.state_directory) if self.state_directory else generate_identity().encode()

    @cached_property
    def networks(self) -> "NetworkCache":
        import torch

        from subnode.learners.shared_network import NetworkCache

        # Multiple threads would reorder floating-point sums, which makes results machine-dependent.
        torch.set_num_threads(1)
        return NetworkCache()

    def get_model_path(self, run_id: str, subnode_id: str) -> Path | None:
        """Return the path of the final model of `subnode_id` in `run_id`, or None if no directory is configured."""
        default_directory = self.state_directory and self.state_directory.with_name("models") / encode_file_name(
            f"run-{run_id}"
        )
        directory = self.model_directory or default_directory
        return directory and directory / format_model_file_name(subnode_id)

    def open_history(self, run_id: str, subnode_id: str, settings: SubnodeSettings) -> ModelHistory:
        """Return the model history of `subnode_id` in `run_id`. It is on disk unless the run directory suffices."""
        is_stored = self.is_standalone or settings.lifecycle.enabled or settings.privacy.active_setting
        path = self.get_model_path(run_id, subnode_id) if is_stored else None
        path = get_unoccupied_path(path, run_id) if path and self.is_standalone else path
        history = ModelHistory(run_id, path, self.is_standalone, self.saves_every_round)
        if history.directory:
            self.on_history_opened(subnode_id, history.directory)
        return history

    def open_learner(
        self,
        settings_json: str,
        subnode_id: str,
        surroundings: str,
        private_path: Path | None,
        state: LocalStateStore,
        period: int = 0,
    ) -> Learner:
        """Create the learner for `subnode_id` and the task in `settings_json`.

        Its rows come from `private_path` if set, and otherwise from the run's data source for `surroundings`. `state`
        stores the split into training, validation and test rows. Rows that it does not know arrive in `period`.
        """
        settings = read_settings(settings_json)
        if settings.data.task == "echo":
            return EchoLearner(subnode_id)
        if settings.data.task == "reinforcement":
            from subnode.learners.reinforcement.learner import PolicyLearner

            if private_path:
                raise CellfedError("this run learns from episodes, so a subnode cannot use a private data file")
            return PolicyLearner(subnode_id, surroundings, settings, self.networks)
        from cellfed_core.data.sources import open_source
        from subnode.client.row_sources import open_private_stream, open_shared_stream, open_source_stream
        from subnode.learners.supervised import SupervisedLearner

        if private_path:
            stream = open_private_stream(settings, subnode_id, private_path, self.private_tests, state, period)
        elif not self.source and settings.data.source == "table":
            stream = open_shared_stream(settings, subnode_id, surroundings, state, period)
        else:
            if settings_json not in self._sources:
                self._sources = {
                    settings_json: self.source or open_source(settings.get_loading_settings(), settings.seed)
                }
            stream = open_source_stream(settings, self._sources[settings_json], subnode_id, surroundings, state)
        flips_labels = settings.attack.kind == "label_flip" and settings.attack.is_attacker(subnode_id)
        return SupervisedLearner(stream, settings, self.networks, flips_labels)
