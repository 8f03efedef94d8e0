"""The [data] section."""

from typing import ClassVar, Literal, Self

from pydantic import Field, ValidationError, ValidatorFunctionWrapHandler, field_validator, model_validator

from cellfed_core.config.schema.section import Section

ROW_ORDER = "row"
ROW_GENERATORS = ("positioning", "beam", "los", "channel", "clusters")


class Missing(Section):
    """How missing features are marked and filled. Without this section, a missing value is an error."""

    marker: float | str | dict[str, float | list[float]] | None = None
    """The value that marks a missing feature, or a table of markers by column. Empty cells are also missing."""
    fill: float | dict[str, float] | None = None
    """The fill value: one number, or a table by column or pattern. In time order, other gaps are forward-filled."""
    skip_targets: bool = False
    """Drops the rows whose target is missing. Always enabled with `window`."""

    @field_validator("fill", "marker", mode="wrap")
    @classmethod
    def _merge_union_errors(cls, value: object, validate: ValidatorFunctionWrapHandler) -> object:
        try:
            return validate(value)
        except ValidationError:
            raise ValueError("it should be a finite number, or a table of them by column") from None

    @property
    def named_columns(self) -> list[str]:
        return [name for table in (self.marker, self.fill) if isinstance(table, dict) for name in table]


class Partition(Section):
    """Partitions the rows by class, for data that has no subnode column."""

    kind: Literal["dirichlet", "shards", "iid"] = "dirichlet"
    """Dirichlet-distributed fractions of each class; a few classes per subnode; or uniformly at random."""
    subnodes: int = Field(default=20, ge=1, le=20_000)
    """The number of subnodes."""
    alpha: float = Field(default=0.1, gt=0)
    """`dirichlet`: the concentration parameter. Smaller values make the subnodes more heterogeneous."""
    classes_each: int = Field(default=2, ge=1)
    """`shards`: the number of classes per subnode."""
    min_rows: int = Field(default=10, ge=1)
    """`dirichlet`: the fractions are resampled until every subnode has this many rows."""


class Generated(Section):
    """Settings of the built-in generators."""

    rows: int | None = Field(default=None, ge=1, le=100_000)
    """Rows per subnode, before the split; the default depends on the generator."""
    rows_per_round: int = Field(default=20, ge=1, le=100_000)
    """Under `lifecycle.enabled`: the new rows per subnode in each round."""
    heterogeneity: float = Field(default=1.0, ge=0, le=2)
    """How far the other `surroundings` deviate from the default ones. At 0 all subnodes have the same distribution."""
    snr_db: float | None = Field(default=None, ge=-50, le=100)
    """The signal-to-noise ratio of the measurements; the default depends on the generator."""
    channel_model: Literal["clustered", "tr38901"] = "clustered"
    """`channel`: the built-in multipath model, or 3GPP TR 38.901 delay lines, which need the `sionna` extra."""


