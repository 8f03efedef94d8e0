"""The sections that configure the federation protocol."""

from typing import Literal, Self

from pydantic import Field, PositiveInt, model_validator

from cellfed_core.config.schema.section import Section

PayloadForm = Literal["weights", "difference"]
ALL_SUBNODES = "*"


class Federation(Section):
    """The method, the members and the rounds."""

    method: str = "adaptive"
    """One of the [built-in methods](methods.md), such as `fedavg`, `scaffold` or `ditto`, or a custom method."""
    subnodes: PositiveInt | None = None
    """The number of initial subnodes, by default one per shard. Further subnodes attach later."""
    central_nodes: int = Field(default=1, ge=1, le=1000)
    """The number of central nodes, [one per cell](cells.md), under one AI model management node."""
    cell_rounds: PositiveInt = 1
    """Each cell combines its own uploads for this many rounds, before the management node combines the cells."""
    cell_capacity: PositiveInt | None = None
    """A central node that serves this many subnodes rejects handovers."""
    topology: Literal["relay", "direct"] = "relay"
    """Whether the AI model management node or the central node computes the federated models."""
    groups: Literal["everyone", "cell", "capability"] = "everyone"
    """Which subnodes share a multicast resource."""
    capability_bounds: list[float] = Field(default=[1000.0, 5000.0])
    """`capability` groups: the boundaries between them, in samples per second."""
    resources_by: Literal["central", "management"] = "central"
    """Which node configures resources."""
    aggregator: str = "mean"
    """`mean` (weighted by samples), a [robust aggregator](robustness.md) such as `multi_krum`, or a custom one."""
    trim_fraction: float = Field(default=0.4, ge=0, le=0.5)
    """`trimmed_mean`, `krum`, `multi_krum`: the fraction of a round's uploads that may come from attackers."""
    reject_outliers: bool = True
    """Reject an upload whose update is [far larger](security.md) than the others', before the aggregator sees it."""
    server_momentum: float | None = Field(default=None, ge=0, lt=1)
    """The maximum server momentum on shared models; the default depends on the method, and is 0.7 or 0."""
    decay: float = Field(default=0.0, ge=0, lt=1)
    """The fraction of the previous global model that is retained in the next."""
    fedprox_mu: float = Field(default=0.01, ge=0)
    """`fedprox`: the weight of the distance to the received model."""
    ditto_mu: float = Field(default=0.05, ge=0)
    """`ditto`: the weight of the personal model's distance to the global one."""
    timing: Literal["synchronous", "buffered"] = "synchronous"
    """Whether a round waits for all selected subnodes, or [ends after `buffer` uploads](radio.md#buffered-rounds)."""
    buffer: PositiveInt | None = None
    """`buffered`: the uploads that end a round; by default a quarter of the subnodes that can train at once.

    Under `privacy.epsilon`, the default is half.
    """
    max_staleness: int = Field(default=50, ge=0)
    """`buffered`: a round also waits for any upload that would otherwise miss more than this many rounds."""
    quorum: PositiveInt = 1
    """A round with fewer valid uploads is repeated. A smaller selection is padded with the oldest subnodes by age."""
    deadline_s: float = Field(default=1800.0, gt=0)
    """The response timeout. A subnode that exceeds it is dropped, and may attach again."""
    min_round_s: float = Field(default=0.0, ge=0)
    """The minimum round duration of a live run, to allow time for monitoring and attaching."""
    measure_every: int = Field(default=1, ge=0)
    """Rounds between measurements on test rows; 0 measures only at the end."""


