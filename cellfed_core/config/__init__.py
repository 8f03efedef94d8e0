"""The scenario model, which contains every setting of a run."""

from typing import Any, Self

from pydantic import Field, JsonValue, model_validator

from cellfed_core.config.schema.attack import Attack
from cellfed_core.config.schema.cells import Backhaul, apply_multi_cell_defaults
from cellfed_core.config.schema.data import ROW_GENERATORS, Data, IsolatedData
from cellfed_core.config.schema.federation import (
    ALL_SUBNODES,
    Attach,
    Downlink,
    Event,
    Federation,
    Limits,
    LinkDirection,
    Personalization,
    Stopping,
    Tests,
    Uplink,
)
from cellfed_core.config.schema.learning import Model, Training
from cellfed_core.config.schema.lifecycle import Lifecycle
from cellfed_core.config.schema.privacy import Privacy
from cellfed_core.config.schema.radio import Radio, Selection
from cellfed_core.config.schema.reinforcement import Reinforcement
from cellfed_core.config.schema.section import Section
from cellfed_core.config.schema.simulation import Simulation
from cellfed_core.config.task_defaults import apply_task_defaults


class SubnodeSettings(Section):
    """The part of a scenario that is sent to subnodes."""

    seed: int = Field(default=0, ge=0, lt=2**63)
    """The seed from which all randomness is derived."""
    rounds: int = Field(default=60, ge=1, lt=2**31)
    """The maximum number of training rounds or, under `lifecycle.enabled`, those of the initial training."""
    methods: dict[str, dict[str, JsonValue]] = Field(default_factory=dict)
    """[Method-specific settings](methods.md), keyed by method name, as in `methods.ifca.clusters = 4`."""
    data: Data
    federation: Federation = Field(default_factory=Federation)
    personalization: Personalization = Field(default_factory=Personalization)
    training: Training = Field(default_factory=Training)
    reinforcement: Reinforcement | None = None
    uplink: Uplink = Field(default_factory=Uplink)
    privacy: Privacy = Field(default_factory=Privacy)
    attack: Attack = Field(default_factory=Attack)
    limits: Limits = Field(default_factory=Limits)
    lifecycle: Lifecycle = Field(default_factory=Lifecycle)

    def get_loading_settings(self) -> Data:
        """Return the `data` section with which the subnodes' rows must be loaded."""
        is_growing = self.lifecycle.enabled and self.data.source == "table" and not self.data.replay_by
        data = self.data.model_copy(update={"growing": True}) if is_growing else self.data
        return IsolatedData(**dict(data)) if self.privacy.epsilon else data

    @property
    def is_continuous(self) -> bool:
        """Whether the run continues after `rounds`, and checks for new rows in every round."""
        return self.lifecycle.enabled or bool(self.data.replay_by)

    @property
    def streams_generated_rows(self) -> bool:
        """Whether a generator adds rows in every round. A scripted move then changes only the new rows."""
        return self.lifecycle.enabled and self.data.source in ROW_GENERATORS

    @property
    def budgeted_rounds(self) -> int:
        """The number of training rounds over which `privacy.epsilon` is spent."""
        lifecycle = self.lifecycle
        return self.rounds + lifecycle.enabled * lifecycle.private_retrainings * lifecycle.retraining_rounds

    @property
    def sum_only_setting(self) -> str:
        """The setting under which the management node receives only the weighted sum of the uploads, or ""."""
        cell_setting = "federation.cell_rounds above 1" if self.federation.cell_rounds > 1 else ""
        return (
            'uplink.access = "analog"'
            if self.uplink.access == "analog"
            else self.privacy.active_setting or cell_setting
        )


class Scenario(SubnodeSettings):
    """Every setting of a run."""

    plugins: list[str] = Field(default_factory=list)
    """Python files, relative to the scenario, that register custom methods, models, tasks, policies and so on."""
    model: Model = Field(default_factory=Model)
    tests: Tests = Field(default_factory=Tests)
    attach: Attach = Field(default_factory=Attach)
    downlink: Downlink = Field(default_factory=Downlink)
    stopping: Stopping = Field(default_factory=Stopping)
    selection: Selection = Field(default_factory=Selection)
    radio: Radio | None = None
    backhaul: Backhaul = Field(default_factory=Backhaul)
    simulation: Simulation = Field(default_factory=Simulation)
    events: list[Event] = Field(default_factory=list)

    @model_validator(mode="before")
    @classmethod
    def _apply_dependent_defaults(cls, values: Any) -> Any:
        return apply_multi_cell_defaults(apply_task_defaults(values)) if isinstance(values, dict) else values

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        if self.tests.configured and not self.tests.every:
            raise ValueError("tests.configured needs a period in tests.every")
        if any(event.action == "move" and not event.surroundings for event in self.events):
            raise ValueError("a move in [[events]] needs surroundings")
        if any(event.subnode == ALL_SUBNODES and event.action != "move" for event in self.events):
            raise ValueError(f"only a move in [[events]] can have the subnode {ALL_SUBNODES!r}")
        is_streamed = self.streams_generated_rows
        if any(event.over_rounds > 1 and not (is_streamed and event.action == "move") for event in self.events):
            raise ValueError("over_rounds in [[events]] needs a move, a generated data.source and lifecycle.enabled")
        if self.privacy.epsilon and (self.training.auto_tune or self.stopping.plateau_rounds):
            key = "training.auto_tune" if self.training.auto_tune else "stopping.plateau_rounds"
            raise ValueError(f"{key} depends on validation losses, which privacy.epsilon does not account for")
        self.selection._limits_paoi_wait = self.has_compact_adaptive_encoding
        return self

    @property
    def has_compact_adaptive_encoding(self) -> bool:
        """Whether `adaptive` runs under int8 in both directions, which sends updates and trial models as `huffman`."""
        is_int8 = self.uplink.compression == self.downlink.compression == "int8"
        return is_int8 and self.uplink.bits != 8 and self.federation.method == "adaptive" and not self.sum_only_setting

    def get_effective_link(self, link: LinkDirection) -> LinkDirection:
        """Return the encoding of the uploads or trial models whose configured encoding is `link`."""
        is_replaced = self.has_compact_adaptive_encoding and link.compression == "int8"
        bits = link.bits or (3 if isinstance(link, Uplink) else 5)  # Trial models have no error feedback.
        return link.model_copy(update={"compression": "huffman", "bits": bits}) if is_replaced else link

    @model_validator(mode="after")
    def _validate_counts(self) -> Self:
        federation, radio, cell_count = self.federation, self.radio, self.federation.central_nodes
        if federation.cell_rounds > 1 and cell_count == 1:
            raise ValueError("federation.cell_rounds above 1 needs federation.central_nodes above 1")
        if radio and 1 < cell_count != radio.cells:
            raise ValueError(
                f"radio.cells is {radio.cells}, but federation.central_nodes is {cell_count}; leave it out"
            )
        buffer_size = federation.buffer if federation.timing == "buffered" else None
        if radio and radio.resource_blocks and self.uplink.access != "analog":
            for key, upload_count in (("quorum", federation.quorum), ("buffer", buffer_size or 0)):
                if upload_count > radio.resource_blocks * cell_count:
                    raise ValueError(f"federation.{key} exceeds radio.resource_blocks, so no round could finish")
        if buffer_size and federation.quorum > buffer_size:
            raise ValueError("federation.quorum exceeds federation.buffer, so no round could finish")
        return self

    def dump_subnode_settings(self) -> str:
        """Return the `SubnodeSettings` part of the scenario as JSON."""
        return self.model_dump_json(include=set(SubnodeSettings.model_fields))
