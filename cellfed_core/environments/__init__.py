"""Gymnasium environments by id. Importing this module registers the built-in power control environment."""

from typing import Any, TypeAlias

import gymnasium
from gymnasium.vector import AutoresetMode, VectorEnv

from cellfed_core.config.schema.reinforcement import Environment
from cellfed_core.environments.power_control import PowerControl, PowerControlVectorEnv
from cellfed_core.errors import CellfedError, suggest_choice

VectorEnvironment: TypeAlias = "VectorEnv[Any, Any, Any]"
POWER_CONTROL = "cellfed/PowerControl-v0"

gymnasium.register(POWER_CONTROL, PowerControl, vector_entry_point=PowerControlVectorEnv)


def require_registered(environment: Environment) -> None:
    """Raise CellfedError if `environment` is not registered with Gymnasium."""
    if environment.id not in gymnasium.registry:
        raise CellfedError(
            f"unknown environment {environment.id!r}; {suggest_choice(environment.id, gymnasium.registry)}"
        )


def open_vector_environment(environment: Environment, count: int) -> VectorEnvironment:
    """Open `count` copies of `environment`. A copy whose episode has ended resets on its next step."""
    require_registered(environment)
    options: dict[str, Any] = environment.options
    try:
        vector_env = gymnasium.make_vec(environment.id, count, **options)
        if vector_env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP) != AutoresetMode.NEXT_STEP:
            vector_env.close()
            vector_env = gymnasium.make_vec(environment.id, count, "sync", **options)
    except (gymnasium.error.Error, ImportError, TypeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise CellfedError(f"cannot make the environment {environment.id!r}: {cause}") from None
    return vector_env