class Personalization(Section):
    """How individualized models are mixed."""

    first_type: Literal["global", "individualized"] = "global"
    """The model type of the initial subnodes, until a test changes it."""
    similarity: Literal["cosine", "euclidean"] = "cosine"
    """The similarity measure between two subnodes."""
    similarity_of: Literal["weights", "outputs"] = "weights"
    """What is compared: weights, or outputs on a random probe input."""
    mix: Literal["weights", "differences"] = "weights"
    """Mix the local models, or add a mix of their updates to the previous individualized model."""
    sharpness: float = Field(default=10.0, ge=0)
    """How strongly similar subnodes are preferred."""
    neighbours: PositiveInt = 16
    """The number of nearest subnodes in a mix."""
    own_shares: list[float] = Field(default=[0.0, 0.5, 0.8, 1.0], min_length=1, max_length=32)
    """The candidate values of a subnode's self-weight in its mix, among which the `compare` rule chooses."""
    own_share: float = Field(default=0.8, ge=0, le=1)
    """The self-weight until a test has chosen one."""
    global_takes: Literal["steps", "updates", "models"] = "steps"
    """An individualized subnode's contribution to the global model: some of its steps, its update, or its model."""
    global_steps: float = Field(default=0.5, gt=0, lt=1)
    """Under `steps`: the fraction of an individualized subnode's steps that train the global model."""
    individualized_weight: float = Field(default=1.0, ge=0, le=1)
    """Scales the weight of individualized subnodes in the global model."""
    mu: float | Literal["subnode"] = 0.0
    """Adds mu * ||w - w_received||^2 to an individualized subnode's loss. `subnode` uses the subnode's `--mu`."""

    @model_validator(mode="after")
    def _validate_ranges(self) -> Self:
        if not all(0 <= fraction <= 1 for fraction in self.own_shares):
            raise ValueError("own_shares must lie between 0 and 1")
        if self.mu != "subnode" and self.mu < 0:
            raise ValueError("mu must not be negative")
        return self


class Tests(Section):
    """When subnodes are tested, what they report, and how their model type is decided. Used by `adaptive`."""

    rule: str = "compare"
    """`compare`, `threshold`, `compare_then_threshold`, `threshold_then_compare`, `global_only`, `own_only`, custom."""
    result: Literal["losses", "flag", "winner", "silent"] = "losses"
    """The content of a test result. `silent` sends the losses, or nothing if the test is passed."""
    every: int = Field(default=5, ge=0)
    """The test period in rounds, with a final test after the last round; 0 disables these tests."""
    min_rounds: int = Field(default=4, ge=0)
    """A periodic test waits until the subnode has trained in this many rounds since its last, or in `every`."""
    rounds: list[PositiveInt] = Field(default_factory=list)
    """Also test at the start of these rounds."""
    configured: bool = False
    """Signal the period once; results are then piggybacked on the uploads."""
    anomaly_factor: float = Field(default=3.0, ge=0)
    """A subnode reports a loss this many times its previous one (or the median, if larger); 0 disables reports."""
    on_management_request: bool = False
    """Let the management node request tests of subnodes whose updates are outliers."""
    threshold: float | None = None
    """The loss threshold; by default `threshold_factor` times the members' median validation loss."""
    threshold_factor: float = Field(default=1.5, gt=0)
    """See `threshold`."""
    margin: float = Field(default=0.02, ge=0)
    """Relative gains up to this value are a tie, which selects the global model."""
    standard_errors: float = Field(default=1.5, ge=0)
    """For a global subnode, the margin grows by this many standard errors of the gain."""
    prior_rows: float = Field(default=30, ge=0)
    """The weight of similar subnodes' gains, as an equivalent number of local validation rows."""
    max_switches: int | None = Field(default=None, ge=0)
    """At most this many subnodes change type in a round, in descending order of loss."""
    trial_compression: str = "int8"
    """The compression of trial models, as in `downlink.compression` and with its `keep` and `bits`."""


class Attach(Section):
    """How subnodes that attach during training are admitted."""

    threshold: float | None = None
    """A loss above this admits as individualized; by default `threshold_factor` times the members' median."""
    threshold_factor: float = Field(default=2.0, gt=0)
    """See `threshold`."""
    catch_up_cap: PositiveInt = 400
    """The maximum number of iterations that a new individualized subnode trains before its first upload."""
    start_from: Literal["global", "initial"] = "global"
    """The model from which catch-up training starts."""