class Data(Section):
    """The data source and the learning task."""

    is_isolated: ClassVar[bool] = False

    source: str = "table"
    """`table` for local files, or a built-in generator or data set, such as `positioning` or `ujiindoorloc`."""
    path: str | None = None
    """A file or directory, relative to the scenario. Omit it if every subnode provides a private file."""
    mirror: str | None = None
    """`ujiindoorloc` and `fashion-mnist`: the URL of a directory to download from, instead of the publisher's."""
    task: str = "regression"
    """`position` (mean distance), `regression` (RMSE), `classification` (accuracy), `beam`, `channel`, or custom."""
    features: list[str] = Field(default_factory=list)
    """Column names or patterns; by default every other column. The columns of one pattern share a scale."""
    targets: list[str] = Field(default_factory=list)
    """The columns to predict."""
    subnode_by: str | None = None
    """The column that identifies each row's subnode."""
    weight_column: str | None = None
    """The column of sample weights, for training, validation and metrics. Beside arrays, by default `sample_weight`."""
    ignore_labels: bool = True
    """Excludes the label -100, or the `ignore_index` of `loss`, from classes and rows. If false, it is a class."""
    keep_together: list[str] = Field(default_factory=list)
    """Rows that agree in these columns are never split across training, validation and test."""
    test_path: str | None = None
    """A file or directory of test rows, instead of `test_share`."""
    split_by: str | None = None
    """A column that contains `train`, `validation` or `test` for each row."""
    order_by: list[str] = Field(default_factory=list)
    """The time column, a date and a clock column, or `row` for the file's order. The latest rows are the test rows."""
    split: Literal["auto", "random"] = "auto"
    """`auto` groups repeated measurements and splits by time where a random split would leak. `random` never does."""
    window: int | None = Field(default=None, ge=1, le=10_000)
    """Forecasting: the number of past rows in the model's input."""
    horizon: int = Field(default=1, ge=0, le=10_000)
    """The target's offset after the window, in rows. 0 is the window's last row, and past targets are no input."""
    max_gap: float | None = Field(default=None, gt=0)
    """The longest gap within a window, in seconds or a numeric time column's unit; by default five typical steps."""
    categories: list[str] = Field(default_factory=list)
    """Numeric features to treat as categorical, such as a band. Text features are always categorical."""
    beam_powers: list[str] = Field(default_factory=list)
    """`beam`: the columns with each beam's power, in the beams' order. Without `targets`, the strongest is learnt."""
    beam_unit: Literal["dB", "linear"] | None = None
    """The unit of `beam_powers`, if their values are ambiguous."""
    coordinates: Literal["auto", "degrees", "plain"] = "auto"
    """`position`: whether the targets are latitude and longitude, with errors in metres. `auto` uses their names."""
    exact_names: bool = False
    """Treats labels or ids that differ only in case, character width or a full stop as distinct, without an error."""
    missing: Missing | None = None
    """How missing features are marked and filled."""
    scaling: Literal["auto", "none", "pooled", "subnode"] = "auto"
    """Standardizes over all training rows, per subnode, or not at all. `auto` pools unless sites are far apart.
    Arrays passed with a custom module are not scaled unless this is set.
    """
    scaling_from: str | None = None
    """A saved model file whose scaling and classes the run reuses. Starting from a previous run's model sets it."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark of a text file. Required only if the numbers are ambiguous, such as 1,234."""
    day_first: bool | None = None
    """Whether 01/02/2024 is the first of February. Required only if the dates are ambiguous."""
    sheet: str | None = None
    """The sheet to read, in a workbook that has several."""
    encoding: str = "utf-8"
    """The encoding of a text file, such as `cp1252` or `utf-16`."""
    partition: Partition | None = None
    """Partitions the rows into subnodes if `subnode_by` is not set."""
    generated: Generated = Field(default_factory=Generated)
    """Settings of the built-in generators."""
    validation_share: float = Field(default=0.15, ge=0, lt=1)
    """The fraction of a subnode's rows used for validation, including the protocol's tests."""
    test_share: float = Field(default=0.2, ge=0, lt=1)
    """The fraction of a subnode's rows on which results are measured."""
    training_fraction: float = Field(default=1.0, gt=0, le=1)
    """Keep only this fraction of each subnode's training rows."""
    retention_rows: int | None = Field(default=None, ge=10)
    """Each subnode keeps only this many of its [newest rows](lifecycle.md#new-rows), over all three splits."""
    growing: bool = False
    """Files are being appended to: an unterminated last line is ignored, and targets may be missing.

    `lifecycle.enabled` implies this, except in a replay.
    """
    replay_by: str | None = None
    """A column of periods, such as months, in whose order the rows are [released](lifecycle.md#replaying-a-table)."""

    @property
    def is_ordered(self) -> bool:
        return bool(self.order_by or self.window)

    @property
    def is_forecasting(self) -> bool:
        return bool(self.window and self.horizon)

    @property
    def is_split_random(self) -> bool:
        is_split_specified = self.is_ordered or self.keep_together or self.split_by or self.test_path
        return not is_split_specified and bool(self.test_share or self.validation_share)

    @property
    def skips_missing_targets(self) -> bool:
        return bool(self.window or self.growing or (self.missing and self.missing.skip_targets))

    @field_validator("order_by", mode="before")
    @classmethod
    def _wrap_name_in_list(cls, value: object) -> object:
        return [value] if isinstance(value, str) else value

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        if self.validation_share + self.test_share >= 1:
            raise ValueError("validation_share and test_share leave no rows for training")
        if self.partition and self.subnode_by:
            raise ValueError("subnode_by and partition both assign rows to subnodes; keep one")
        if self.horizon != 1 and not self.window:
            raise ValueError("horizon needs a window")
        if self.beam_powers and self.task != "beam":
            raise ValueError('beam_powers needs task = "beam"')
        if self.test_path and self.test_path == self.path:
            raise ValueError("test_path is the same as path, so the model would be tested on its training rows")
        return self


class IsolatedData(Data):
    """`Data` under `privacy.epsilon`: no subnode's rows may affect the header, the split or the rows of another.

    The loader infers properties from one subnode's rows at a time. Properties common to all subnodes are derived from
    settings and headers, and rows that contradict them are rejected.
    """

    is_isolated: ClassVar[bool] = True
