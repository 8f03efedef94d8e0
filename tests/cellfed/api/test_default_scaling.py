"""The default of `data.scaling` for each kind of model and data."""

import numpy as np
import pytest
import torch
from torch import nn

import cellfed

RNG = np.random.default_rng(0)
POWERS_DBM = RNG.normal(-70, 10, (200, 2))
LABELS = np.array(["far", "near"])[(POWERS_DBM[:, 0] > -70).astype(int)]
NO_LEARNING_SETTINGS = {
    "rounds": 1,
    "federation.method": "fedavg",
    "training.iterations": 1,
    "training.learning_rate": 1e-9,
}


def build_pretrained_module():
    module = nn.Linear(2, 2)
    module.load_state_dict({"weight": torch.tensor([[-1, 0], [1, 0.0001]]), "bias": torch.tensor([-70.0, 70])})
    return module


def build_self_seeding_module():
    torch.manual_seed(3)
    return nn.Linear(2, 2)


@pytest.fixture
def table_scenario(tmp_path):
    lines = [f"{row % 2},{a},{b},{label}" for row, ((a, b), label) in enumerate(zip(POWERS_DBM, LABELS, strict=True))]
    (path := tmp_path / "rows.csv").write_text("\n".join(["site,p,q,range", *lines]))
    return {"data": {"path": str(path), "subnode_by": "site", "targets": ["range"], "task": "classification"}}


@pytest.mark.parametrize("model", [build_pretrained_module(), build_pretrained_module])
def test_a_pretrained_module_receives_unscaled_table_rows(table_scenario, model):
    assert cellfed.simulate(table_scenario, model=model, set=NO_LEARNING_SETTINGS).mean == 1


def test_a_registered_pretrained_model_receives_unscaled_table_rows(table_scenario, monkeypatch):
    monkeypatch.setitem(cellfed.model.entries, "pretrained", build_pretrained_module)
    assert cellfed.simulate(table_scenario, set=NO_LEARNING_SETTINGS | {"model.structure": "pretrained"}).mean == 1


@pytest.mark.parametrize(
    "model", [lambda: nn.Linear(2, 2), build_self_seeding_module, lambda shape: nn.Linear(shape.inputs, 2)]
)
def test_a_new_module_gets_a_table_scaled_and_arrays_unscaled(table_scenario, model):
    assert cellfed.simulate(table_scenario, model=model, set=NO_LEARNING_SETTINGS).scenario.data.scaling == "auto"
    assert (
        cellfed.simulate(model=model, data={"a": (POWERS_DBM, LABELS)}, set=NO_LEARNING_SETTINGS).scenario.data.scaling
        == "none"
    )


@pytest.mark.parametrize("to_model_argument", [lambda model: model, lambda model: model.module])
def test_a_model_from_a_previous_run_retains_its_scaling_and_classes(table_scenario, to_model_argument):
    previous_model = cellfed.simulate(table_scenario, set={"rounds": 3, "model.hidden": []}).model()
    near_mask = POWERS_DBM[:, 0] > -65
    result = cellfed.simulate(
        model=to_model_argument(previous_model),
        data={"a": (POWERS_DBM[near_mask], LABELS[near_mask])},
        set=NO_LEARNING_SETTINGS,
    )
    assert result.mean == 1
    np.testing.assert_allclose(
        result.model().predict(POWERS_DBM, scores=True), previous_model.predict(POWERS_DBM, scores=True), atol=1e-4
    )
    with pytest.raises(cellfed.CellfedError, match="other features than"):
        cellfed.simulate(model=previous_model, data={"a": (POWERS_DBM[:, :1], LABELS)}, set=NO_LEARNING_SETTINGS)


def test_a_run_on_unscaled_rows_that_learns_nothing_names_the_setting(caplog):
    data, settings = {"a": (100 * POWERS_DBM, POWERS_DBM[:, 0])}, {"rounds": 2, "training.schedule": "constant"}
    cellfed.simulate(model=nn.Linear(2, 1), data=data, set=settings | {"data.scaling": "pooled"})
    assert "data.scaling" not in caplog.text
    cellfed.simulate(model=nn.Linear(2, 1), data=data, set=settings)
    assert 'diverges: try data.scaling = "pooled"' in caplog.text
