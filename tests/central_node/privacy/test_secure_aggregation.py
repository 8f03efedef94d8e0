"""The information that the central node receives under `privacy.secure_aggregation`."""

import math

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import cellfed
from ai_mgmt_node.federation.method_runner import Federation
from cellfed_core.privacy.word_encoding import decode_values
from cellfed_core.protocol import pb
from cellfed_core.storage.model_files import read_model_spec
from tests.central_node.privacy.runs import (
    MASKED,
    SMALL_ECHO,
    RecordingCluster,
    compute_fixed_update,
    list_subnode_ids,
    load_global_vector,
)
from tests.cluster import LINEAR, make_linear_data, read_model_bytes, read_trace_records

STAGES = (pb.PublicKeys, pb.SecretShares, pb.LocalModelUpload, pb.UnmaskShares)
QUANTUM = 2.0**-23


@pytest.fixture
def recorded_sums(monkeypatch):
    """Record every mean update that reaches the management node."""
    mean_updates, take_sum = [], Federation.accept_summed_update

    def record_sum(self, summed, payload):
        mean_updates.append(np.frombuffer(payload).copy())
        take_sum(self, summed, payload)

    monkeypatch.setattr(Federation, "accept_summed_update", record_sum)
    return mean_updates


def list_events(directory, name):
    return [record for record in read_trace_records(directory.path) if record["message"] == name]


def compute_correlation(first, second):
    return abs(np.corrcoef(first, second)[0, 1])


@st.composite
def draw_dropouts(draw):
    count = draw(st.integers(3, 24))
    max_dropouts = min(7, count - max(3, math.ceil(2 * count / 3)))
    return count, draw(
        st.dictionaries(
            st.sampled_from(list_subnode_ids(count)),
            st.sampled_from(STAGES),
            min_size=max_dropouts // 2,
            max_size=max_dropouts,
        )
    )


