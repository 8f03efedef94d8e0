import os
import signal

import pytest


@pytest.fixture(autouse=True, scope="session")
def _isolate_state_directory(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CELLFED_STATE", str(tmp_path_factory.mktemp("state")))
        patch.setenv("CELLFED_RUNS", str(tmp_path_factory.mktemp("runs")))
        patch.delenv("CELLFED_KEYS", raising=False)
        yield


@pytest.fixture(autouse=True)
def _isolate_runs_directory(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("CELLFED_RUNS", str(tmp_path_factory.mktemp("runs")))


def pytest_addoption(parser):
    parser.addoption("--update-transcripts", action="store_true", help="Rewrite the protocol transcripts.")


def pytest_configure():
    # Torch threads would otherwise busy-wait for cores that other tests are using.
    os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
    # A shell starts background jobs with Ctrl-C ignored, which the processes under test would inherit.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True, scope="session")
def skip_tree_baselines():
    """Fitting them would dominate every comparison; test_trees.py restores the limit."""
    from cellfed.studies import references

    references.MAX_TREE_VALUES = 0


@pytest.fixture(autouse=True, scope="session")
def _fork_only_on_request():
    """Tests that record calls see only this process, and other tests are using the cores."""
    from subnode.execution.workers import pool

    pool.FORK_COST_S = float("inf")


@pytest.fixture(autouse=True, scope="session")
def _disable_timed_publications():
    """On a loaded machine they would add messages to the simulations whose tests record or modify messages."""
    from cellfed_core.coordination import versions

    versions.MIN_SIMULATED_INTERVAL_S = float("inf")
