"""Options and settings that a command would otherwise drop silently."""

import re

import pytest
from typer.testing import CliRunner

from cellfed.cli import app
from cellfed.runtime.preflight.unused_settings import find_unused_settings
from cellfed_core.config.loading import build_scenario, parse_assignments
from cellfed_core.errors import CellfedError


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("simulate missing.toml --out a --out=b", "--out was given 2 times"),
        ("trace missing -o a --output b", "--output/-o was given 2 times"),
        ("init missing.csv --day-first --month-first", "--day-first/--month-first was given 2 times"),
        ("stop --central a --central b", "--central was given 2 times"),
        ("stop missing --central a", "both select a run"),
        ("status missing --central a", "both select a run"),
        ("ai-mgmt-node --listen invalid --set rounds=2", "--set requires --scenario"),
        ("central-node --listen invalid --cell 0 --set rounds=2", "with --cell, --set goes to"),
    ],
)
def test_repeated_or_conflicting_option_is_rejected(command_line, message):
    with pytest.raises(CellfedError, match=re.escape(message)):
        CliRunner().invoke(app, command_line.split(), catch_exceptions=False)


def test_overridden_assignment_logs_warning(caplog):
    assert parse_assignments(["rounds=2", "seed=1", "seed=1", "rounds=3"]) == {"rounds": 3, "seed": 1}
    assert caplog.messages == ["'rounds' is set more than once; the last value, 3, applies."]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"training.optimizer": "AdamW", "training.momentum": 0.9}, ["training.momentum"]),
        ({"training.optimizer": "RMSprop", "training.momentum": 0.9}, []),
        ({"training.optimizer": "LBFGS", "training.weight_decay": 0.1}, ["training.weight_decay"]),
        ({"training.schedule_options.T_max": 5}, ["training.schedule_options"]),
        ({"training.schedule_every": "step"}, ["training.schedule_every"]),
        ({"radio.fading": False, "radio.fading_branches": 4}, ["radio.fading_branches"]),
    ],
)
def test_unused_setting_is_reported(settings, expected):
    assert list(find_unused_settings(build_scenario({"data": {}}, settings))) == expected
