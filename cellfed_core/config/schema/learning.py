"""The [model] and [training] sections."""

from typing import Any, Literal

from pydantic import Field, PositiveInt, model_validator

from cellfed_core.config.schema.section import Section

BUILT_IN_SCHEDULES = ("cosine", "constant")
OPTIMIZER_SETTINGS = {"lr": "learning_rate", "momentum": "momentum", "weight_decay": "weight_decay"}
"""The keys of `training.optimizer_options` that are also settings of `[training]`, with those settings' names."""


class StructureParameters(Section):
    """The size parameters of the built-in model structures."""

    hidden: list[PositiveInt] = Field(default=[128, 64], max_length=100)
    """Widths of the hidden layers. An RNN or a Transformer takes its width from the last one."""
    channels: list[PositiveInt] = Field(default=[32, 64], max_length=100)
    """CNN: channels of each convolution."""
    kernel: PositiveInt = 5
    """CNN: kernel size."""
    depth: int = Field(default=3, ge=1, le=12)
    """Transformer: layers. Forest: levels of each tree."""
    trees: PositiveInt = 16
    """Forest: the number of soft trees."""
    dropout: float = Field(default=0.0, ge=0, lt=1)
    """MLP, periodic and CNN: dropout after each hidden layer."""
    frequencies: int | None = Field(default=None, ge=0, le=64)
    """Periodic: frequencies per feature; by default up to 12, and none if the features are many or the rows few."""
    megabytes: float = Field(default=0.1, gt=0)
    """Echo: the size of the transferred model."""


class Model(StructureParameters):
    """The network, and how it is divided among the subnodes."""

    structure: str = "mlp"
    """`mlp`, `periodic`, `places`, `cnn`, `rnn`, `transformer`, `svm`, `forest`; a preset; or custom.

    The presets are `mlp-128-64` and `cnn-32-64-512`. The default [depends on the task](training.md).
    """
    start_from: str | None = None
    """A finished run's directory, whose models, types and scaling initialize this run; or one of its model files."""
    signalling: Literal["structure", "name", "seed"] = "structure"
    """The initial model is sent as type, parameters and weights; as a name and weights; or as a name and a seed."""
    individualized_layers: list[str] = Field(default_factory=list)
    """Splits the model: these layers (names, patterns or `last`) are personalized, the rest is always global."""
    buffers: Literal["average", "local"] = "average"
    """Whether running statistics, such as BatchNorm's, are federated or stay on each subnode."""
    alignment: Literal["none", "stretch", "compress"] = "none"
    """Lets subnodes with different input or output sizes federate. With `none` they are rejected."""
    architectures: dict[str, str] | None = None
    """Derived from a [module per subnode](methods.md#a-module-for-each-subnode): by id, the first id that has it."""


class Training(Section):
    """A subnode's local training in one round."""

    auto_tune: bool = False
    """[Adapt the training](training.md) to the validation rows. True if neither network nor training is set."""
    iterations: PositiveInt = 20
    """Gradient steps per round."""
    epochs: PositiveInt | None = None
    """Passes over the subnode's rows per round, instead of `iterations`."""
    batch_size: PositiveInt = 32
    """The maximum number of rows per step."""
    learning_rate: float = Field(default=0.1, gt=0)
    """The learning rate in round 1."""
    schedule: str = "cosine"
    """Learning rate schedule: `cosine`, `constant`, a `torch.optim.lr_scheduler` class such as `StepLR`, or custom."""
    schedule_options: dict[str, Any] = Field(default_factory=dict)
    """The scheduler's arguments, such as `{ step_size = 10 }`."""
    schedule_every: Literal["round", "step"] | None = None
    """When the scheduler steps; by default every round, and for `OneCycleLR` and `CyclicLR` every step."""
    optimizer: str = "sgd"
    """A class of `torch.optim`, such as `sgd`, `adam` or `adamw`, or custom. Adam needs a learning rate near 0.001."""
    optimizer_options: dict[str, Any] = Field(default_factory=dict)
    """Additional optimizer arguments, such as `{ betas = [0.9, 0.99] }`.

    `lr`, `momentum` and `weight_decay` here also set `learning_rate`, `momentum` and `weight_decay`.
    """
    momentum: float | None = Field(default=None, ge=0, lt=1)
    """The momentum, if the optimizer supports it; if unset, the optimizer's default, which for SGD is 0."""
    weight_decay: float | None = Field(default=None, ge=0)
    """The weight decay; if unset, the optimizer's default, which for SGD and Adam is 0."""
    clip_norm: float = Field(default=5.0, ge=0)
    """Gradients are clipped to this norm; 0 disables clipping."""
    loss: str | None = None
    """`distance`, `squared_error`, `cross_entropy`, `hinge`, or a custom loss; by default the task's."""
    device: str = "auto"
    """`auto` selects a GPU if the model is [large enough](performance.md#gpu); or `cpu`, `cuda`, `cuda:1`."""
    autocast: bool = False
    """Runs `local.fit`'s forward passes in bfloat16 where torch allows it. Subnodes are then not stacked."""

    @model_validator(mode="before")
    @classmethod
    def _copy_optimizer_options(cls, values: Any) -> Any:
        """Copy `OPTIMIZER_SETTINGS` from `optimizer_options`, so that the fields have the optimizer's actual values."""
        if not isinstance(values, dict) or not isinstance(options := values.get("optimizer_options"), dict):
            return values
        return values | {name: options[key] for key, name in OPTIMIZER_SETTINGS.items() if key in options}

    def get_momentum_gain(self) -> float:
        """Return the factor by which momentum scales an SGD step under a constant gradient, Nesterov or not."""
        if not self.momentum:
            return 1.0
        return (1 - float(self.optimizer_options.get("dampening", 0))) / (1 - self.momentum)
