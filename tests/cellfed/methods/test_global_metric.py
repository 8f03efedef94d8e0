"""The global model is measured on every subnode's test rows, regardless of which model the subnode uses."""

import numpy as np
import pytest
from safetensors.numpy import load_file

import cellfed
from cellfed.cli.display import format_metric_lines
from cellfed_core.methods.registry import methods
from tests.cluster import LINEAR, Cluster, make_linear_data

SLOPES = {"a": 1, "b": 1, "c": 1, "z": -1}
BASE_SETTINGS = {"data.scaling": "none", "federation.measure_every": 1}


class PerSubnode(cellfed.Method):
    def send(self, server, subnode):
        return {"model": server.model * (0.5 if subnode.id == "z" else 1.5)}

    def why_global_is_untrained(self, scenario, individualized):
        return "nobody is sent it"


def run_cluster(path, method, data=None, **settings):
    cluster = Cluster(
        path, LINEAR, BASE_SETTINGS | {"federation.method": method} | settings, data or make_linear_data(SLOPES)
    )
    return cluster.run(), cluster.checked.source


def compute_saved_model_rmse(result, source):
    weight, bias = sorted(load_file(result.directory.get_model_path()).values(), key=np.ndim, reverse=True)
    test_sets = {name: source.load(name).test for name in SLOPES}
    return {
        name: np.sqrt(np.mean((test_rows.features @ weight.T + bias - test_rows.targets) ** 2))
        for name, test_rows in test_sets.items()
    }


@pytest.mark.parametrize("method", ["fedavg", "individualized", "ditto", "ifca", "fedamp", "finetune", "persubnode"])
def test_the_summary_scores_the_saved_global_model(tmp_path, monkeypatch, method):
    monkeypatch.setitem(methods.entries, "persubnode", PerSubnode)
    result, source = run_cluster(tmp_path, method, **{"downlink.compression": "int8"})
    expected = compute_saved_model_rmse(result, source)
    assert {entry["id"]: entry["global_metric"] for entry in result.subnodes} == pytest.approx(expected, rel=1e-5)
    assert result.global_mean == pytest.approx(np.mean([*expected.values()]), rel=1e-5)
    assert result.global_mean == pytest.approx(result.rounds[-1]["global_mean"])
    assert result.summary["metric"]["global_worst"] == pytest.approx(max(expected.values()), rel=1e-5)
    assert ("The global model on those rows" in str(result)) == (method != "fedavg")


@pytest.mark.parametrize(
    ("method", "rounds"), [("fedavg", list(range(1, 12))), ("ditto", [5, 10, 11]), ("ifca", [11]), ("local", [])]
)
def test_global_model_is_measured_mid_run_only_where_subnodes_cache_it(tmp_path, method, rounds):
    result, _ = run_cluster(tmp_path, method, rounds=11)
    assert [row["round"] for row in result.rounds if row["global_mean"] is not None] == rounds


def test_a_delivery_for_measuring_is_not_charged(tmp_path):
    result, _ = run_cluster(tmp_path, "ifca", radio={})
    requests, messages = (
        list(result.trace("GlobalMeasurementRequest")),
        [record for record in result.trace() if record.get("bytes")],
    )
    assert len(requests) == 4
    assert not any(record.get("counted", True) or "airtime_s" in record for record in requests)
    downlink_records = [
        record
        for record in messages
        if record["source"] == "central-node" and record["destinations"] != ["ai-mgmt-node"]
    ]
    counted = [
        record["bytes"]
        for record in downlink_records
        if record.get("counted", True) and record["message"] != "Completion"
    ]
    assert result.summary["totals"]["downlink_bytes"] == sum(counted)


def test_each_model_variant_measures_the_global_model_at_its_size(tmp_path):
    data = make_linear_data(SLOPES)
    data["z"] = np.c_[data["z"][0], data["z"][0][:, 1]], data["z"][1]
    result, _ = run_cluster(tmp_path, "fedamp", data, **{"model.alignment": "stretch"})
    z_entry = result.summary["subnodes"]["z"]
    assert z_entry["global_metric"] > 1 > 0.5 > z_entry["metric"]


@pytest.mark.parametrize(("method", "reason"), [("fedamp", "it is only the mean"), ("persubnode", "nobody is sent it")])
def test_untrained_global_model_is_rejected_after_the_method_is_unregistered(tmp_path, method, reason):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(methods.entries, "persubnode", PerSubnode)
        result, _ = run_cluster(tmp_path, method)
    with pytest.raises(cellfed.CellfedError, match=f"not trained for use, as {reason}.*name a subnode, such as 'a'"):
        result.model()
    assert result.model("a").predict(np.eye(2)).shape == (2, 1)


@pytest.mark.parametrize(("method", "expected_ids"), [("fedavg", "abcz"), ("ditto", "abcz"), ("fedamp", "abc")])
def test_a_subnode_with_only_test_rows_counts_where_a_global_model_can_serve_it(method, expected_ids):
    data, test_sets = make_linear_data({"a": 1, "b": 1, "c": 1}), make_linear_data(SLOPES)
    test_sets = {name: (features * 1.1, targets * 1.1) for name, (features, targets) in test_sets.items()}
    result = cellfed.simulate(data=data, test_data=test_sets, set=LINEAR | {"federation.method": method})
    assert "".join(result.summary["subnodes"]) == expected_ids
    assert result.global_mean == pytest.approx(np.mean([entry["global_metric"] for entry in result.subnodes]))


@pytest.mark.parametrize(("rows", "is_reported"), [(5, True), (60, False)])
def test_mean_skewed_by_a_small_test_set_is_reported(tmp_path, rows, is_reported):
    result, _ = run_cluster(tmp_path, "fedavg", make_linear_data(SLOPES) | make_linear_data({"z": -1}, rows))
    weighted = result.summary["metric"]["weighted_mean"]
    notice = f"z has only one or two test rows. Weighted by test rows, the mean is {weighted:.4g}."
    assert (notice in format_metric_lines(result.summary)) == is_reported
