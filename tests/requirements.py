"""Skips tests whose required program or data is missing. In CI they fail instead."""

import os
from pathlib import Path

import pytest


def skip_unless(condition, reason):
    if not condition:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def get_measured_data_path(name):
    """Return the path of the dataset `name` in the directory CELLFED_TEST_DATA."""
    path = Path(os.environ.get("CELLFED_TEST_DATA", "data")) / name
    skip_unless(path.exists(), f"set CELLFED_TEST_DATA to a directory that contains {name}")
    return path.resolve()
