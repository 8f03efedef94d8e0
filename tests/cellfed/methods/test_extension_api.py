"""The default behaviour that a custom method inherits, and the errors for incorrect methods."""

import operator
import re
import runpy

import numpy as np
import pytest
import torch
from pytest import approx
from torch import nn

import cellfed
from tests.cellfed.methods.closed_form import build_linear, load_model_weights, make_rows, simulate_method
from tests.cluster import read_model_bytes
from tests.paths import ROOT

THREE_SUBNODES = {"a": make_rows(4), "b": make_rows(8), "c": make_rows(12)}


def register_custom_method(**hooks):
    cellfed.method.named("own")(type("Own", (cellfed.Method,), hooks))
    return "own"


def list_deliveries(result, round):
    sent = (record for record in result.trace("FederatedModelDelivery", round=round) if record["step"] == "S24")
    return [
        (record["fields"]["header"].get("name", "model"), record["mode"], *record["destinations"]) for record in sent
    ]


def test_a_copy_of_fedavg_gives_the_built_ins_models():
    @cellfed.method
    class Copy(cellfed.Method):
        def send(self, server, subnode):
            return {"global": server.model}

        def train(self, local, received):
            return {"local": local.fit(received["global"])}

        def aggregate(self, server, uploads):
            server.step(server.mean(uploads, "local"))

        def model(self, local, received):
            return received["global"]

    settings = {"rounds": 3, "federation.subnodes": 4}
    copy, built_in = (
        cellfed.simulate("beam", set=settings | {"federation.method": method_name})
        for method_name in ("copy", "fedavg")
    )
    assert read_model_bytes(copy.path) == read_model_bytes(built_in.path)


def test_documented_methods_give_the_expected_weights():
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/methods.md").read_text(), re.DOTALL)
    exec("\n".join(block for block in blocks if "@cellfed.method" in block), {})
    # The losses are 16 and 64, so with their samples a weighs 1 and b 12.
    assert load_model_weights(simulate_method("fairavg")) == approx((2 + 12 * 4) / 13)
    assert load_model_weights(simulate_method("fairavg", methods={"fairavg": {"q": 0}})) == approx(3.5)
    assert load_model_weights(simulate_method("plainloop", training__iterations=2)) == approx(5.25)


def test_delivery_mode_depends_on_the_bundle_recipients():
    def send(self, server, subnode):
        return {"model": server.model, "half": server.model * 0.5, "rank": float(subnode.id == "c")}

    assert list_deliveries(simulate_method(register_custom_method(send=send), THREE_SUBNODES, rounds=3), 2) == [
        ("model", "multicast", "a", "b", "c"),
        ("half", "multicast", "a", "b", "c"),
        ("rank", "multicast", "a", "b"),
        ("rank", "unicast", "c"),
    ]


def test_equal_individualized_models_are_still_never_multicast():
    assert list_deliveries(simulate_method("individualized", THREE_SUBNODES, rounds=2), 1) == [
        ("own", "unicast", name) for name in "abc"
    ]


def test_numbers_arrays_and_dicts_arrive_as_they_were_sent():
    bundles = {"count": 3, "flag": True, "mask": np.eye(2, dtype=bool), "means": {"x": np.arange(3.0), "y": 0.5}}
    observed = []

    def aggregate(self, server, uploads):
        observed.append(dict(uploads[0]))
        observed.append(server.mean(uploads, "means"))

    send, train = (lambda *_: bundles), (lambda self, local, received: {name: received[name] for name in bundles})
    simulate_method(
        register_custom_method(
            send=send, train=train, aggregate=aggregate, model=lambda *_: {"weight": np.zeros((1, 1))}
        )
    )
    np.testing.assert_equal(observed, [bundles, bundles["means"]])
    assert (type(observed[0]["count"]), type(observed[0]["flag"])) == (int, bool)


@pytest.mark.parametrize("name", ["weights", "update"])
def test_top_k_finds_the_right_base_for_a_bundle_of_any_name(name):
    """From (8, 8) the step is (-1, -1.25), of which only the second value is uploaded."""

    def train(self, local, received):
        trained = local.fit(received["model"])
        return {name: trained if name == "weights" else trained - received["model"]}

    def aggregate(self, server, uploads):
        server.step(server.mean(uploads, name) + (0 if name == "weights" else server.model))

    method, data = register_custom_method(train=train, aggregate=aggregate), {"a": ([[1.0, 0], [0, 1]], [[4.0], [3]])}
    result = simulate_method(method, data, lambda: build_linear(8, 2), uplink={"compression": "topk", "keep": 0.5})
    assert load_model_weights(result) == approx([8, 6.75])


