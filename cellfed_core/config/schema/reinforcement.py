"""The [reinforcement] section."""

from typing import Any

from pydantic import Field, PositiveInt, field_validator, model_validator

from cellfed_core.config.schema.section import Section


class Environment(Section):
    """One Gymnasium environment. Without options, it can be written as its id alone."""

    id: str = Field(min_length=1, max_length=200)
    """The Gymnasium id, such as `CartPole-v1`. Register a custom environment in a file named in `plugins`."""
    options: dict[str, bool | int | float] = Field(default_factory=dict)
    """Constructor arguments. Strings are not allowed, since they could name a file on the subnode."""

    @model_validator(mode="before")
    @classmethod
    def _parse_id_shorthand(cls, value: Any) -> Any:
        return {"id": value} if isinstance(value, str) else value

    @field_validator("id")
    @classmethod
    def _reject_module_import(cls, id: str) -> str:
        if ":" in id:
            raise ValueError(f"{id!r} would make subnodes import a module; register the environment in a plugin")
        return id

    @field_validator("options", mode="before")
    @classmethod
    def _reject_text_options(cls, options: Any) -> Any:
        for name, value in options.items() if isinstance(options, dict) else ():
            if not isinstance(value, bool | int | float):
                raise ValueError(f"{name!r} must be a number, true or false")
        return options


class Reinforcement(Section):
    """Used when `data.source` and `data.task` are `reinforcement`. The optimizer's settings are under `[training]`."""

    environments: list[Environment] = Field(min_length=1, max_length=20_000)
    """The environments of subnodes 1, 2, 3 and so on; the list repeats."""
    copies: int = Field(default=4, ge=1, le=4096)
    """The number of environment copies that a subnode runs in parallel."""
    horizon: int = Field(default=512, ge=1, le=100_000)
    """Steps of each copy in one rollout. A rollout starts new episodes, so this should cover a full episode."""
    iterations_per_rollout: PositiveInt | None = None
    """Gradient steps before a new rollout is collected; by default there is one rollout per round."""
    discount: float = Field(default=0.99, ge=0, le=1)
    """The discount factor per step."""
    gae_lambda: float = Field(default=0.95, ge=0, le=1)
    """The GAE parameter: 1 estimates advantages from the observed rewards, and 0 from the critic."""
    clip: float = Field(default=0.2, gt=0)
    """PPO's clipping range: the relative change in an action's probability beyond which its gradient is zero."""
    entropy_bonus: float = Field(default=0.0, ge=0)
    """The weight of the policy's entropy in the objective."""
    validation_episodes: int = Field(default=4, ge=0, le=4096)
    """The number of episodes that tests use. They are the same for every model."""
    test_episodes: int = Field(default=10, ge=0, le=4096)
    """The number of episodes on which results are measured."""
    longest_episode: PositiveInt = 10_000
    """A validation or test episode is truncated after this many steps."""

    @property
    def rollout_steps(self) -> int:
        return self.copies * self.horizon