class LinkDirection(Section):
    """The encoding settings common to the uplink and the downlink."""

    form: PayloadForm = "weights"
    """Weights, or the difference from the version that the receiver has."""
    individualized_form: PayloadForm | None = None
    """The form of a split model's individualized layers, where it differs."""
    compression: str = "none"
    """`none`, `float16`, `int8`, `huffman`, `qsgd`, `sign`, `topk` or [a custom compressor](compression.md)."""
    bits: int | None = Field(default=None, ge=2, le=8)
    """The bits per value of `qsgd` and `huffman`: 4, or 3 for [`adaptive` under int8](compression.md)."""
    keep: float = Field(default=0.05, gt=0, le=1)
    """The fraction of values that `topk` retains."""


class Uplink(LinkDirection):
    """How models are transmitted from the subnodes."""

    access: Literal["orthogonal", "analog"] = "orthogonal"
    """One resource block per subnode, or [simultaneous transmission](radio.md#analog-sums) summed over the air."""
    analog_scheme: str = "truncated_inversion"
    """`analog`: the [scheme](radio.md#analog-schemes): `truncated_inversion`, `min_mse`, `beamforming` or custom."""
    antennas: int = Field(default=4, ge=1, le=64)
    """`beamforming`: the number of receive antennas at a site."""
    cutoff: float = Field(default=0.1, ge=1e-6, le=5)
    """`truncated_inversion`: a value is not sent if fading reduces the gain below this fraction of its mean."""
    estimate_error: float = Field(default=0.0, ge=0, lt=1)
    """`analog`: the channel estimation error, as a fraction of the channel's power."""
    repetitions: int | None = Field(default=None, ge=1, le=64)
    """`analog`: how often the sum is sent; by default as often as `min_snr_db` needs, up to 64 times."""
    min_snr_db: float = Field(default=0.0, ge=-100, le=100)
    """`analog`: the minimum signal-to-noise ratio of the sum at the receiver."""


class Downlink(LinkDirection):
    """How models are transmitted to the subnodes."""

    multicast: bool = True
    """False sends the global model to every subnode by unicast."""
    bits: int | None = Field(default=None, ge=3, le=8)
    """As `uplink.bits`, but 5 for trial models under int8. With 2, the noise that `qsgd` carries over would grow."""


class Stopping(Section):
    """Ends a run before `rounds`."""

    target: float | None = None
    """Stop when the task's metric, averaged over the members' validation rows, reaches this."""
    plateau_rounds: PositiveInt | None = None
    """Stop when that mean has not improved on its best for this many rounds."""
    movement: float | None = Field(default=None, gt=0)
    """Stop when every model moves less than this, relative to its norm."""
    versions: Literal[2, 3] = 2
    """The number of model versions over which `movement` is measured."""
    emulated_s: float | None = Field(default=None, gt=0)
    """Stop after the round that passes this emulated time. The learning rate's schedule ends by then, too."""


class Limits(Section):
    """Inputs that exceed these limits are rejected before memory is allocated."""

    model_megabytes: float = Field(default=1024.0, gt=0)
    """The maximum model size."""
    subnodes: PositiveInt = 20_000
    """The maximum number of subnodes registered in a run."""
    rows: PositiveInt = 100_000_000
    """The maximum number of training rows that one subnode may declare."""
    joins_per_second: PositiveInt = 5_000
    """The maximum join rate. Subnodes that exceed it are asked to retry."""

    @property
    def payload_bytes(self) -> int:
        return int(self.model_megabytes * 1e6)


class Event(Section):
    """A scheduled event at the start of a round. Write each one as an `[[events]]` table."""

    round: int = Field(ge=2)
    """The round at whose start the event occurs."""
    subnode: str = Field(coerce_numbers_to_str=True)
    """The id of the affected subnode. A `move` of `*` affects all subnodes."""
    action: Literal["attach", "leave", "move"]
    """The type of the event."""
    surroundings: str = ""
    """`move`: the generator's name for the new surroundings or, for a table, the id of the shard to take over."""
    over_rounds: PositiveInt = 1
    """`move` on generated data under `lifecycle.enabled`: the rounds until all new rows are from `surroundings`."""

    def affects_subnode(self, subnode_id: str) -> bool:
        return self.subnode in (subnode_id, ALL_SUBNODES)