def test_a_rejection_undoes_the_aggregation_and_the_subnodes_state():
    counts = []

    def train(self, local, received):
        local.state["rounds"] = [*local.state.get("rounds", []), local.round]
        return {"model": local.fit(received["model"]), "rounds": np.array(local.state["rounds"])}

    def aggregate(self, server, uploads):
        for upload in uploads:
            server.state["seen"] = server.state.get("seen", 0) + 1
            upload.subnode.state.setdefault("tally", np.zeros(1))[:] += 1
            if (server.round, upload.subnode.id) == (2, "b"):
                upload.reject("not today")
        counters = [subnode.state["tally"][0] for subnode in server.subnodes.values()]
        counts.append((server.state["seen"], counters, uploads[-1]["rounds"].tolist()))

    result = simulate_method(register_custom_method(train=train, aggregate=aggregate), rounds=3)
    assert counts == [(2, [1, 1], [1]), (3, [2, 1], [1, 2]), (5, [3, 2], [1, 3])]
    assert [(record["destinations"], record["fields"]["reason"]) for record in result.trace("Rejected")] == [
        (["b"], "not today")
    ]


@pytest.mark.parametrize("method", ["fedavg", "ditto", "local"])
@pytest.mark.parametrize(
    "settings",
    [{"training__momentum": 0.5}, {"training__optimizer": "adam"}, {"uplink__compression": "topk"}],
    ids=["momentum", "adam", "topk"],
)
def test_one_round_of_nan_costs_a_subnode_only_that_round(method, settings):
    class NanInjectingMethod(cellfed.method[method]):
        def train(self, local, received):
            if (local.id, local.round) == ("a", 2):
                local.kept *= np.nan
                received["model"] *= np.nan
            return super().train(local, received)

    result = simulate_method(cellfed.method(NanInjectingMethod).__name__.lower(), rounds=4, **settings)
    assert [record["destinations"] for record in result.trace("Aggregation")] == [
        ["a", "b"],
        ["b"],
        ["a", "b"],
        ["a", "b"],
    ]
    assert np.isfinite(load_model_weights(result, "a"))


def test_subnode_whose_code_raises_is_excluded_and_its_block_reassigned():
    def train(self, local, received):
        return {"model": local.fit(received["model"] if local.id != "a" else received["modle"])}

    result = simulate_method(
        register_custom_method(train=train), THREE_SUBNODES, rounds=2, radio={"resource_blocks": 1}
    )
    assert [record["destinations"] for record in result.trace("Aggregation")] == [["b"], ["c"]]
    assert re.fullmatch(
        r"KeyError: 'modle' \(test_extension_api.py, line \d+, in train\)",
        next(result.trace("Rejected"))["fields"]["reason"],
    )


def test_state_preserves_value_types_across_rounds():
    state, observed = {1: [np.float32(2), (None, "x")], "t": torch.ones(2), "best": float("inf")}, []

    def train(self, local, received):
        observed.append(dict(local.state))
        local.state |= state
        return {"model": received["model"]}

    simulate_method(register_custom_method(train=train), {"a": make_rows(1)}, rounds=2)
    assert repr(observed) == repr([{}, state])


def test_batches_are_reiterable_and_rows_yields_each_row_once():
    observed = []

    def train(self, local, received):
        module, loader = local.module(received["model"]), local.batches(3)
        observed.extend(
            [len(loader), len([*loader, *loader]), torch.cat([y for _, y in local.rows()]).flatten().tolist()]
        )
        return {"model": local.weights_of(module)}

    result = simulate_method(
        register_custom_method(train=train), {"a": (np.ones((5, 1)), np.arange(5.0)[:, None])}, training__batch_size=2
    )
    assert (observed[:2], sorted(observed[2])) == ([3, 6], [0, 1, 2, 3, 4])
    assert next(result.trace("LocalTraining"))["fields"]["iterations"] == 6


def test_a_step_that_makes_a_variance_negative_is_rejected():
    method = register_custom_method(
        aggregate=lambda self, server, uploads: server.step(20 * server.mean(uploads) - 19 * server.model)
    )
    with pytest.raises(cellfed.CellfedError, match=r"running_var' negative; add \.with_buffers"):
        simulate_method(method, {"a": make_rows(1, 2)}, lambda: nn.Sequential(nn.BatchNorm1d(1), build_linear()))


