"""Tests of `model.start_from`, which initializes a run from the models of a previous run."""

import shutil
from functools import partial

import numpy as np
import pytest
from safetensors.numpy import load_file

import cellfed
from cellfed_core.coordination.checkpoint import get_or_create_run_id
from cellfed_core.errors import CellfedError
from cellfed_core.storage.model_files import read_model_spec
from tests.cluster import Cluster, read_model_bytes

SMALL_SETTINGS = {
    "federation.subnodes": 3,
    "model.hidden": [8],
    "data.generated.rows": 60,
    "rounds": 3,
    "training.iterations": 5,
}
# One round with a learning rate small enough to leave the weights almost unchanged.
FROZEN_WEIGHTS_SETTINGS = {"rounds": 1, "training.learning_rate": 1e-9}
NO_MIXING_SETTINGS = {"personalization.first_type": "individualized", "personalization.own_share": 1, "tests.every": 0}


def simulate_clusters(**settings):
    return cellfed.simulate("clusters", set=SMALL_SETTINGS | settings)


def load_flat_weights(path):
    return np.concatenate([tensor.ravel() for _, tensor in sorted(load_file(path).items())])


@pytest.fixture(scope="module")
def previous_run(tmp_path_factory):
    return cellfed.simulate("clusters", set=SMALL_SETTINGS | NO_MIXING_SETTINGS, out=tmp_path_factory.mktemp("earlier"))


@pytest.mark.parametrize("method", ["fedavg", "local", "ditto", "fedper", "fedamp"])
def test_every_subnode_starts_from_its_personalized_model(method):
    source = simulate_clusters(**{"federation.method": method}).directory
    target = simulate_clusters(
        **FROZEN_WEIGHTS_SETTINGS | {"federation.method": method, "model.start_from": str(source.path)}
    ).directory
    for subnode in ("ue-001", "ue-002", "ue-003"):
        assert load_flat_weights(target.get_model_path(subnode)) == pytest.approx(
            load_flat_weights(source.get_model_path(subnode)), abs=1e-5
        )


def test_model_types_and_scaling_are_restored_with_new_data_and_more_subnodes(previous_run):
    changes = {"seed": 1, "federation.subnodes": 4, "tests.every": 0, "tests.anomaly_factor": 0}
    target = simulate_clusters(
        **FROZEN_WEIGHTS_SETTINGS | changes | {"model.start_from": str(previous_run.directory.path)}
    )
    assert [subnode_summary["type"] for subnode_summary in target.summary["subnodes"].values()] == [
        "individualized"
    ] * 3 + ["global"]
    assert (
        read_model_spec(target.directory.get_model_path()).features
        == read_model_spec(previous_run.directory.get_model_path()).features
    )
    for target_id, source_id in (("ue-001", "ue-001"), ("ue-004", None)):
        assert load_flat_weights(target.directory.get_model_path(target_id)) == pytest.approx(
            load_flat_weights(previous_run.directory.get_model_path(source_id)), abs=1e-5
        )


MASKING_SETTINGS = {"privacy.secure_aggregation": True}
ANALOG_SETTINGS = {"uplink.access": "analog", "radio.environment": "umi"}
INDIVIDUALIZED_SETTINGS = {
    "personalization.first_type": "individualized",
    "personalization.own_share": 0.5,
    "tests.every": 0,
}


@pytest.mark.parametrize(
    ("source_settings", "target_settings"),
    [
        (INDIVIDUALIZED_SETTINGS | MASKING_SETTINGS, MASKING_SETTINGS),
        (INDIVIDUALIZED_SETTINGS | MASKING_SETTINGS, {}),
        (INDIVIDUALIZED_SETTINGS, ANALOG_SETTINGS | {"training.iterations": 1, "rounds": 2}),
        ({"federation.method": "ditto"}, {}),
        pytest.param({"federation.method": "fedper"}, MASKING_SETTINGS, marks=pytest.mark.thorough),
        pytest.param(
            INDIVIDUALIZED_SETTINGS, MASKING_SETTINGS | {"federation.method": "ditto"}, marks=pytest.mark.thorough
        ),
    ],
)
def test_personalized_models_carry_over_between_methods_and_uplinks(source_settings, target_settings):
    source = simulate_clusters(**source_settings).directory
    target = simulate_clusters(
        **FROZEN_WEIGHTS_SETTINGS | {"tests.every": 0, "model.start_from": str(source.path)} | target_settings
    ).directory
    for subnode in ("ue-001", "ue-002", "ue-003"):
        expected = load_flat_weights(source.get_model_path(subnode))
        assert expected != pytest.approx(load_flat_weights(source.get_model_path()), abs=1e-3)
        assert load_flat_weights(target.get_model_path(subnode)) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        pytest.param(MASKING_SETTINGS, marks=pytest.mark.thorough),
    ],
)
def test_attaching_subnode_starts_from_its_previous_model(tmp_path, settings):
    source = simulate_clusters(**NO_MIXING_SETTINGS | {"federation.subnodes": 4}).directory
    events = [{"round": 2, "subnode": "ue-004", "action": "attach"}]
    overrides = (
        SMALL_SETTINGS
        | FROZEN_WEIGHTS_SETTINGS
        | settings
        | {"tests.every": 0, "tests.anomaly_factor": 0, "events": events, "rounds": 3}
    )
    cellfed.simulate("clusters", set=overrides | {"model.start_from": str(source.path)}, out=tmp_path)
    target = cellfed.simulate("clusters", set={"rounds": 4}, out=tmp_path, resume=True)
    expected = load_flat_weights(source.get_model_path("ue-004"))
    assert expected != pytest.approx(load_flat_weights(source.get_model_path()), abs=1e-3)
    assert target.summary["subnodes"]["ue-004"]["type"] == "individualized"
    assert load_flat_weights(target.directory.get_model_path("ue-004")) == pytest.approx(expected, abs=1e-4)