@settings(max_examples=12, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(draw_dropouts())
def test_unmasked_sum_equals_the_plain_sum_for_dropouts_at_any_stage(
    tmp_path_factory, fixed_update_settings, recorded_sums, case
):
    count, dropout_stages = case
    scenario = SMALL_ECHO | MASKED | fixed_update_settings | {"federation.subnodes": count}
    cluster = RecordingCluster(
        tmp_path_factory.mktemp("run"),
        "echo",
        scenario,
        should_drop=lambda id, message: type(message.body) is dropout_stages.get(id),
    )
    recorded_sums.clear()
    cluster.run()
    included_ids = [id for id in list_subnode_ids(count) if dropout_stages.get(id, pb.UnmaskShares) is pb.UnmaskShares]
    (unmasking,), (mean,) = list_events(cluster.directory, "Unmasking"), recorded_sums
    assert unmasking["destinations"] == included_ids and not list_events(cluster.directory, "Waiting")[1:]
    plain = np.mean([compute_fixed_update(id, len(mean)) for id in included_ids], axis=0)
    np.testing.assert_allclose(mean, plain, atol=count * QUANTUM)


def test_sum_is_not_unmasked_with_too_few_survivors_and_is_retried(tmp_path, fixed_update_settings, recorded_sums):
    def should_drop(subnode, message):
        return isinstance(message.body, pb.LocalModelUpload) and subnode > "ue-005"

    cluster = RecordingCluster(
        tmp_path,
        "echo",
        SMALL_ECHO | MASKED | fixed_update_settings | {"federation.subnodes": 9},
        should_drop=should_drop,
    )
    cluster.run()
    order = [record["message"] for record in read_trace_records(cluster.directory.path)]
    retry_index = next(
        index
        for index, record in enumerate(read_trace_records(cluster.directory.path))
        if "5 of 9" in str(record["fields"])
    )
    assert "UnmaskRequest" not in order[:retry_index] and "KeyRequest" in order[retry_index:]
    np.testing.assert_allclose(
        recorded_sums,
        [np.mean([compute_fixed_update(id, 500) for id in list_subnode_ids(5)], axis=0)],
        atol=9 * QUANTUM,
    )


def test_nothing_that_the_central_node_receives_correlates_with_one_update(tmp_path, fixed_update_settings):
    def compute_correlations(directory, settings, decode_payload):
        cluster = RecordingCluster(
            directory, "echo", SMALL_ECHO | fixed_update_settings | {"model.megabytes": 0.04, **settings}
        )
        cluster.run()
        payloads = [message.payload for _, message in cluster.received if len(message.payload) >= 40_000]
        other_sizes = [message.size for _, message in cluster.received if len(message.payload) < 40_000]
        assert len(cluster.list_uploads()) == 16 and max(other_sizes) < 4000
        initial = np.frombuffer(payloads[0], np.float32)
        vectors = [decode_payload(payload, initial) for payload in payloads[1:]]
        return np.array(
            [
                [compute_correlation(vector, compute_fixed_update(id, 10_000)) for id in list_subnode_ids(16)]
                for vector in vectors
            ]
        )

    plain = compute_correlations(
        tmp_path / "plain", {}, lambda payload, initial: np.frombuffer(payload, np.float32) - initial
    )
    masked = compute_correlations(
        tmp_path / "masked", MASKED, lambda payload, _: decode_values(np.frombuffer(payload, "u4", 10_000))
    )
    assert plain.max(axis=0).min() > 0.99
    assert masked.shape == (16, 16) and masked.max() < 6 / math.sqrt(10_000)


@pytest.mark.parametrize("node", ["central", "manager"])
def test_round_replayed_without_one_subnode_does_not_reveal_its_update(
    tmp_path, fixed_update_settings, recorded_sums, node
):
    cluster = RecordingCluster(
        tmp_path, "echo", SMALL_ECHO | MASKED | fixed_update_settings | {"model.megabytes": 0.04, "rounds": 2}
    )

    async def kill_after_unmasking(cluster):
        await cluster.crash_in_aggregation(node, round=1)
        cluster.tasks["ue-007"].cancel()

    cluster.run(kill_after_unmasking)
    first, replayed, _ = recorded_sums
    unmaskings = list_events(cluster.directory, "Unmasking")
    assert [entry["round"] for entry in unmaskings] == [1, 1, 2] and "ue-007" not in unmaskings[1]["destinations"]
    # The maximum correlation of any linear combination of the two sums; 1 if the replay had the same terms.
    update = compute_fixed_update("ue-007", 10_000)
    stacked_sums = np.stack([first, replayed], axis=1)
    assert compute_correlation(stacked_sums @ np.linalg.lstsq(stacked_sums, update)[0], update) < 0.9
    assert [entry["fields"]["repeated"] for entry in unmaskings] == [False, True, False]


def test_models_scaling_and_classes_match_a_plain_run_and_profiles_omit_them(tmp_path):
    rng = np.random.default_rng(0)
    data = {
        name: (rng.normal(1e6 + rows, 30, (rows, 3)), rng.choice(classes, rows))
        for name, rows, classes in (("a", 40, ["x", "y"]), ("b", 90, ["y"]), ("c", 300, ["y", "secret"]))
    }
    scenario = {"data.task": "classification", "federation.method": "fedavg", "data.scaling": "pooled"}
    plain = cellfed.simulate(LINEAR, data=data, set=scenario)
    cluster = RecordingCluster(tmp_path, LINEAR, scenario | MASKED, data)
    masked = cluster.run()
    np.testing.assert_allclose(load_global_vector(masked), load_global_vector(plain), atol=1e-5)
    masked_spec, plain_spec = (read_model_spec(result.directory.get_model_path()) for result in (masked, plain))
    assert masked_spec.classes == plain_spec.classes == ["secret", "x", "y"]
    for field in ("centre", "scale"):
        np.testing.assert_allclose(
            *(np.frombuffer(getattr(entry.features, field)) for entry in (masked_spec, plain_spec)), rtol=1e-9
        )
    profiles = [message.body for _, message in cluster.received if isinstance(message.body, pb.DataProfile)]
    assert len(profiles) == 3 and not any(entry.classes or entry.features.mean for entry in profiles)


def test_adaptive_still_individualizes_and_each_personal_model_stays_on_its_subnode(tmp_path):
    data, test_settings = make_linear_data({"a": 1, "b": 1, "c": 1, "z": -1}), {"tests.every": 1, "rounds": 4}
    cluster = RecordingCluster(tmp_path, LINEAR, MASKED | test_settings, data)
    result = cluster.run()
    assert result.summary["subnodes"]["z"]["type"] == "individualized" and result.worst < 0.15
    assert {part.name for _, message in cluster.list_uploads() for part in message.body.parts} == {"masked"}
    assert [file.name for file in result.directory.models.iterdir()] == ["global.safetensors"]
    assert result.model("z").predict([[1, 1]]) == pytest.approx(-1, abs=0.1)
    assert result.model().predict([[1, 1]]) > 0
    assert read_model_bytes(cellfed.simulate(LINEAR, data=data, set=MASKED | test_settings).path) == read_model_bytes(
        result.path
    )


def test_every_stage_is_a_message_that_costs_airtime():
    result = cellfed.simulate(
        "echo", set=SMALL_ECHO | MASKED | {"radio.resource_blocks": 5, "selection.policy": "paoi"}
    )
    subnode = next(result.trace("Unmasking"))["destinations"][0]
    ladder = [entry for entry in result.trace(node=subnode, round=1) if entry["kind"] == "message"]
    stages = ["KeyRequest", "PublicKeys", "NeighbourKeys", "SecretShares", "NeighbourShares", "TrainingInstruction"]
    stages += ["LocalModelUpload", "UnmaskRequest", "UnmaskShares"]
    stage_records = [entry for entry in ladder if entry["message"] in stages][: len(stages)]
    assert [entry["message"] for entry in stage_records] == stages and all(
        entry["airtime_s"] > 0 for entry in stage_records
    )


def test_method_that_uploads_more_than_the_model_is_rejected_by_name(monkeypatch):
    class ExtraUploadMethod(cellfed.Method):
        def train(self, local, received):
            return {"model": received["model"], "loss": 1.0}

    monkeypatch.setitem(cellfed.method.entries, "chatty", ExtraUploadMethod)
    with pytest.raises(cellfed.CellfedError, match=r"'chatty' uploads \['model', 'loss'\]"):
        cellfed.simulate("echo", set=SMALL_ECHO | MASKED | {"federation.method": "chatty"})
