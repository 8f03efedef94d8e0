"""With batteries, every method finishes with models or is rejected before training."""

import pytest

import cellfed

SMALL_RUN = {
    "federation.subnodes": 4,
    "rounds": 8,
    "model.hidden": [8],
    "training.iterations": 2,
    "data.generated.rows": 60,
}
LOSSY_RADIO = {
    "radio.packet_errors": True,
    "radio.resource_blocks": 3,
    "radio.battery_j": 3,
    "radio.samples_per_s": 1000,
}
OTHER_METHODS = ["adaptive", "ditto", "fedamp", "fedavg", "fedper", "finetune", "ifca", "scaffold"]


@pytest.mark.parametrize(
    "method", ["local", *(pytest.param(name, marks=pytest.mark.thorough) for name in OTHER_METHODS)]
)
def test_run_with_packet_errors_and_batteries_saves_every_model(method):
    result = cellfed.simulate("clusters", set=SMALL_RUN | LOSSY_RADIO | {"federation.method": method})
    assert all(result.directory.get_model_path(f"ue-00{subnode_number}").exists() for subnode_number in range(1, 5))
    if method == "local":
        assert any(event["fields"].get("out_of_energy") for event in result.trace("Selection"))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"radio.battery_j": 1}, "radio.battery_j must be unset"),
        ({"federation.timing": "buffered", "radio.environment": "umi"}, "federation.timing"),
        ({"events": [{"round": 3, "subnode": "ue-001", "action": "leave"}]}, "cannot leave in round 3"),
    ],
)
def test_pooled_is_rejected_if_its_learner_can_miss_a_round(settings, cause, tmp_path):
    with pytest.raises(cellfed.CellfedError, match=cause):
        cellfed.simulate("clusters", set=SMALL_RUN | settings | {"federation.method": "pooled"}, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
