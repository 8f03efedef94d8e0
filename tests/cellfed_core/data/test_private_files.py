import subprocess

import numpy as np
import pytest

import cellfed
from cellfed_core.storage.run_directory import RunDirectory
from tests.cellfed.traces.commands import spawn_cli, wait_for_address
from tests.cellfed_core.data.tables import write_csv


@pytest.mark.slow
def test_same_named_private_files_join_by_subnode_by_value_with_their_test_files(rng, tmp_path):
    for site, test_row_count in (("north", 7), ("south", 9)):
        write_csv(f"{site}/log.csv", site=site, x=(x := rng.normal(size=50)), y=x)
        write_csv(f"{site}/later.csv", x=np.arange(test_row_count) / 9, y=np.arange(test_row_count) / 9)
    (tmp_path / "s.toml").write_text(
        "rounds = 2\nfederation.subnodes = 2\n[data]\ntargets = ['y']\nsubnode_by = 'site'"
    )
    run_directory = RunDirectory(tmp_path / "run")
    with spawn_cli("run", "s.toml", "--out", run_directory.path, stdout=subprocess.DEVNULL) as run_process:
        subnode_arguments = ("subnode", "--central", wait_for_address(run_directory, run_process))
        north, south = (
            spawn_cli(*subnode_arguments, "--data", f"{site}/log.csv", "--test-data", f"{site}/later.csv")
            for site in ("north", "south")
        )
        with north, south:
            assert run_process.wait(120) == 0
    assert [(row["id"], row["test_rows"]) for row in cellfed.Result(run_directory.path).subnodes] == [
        ("north", 7),
        ("south", 9),
    ]


@pytest.mark.slow
def test_label_spelled_differently_in_a_private_file_is_reported(rng, tmp_path):
    write_csv("d/a.csv", x=rng.normal(size=40), y=np.tile(["LOS", "NLOS"], 20))
    write_csv("b.csv", x=rng.normal(size=40), y=np.tile(["los", "NLOS"], 20))
    data = "[data]\npath = 'd'\ntargets = ['y']\ntask = 'classification'"
    (tmp_path / "s.toml").write_text(f"rounds = 100000\nfederation.min_round_s = 0.5\n{data}")
    run_directory = RunDirectory(tmp_path / "run")
    with spawn_cli("run", "s.toml", "--out", run_directory.path, stdout=subprocess.DEVNULL) as run_process:
        address = wait_for_address(run_directory, run_process)
        while not any(cellfed.Result(run_directory.path).trace("Aggregation")):
            with pytest.raises(subprocess.TimeoutExpired):
                run_process.wait(0.3)
        with spawn_cli("subnode", "--central", address, "--data", "b.csv", stderr=subprocess.PIPE) as subnode:
            assert "the labels 'LOS' and 'los' differ only" in str(subnode.communicate(timeout=120)[1])