def test_models_directory_restores_only_a_model_of_the_previous_run(tmp_path, caplog):
    def run_cluster(name, overrides):
        cluster = Cluster(
            tmp_path / name, "clusters", SMALL_SETTINGS | MASKING_SETTINGS | {"federation.method": "ditto"} | overrides
        )
        cluster.start_subnode = partial(cluster.start_subnode, model_directory=tmp_path / "models")
        directory = cluster.run().directory
        return load_flat_weights(tmp_path / "models/subnode-ue-001.safetensors"), directory

    expected, source = run_cluster("source", {})
    warm_start = FROZEN_WEIGHTS_SETTINGS | {"model.start_from": str(source.path)}
    assert expected != pytest.approx(load_flat_weights(source.get_model_path()), abs=1e-3)
    assert run_cluster("target", warm_start)[0] == pytest.approx(expected, abs=1e-4)
    # The directory now contains the models of "target".
    assert run_cluster("other", warm_start)[0] == pytest.approx(load_flat_weights(source.get_model_path()), abs=1e-4)
    assert "is not from that run" in caplog.text


@pytest.mark.parametrize("settings", [INDIVIDUALIZED_SETTINGS, {"federation.method": "fedper"}])
def test_separately_started_subnodes_restore_personalized_models_with_secure_aggregation(tmp_path, settings):
    def run_cluster(name, overrides):
        cluster = Cluster(tmp_path / name, "clusters", SMALL_SETTINGS | MASKING_SETTINGS | settings | overrides)
        cluster.start_subnode = partial(cluster.start_subnode, state_directory=tmp_path / "state/subnodes")
        directory = cluster.run().directory
        assert not directory.get_model_path("ue-001").exists()
        return load_flat_weights(
            tmp_path / f"state/models/run-{get_or_create_run_id(directory)}/subnode-ue-001.safetensors"
        ), directory

    expected, source = run_cluster("source", {})
    restored, _ = run_cluster("target", FROZEN_WEIGHTS_SETTINGS | {"model.start_from": str(source.path)})
    assert expected != pytest.approx(load_flat_weights(source.get_model_path()), abs=1e-3)
    assert restored == pytest.approx(expected, abs=1e-4)


def test_single_model_file_initializes_all_subnodes(previous_run):
    model_path = previous_run.directory.get_model_path("ue-002")
    target = simulate_clusters(
        **FROZEN_WEIGHTS_SETTINGS | {"federation.method": "local", "model.start_from": str(model_path)}
    )
    assert load_flat_weights(target.directory.get_model_path("ue-001")) == pytest.approx(
        load_flat_weights(model_path), abs=1e-5
    )


@pytest.mark.parametrize(
    ("scenario", "changes", "expected_error"),
    [
        ("clusters", {"model.hidden": [9]}, r"another structure .* is \(8,.* in the file and \(9,"),
        ("clusters", {"model.signalling": "seed"}, "needs weights to be sent"),
        ("clusters", {"model.start_from": "nowhere"}, "nowhere, which does not exist"),
        ("clusters", {"model.start_from": "."}, "which has no models"),
        ("positioning", {}, "was trained for the task"),
    ],
)
def test_incompatible_source_run_is_rejected(previous_run, scenario, changes, expected_error):
    with pytest.raises(CellfedError, match=expected_error):
        cellfed.simulate(
            scenario, set=SMALL_SETTINGS | {"model.start_from": str(previous_run.directory.path)} | changes
        )


@pytest.mark.slow
@pytest.mark.parametrize("method", ["adaptive", "ditto"])
def test_real_processes_and_a_restart_before_round_1_give_the_same_models(previous_run, tmp_path, method):
    settings = SMALL_SETTINGS | {
        "rounds": 2,
        "federation.method": method,
        "model.start_from": str(previous_run.directory.path),
    }
    simulated = read_model_bytes(cellfed.simulate("clusters", set=settings).directory.path)
    directory = cellfed.run("clusters", set=settings, out=tmp_path).directory
    assert read_model_bytes(tmp_path) == simulated

    shutil.rmtree(directory.models)
    for path in (directory.summary, *directory.checkpoint.glob("central/round.[12].*")):
        path.unlink()
    assert any(cellfed.simulate("clusters", set=settings, out=tmp_path, resume=True).trace("Resumed"))
    assert read_model_bytes(tmp_path) == simulated
