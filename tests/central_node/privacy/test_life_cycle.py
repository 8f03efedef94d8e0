"""Starting, killing, extending and resuming private runs."""

import shutil

import pytest

import cellfed
from cellfed.inference.subnode_model import load_model
from cellfed_core.storage.model_files import read_privacy_releases
from tests.cellfed.runtime.commands import CommandProcess, RunProcess, run_to_completion
from tests.central_node.privacy.runs import MASKED, SMALL_ECHO
from tests.cluster import LINEAR, make_linear_data, read_model_bytes


def test_spent_budget_carries_over_with_the_model_and_blocks_extension():
    def simulate_echo(settings, **arguments):
        return cellfed.simulate("echo", set=SMALL_ECHO | {"federation.subnodes": 3} | settings, **arguments)

    first, plain = simulate_echo({"privacy.epsilon": 2}), simulate_echo({})
    with pytest.raises(cellfed.CellfedError, match=r"has spent its privacy\.epsilon of 2"):
        simulate_echo({"privacy.epsilon": 2, "rounds": 5}, out=first.path, resume=True)
    with pytest.raises(cellfed.CellfedError, match="has spent epsilon 2, which leaves too little"):
        simulate_echo({"privacy.epsilon": 2, "model.start_from": str(first.path)})
    for unbounded in (plain.path, first.directory.get_model_path("ue-001")):
        with pytest.raises(cellfed.CellfedError, match="no budget could cover it"):
            simulate_echo({"privacy.epsilon": 2, "model.start_from": str(unbounded)})
    second = simulate_echo({"privacy.epsilon": 4, "model.start_from": str(first.path)})
    previous_release, new_release = read_privacy_releases(second.directory.get_model_path())
    assert [previous_release] == first.summary["privacy"]["releases"] and new_release["sums"] == 1
    assert 3.99 < second.summary["privacy"]["epsilon"] <= 4


def test_a_subnodes_file_predicts_without_its_run(tmp_path):
    result = cellfed.simulate(
        LINEAR, data=make_linear_data({"a": 1, "b": 1, "z": -1}), set=MASKED | {"federation.method": "ditto"}
    )
    model_path = shutil.copy(result.directory.get_model_path("z"), tmp_path)
    assert load_model(model_path).predict([[1, 1]]) == result.model("z").predict([[1, 1]]) < 0
    with pytest.raises(cellfed.CellfedError, match="was not saved by a subnode"):
        load_model(result.directory.get_model_path())


@pytest.mark.slow
def test_a_masked_run_on_real_processes_gives_the_simulations_models(tmp_path):
    settings = {"privacy.secure_aggregation": "true", "rounds": 3, "federation.subnodes": 5, "tests.every": 1}
    run_to_completion(tmp_path / "run", settings, scenario="los")
    simulated = cellfed.simulate("los", set=settings | MASKED)
    assert read_model_bytes(tmp_path / "run") == read_model_bytes(simulated.path)
    assert cellfed.Result(tmp_path / "run").mean == simulated.mean
    (tmp_path / "rows.csv").write_text(
        "\n".join(map(",".join, [names := simulated.model().feature_names, "1" * len(names)]))
    )
    with CommandProcess(
        "predict", tmp_path / "run/subnode-models/subnode-ue-001.safetensors", tmp_path / "rows.csv"
    ) as command:
        assert command.wait_for_exit().split()[-1] in ("los", "nlos")


@pytest.mark.slow
def test_kills_leave_no_noisy_sum_unrecorded(tmp_path):
    settings = {"privacy.epsilon": 8, "privacy.secure_aggregation": "true", "rounds": 40, "federation.min_round_s": 0.1}
    with RunProcess(tmp_path / "run", settings) as run:
        for round_number, node in ((3, "central-node"), (12, "ai-mgmt-node"), (20, "subnode")):
            run.wait_for_round(round_number)
            run.wait_for_child(node).kill()
        run.wait_for_exit()
    privacy = cellfed.Result(tmp_path / "run").summary["privacy"]
    sum_count = sum(release["sums"] for release in privacy["releases"])
    assert sum_count >= len(list(run.trace("SummedUpdate"))) >= 39 and privacy["epsilon"] <= 8
