"""Helpers for small runs of the built-in `power-control` scenario."""

import cellfed
from cellfed_core.environments import POWER_CONTROL


def make_cell_environments(*user_counts):
    return [{"id": POWER_CONTROL, "options": {"users": count}} for count in user_counts]


def make_small_settings(environments, overrides=None):
    """Return settings with one initial subnode per entry of `environments`, excluding those that attach later."""
    overrides = overrides or {}
    return {
        "seed": 100,
        "rounds": 3,
        "training.learning_rate": 0.03,
        "reinforcement.environments": environments,
        "reinforcement.test_episodes": 16,
        "federation.subnodes": len(environments) - len(overrides.get("events", [])),
        "federation.measure_every": 0,
        **overrides,
    }


def simulate_power_control(environments, overrides=None):
    return cellfed.simulate("power-control", set=make_small_settings(environments, overrides))


def make_attach_event(subnode, round):
    return {"events": [{"round": round, "subnode": subnode, "action": "attach"}]}