def test_momentum_and_custom_steps_do_not_extrapolate_buffers():
    data = {"a": (np.array([[1.0], [3]], np.float32), np.zeros((2, 1), np.float32))}
    for method in ("fedavgm", "fedadam", "fednova", "scaffold", "individualized", "fedamp"):
        result = simulate_method(
            method, data, lambda: nn.Sequential(nn.BatchNorm1d(1, momentum=0.5), build_linear(1)), rounds=4
        )
        assert result.model("a").module[0].running_mean.item() == approx(2 * 15 / 16), method


INVALID_HOOKS = {
    "did you mean `aggregate`": {"agregate": lambda *_: None},
    "`fit`, which nothing calls; did you mean `train`": {"fit": lambda *_: None},
    "what `aggregate` returns is not used": {"aggregate": lambda self, server, uploads: server.mean(uploads)},
    "made 'model' not finite": {"aggregate": lambda self, server, _: server.step(server.model * np.nan)},
    "Weights are not an array": {
        "aggregate": lambda self, _, uploads: np.mean([upload["model"] for upload in uploads], 0)
    },
    "has no attribute 'seen'": {"aggregate": lambda self, server, _: setattr(server, "seen", 1)},
    "does not support item assignment": {"send": lambda self, server, _: operator.setitem(server.state, "seen", 1)},
    "`anchor` and `mu` together": {
        "train": lambda self, local, received: local.fit(received["model"], anchor=received["model"])
    },
    "model_type 'personal'; choose from": {"model_type": "personal"},
    "must return a list of names": {"kept_layers": lambda *_: "last"},
    "must return a dict such as": {"train": lambda self, local, received: local.fit(received["model"])},
    "'notes' from `train` holds str": {"train": lambda *_: {"notes": "text"}},
    "state cannot hold set": {"train": lambda self, local, _: local.state.update(seen=set()) or {}},
    "keep it in server.state or local.state": {"train": lambda self, *_: setattr(self, "count", 1)},
    "use server.step": {"aggregate": lambda self, server, _: setattr(server, "model", None)},
    "an upload that lacks 'control'": {"aggregate": lambda self, server, uploads: server.mean(uploads, "control")},
    r"ZeroDivisionError: .* \(test_extension_api.py, line": {"aggregate": lambda *_: 1 / 0},
    "read-only": {"train": lambda self, local, received: received["model"]["weight"].fill(0)},
}


@pytest.mark.parametrize("cause", INVALID_HOOKS)
def test_invalid_hook_raises_a_one_line_error(cause):
    with pytest.raises(cellfed.CellfedError, match=cause) as error:
        simulate_method(register_custom_method(**INVALID_HOOKS[cause]))
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"methods.ifca.cluster": 2}, "'methods.ifca.cluster'; did you mean 'clusters'"),
        ({"methods.ifca.clusters": 0}, "methods.ifca.clusters: it should be greater than or equal to 1"),
        ({"methods.ifca.clusters": True}, "methods.ifca.clusters: it should be a valid integer"),
        ({"methods.icfa.clusters": 2}, "unknown method 'icfa'; did you mean 'ifca'"),
        ({"federation.method": "FedAvg"}, "did you mean 'fedavg'"),
        ({"federation.method": "scaffold", "training.optimizer": "adam"}, "needs SGD"),
    ],
)
def test_a_methods_settings_are_checked_before_the_run(settings, cause):
    with pytest.raises(cellfed.CellfedError, match=cause):
        cellfed.simulate("echo", set=settings)


def test_plugin_is_scoped_to_its_run_and_cannot_replace_a_built_in(tmp_path):
    plugin = tmp_path / "mine.py"
    plugin.write_text("import cellfed\n\n@cellfed.method\nclass Mine(cellfed.Method): ...\n")
    assert load_model_weights(simulate_method("mine", plugins=[str(plugin)])) == approx(3.5)
    with pytest.raises(cellfed.CellfedError, match="unknown method 'mine'"):
        simulate_method("mine")
    for registry, name in (("method", "fedavg"), ("aggregator", "mean"), ("policy", "paoi"), ("model", "mlp")):
        plugin.write_text(f"import cellfed\n\ncellfed.{registry}.named({name!r})(lambda: 0)\n")
        with pytest.raises(cellfed.CellfedError, match=f"'{name}' is a built-in"):
            runpy.run_path(plugin)
