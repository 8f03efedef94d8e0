"""Restrictions on methods and settings when the management node receives only the sum of the uploads."""

import numpy as np
import pytest

import cellfed
from ai_mgmt_node.federation.method_runner import Federation
from cellfed.methods.fedadam import FedAdam
from cellfed.runtime.preflight.scenario_checks import check_scenario
from cellfed.scenarios import load_scenario
from cellfed_core.methods.registry import build_method, methods
from cellfed_core.protocol import pb

NEED_SINGLE_UPLOADS = {"fedamp", "fednova", "fedproto", "ifca", "individualized", "local", "pooled", "scaffold"}

MASKED = {"privacy.secure_aggregation": True}


@pytest.mark.parametrize("name", sorted(set(methods.entries) - {"adaptive", "heterofl"}))
def test_method_that_needs_single_uploads_is_rejected_by_name(name):
    scenario = load_scenario("los" if name == "fedproto" else "clusters", MASKED | {"federation.method": name})
    if name in NEED_SINGLE_UPLOADS:
        with pytest.raises(cellfed.CellfedError, match=f"method '{name}' needs individual uploads.*secure_aggregation"):
            check_scenario(scenario, live=False)
    else:
        assert type(build_method(scenario)) is methods[name]


@pytest.mark.parametrize(
    ("key", "value", "expected_message"),
    [
        ("federation.aggregator", "median", "the aggregator 'median' needs individual uploads"),
        ("tests.on_management_request", True, "tests.on_management_request needs individual uploads"),
        ("model.alignment", "stretch", "model.alignment needs uploads of different sizes"),
    ],
)
def test_setting_that_needs_single_uploads_is_rejected_by_name(key, value, expected_message):
    with pytest.raises(cellfed.CellfedError, match=expected_message):
        check_scenario(load_scenario("clusters", MASKED | {"federation.method": "fedavg", key: value}))


def test_subclass_inherits_neither_sum_only_support_nor_the_summed_form(monkeypatch):
    class ReplacedAggregateMethod(FedAdam):
        def aggregate(self, server, uploads):
            server.step(uploads[-1]["model"])

    class AdaptiveSubclass(methods["adaptive"]):
        pass

    for method_type in (ReplacedAggregateMethod, AdaptiveSubclass):
        monkeypatch.setitem(methods.entries, "mine", method_type)
        with pytest.raises(cellfed.CellfedError, match="'mine' needs individual uploads"):
            check_scenario(load_scenario("clusters", MASKED | {"federation.method": "mine"}))


def test_the_sum_moves_the_global_model_but_makes_no_variance_negative():
    tensors = [pb.TensorSpec(name="weight", dtype="float32", shape=[2])]
    tensors.append(pb.TensorSpec(name="norm.running_var", dtype="float32", shape=[2], buffer=True))
    model = pb.InitialModel(parts=[pb.PartHeader(part=pb.PART_WHOLE, layout=pb.TensorList(tensors=tensors))])
    federation = Federation(load_scenario("echo", MASKED | {"federation.quorum": 3}))
    federation.add_variant("only", model, {pb.PART_WHOLE: np.ones(4, np.float32)})
    federation.accept_summed_update(pb.SummedUpdate(samples=7), np.array([0.5, -2, 0.25, -2]).data.cast("B"))
    assert federation.aggregate(pb.AggregationRequest()).aggregated
    assert federation.server.model.vectors[pb.PART_WHOLE].tolist() == [1.5, -1, 1.25, 1]
