"""An invalid upload is traced with its reason and excluded. The echo task makes the expected sums easy to compute."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from cellfed_core.errors import CellfedError
from cellfed_core.protocol import pb
from cellfed_core.protocol.framing import FramedMessage
from subnode.learners.echo import EchoLearner
from tests.cluster import Cluster, InterceptedLink

SETTINGS = {"rounds": 3, "federation.subnodes": 3, "model.megabytes": 0.00016}  # ten tensors of four values
HONEST_SUBNODES, FAULTY_SUBNODE = ["ue-001", "ue-002"], "ue-003"


def make_upload_mutator(mutate):
    def intercept_message(message):
        upload, weights = pb.LocalModelUpload(), np.frombuffer(message.payload, np.float32).copy()
        upload.CopyFrom(message.body)
        mutate(upload, weights)
        return [FramedMessage.from_body(upload, weights.view(np.uint8).data, message.envelope.round)]

    return intercept_message


def inject_weight_value(weight_value):
    return make_upload_mutator(lambda _, weights: weights.put(7, weight_value))


def override_sample_count(count):
    return make_upload_mutator(lambda upload, _: setattr(upload, "sample_count", count))


def override_tensor_spec(**fields):
    spec = pb.TensorSpec(**{"name": "layer0", "dtype": "float32", "shape": [4], **fields})
    return make_upload_mutator(lambda upload, _: upload.parts[0].layout.tensors[0].CopyFrom(spec))


def run_tampered_cluster(path, tamper, rounds=(2,), faulty_subnodes=(FAULTY_SUBNODE,), settings=None):
    def intercept_message(message):
        is_due = isinstance(message.body, pb.LocalModelUpload) and message.envelope.round in rounds
        return tamper(message) if is_due else [message]

    async def start_subnodes(cluster):
        for subnode in cluster.checked.started_ids:
            cluster.start_subnode(
                subnode,
                lambda link, is_faulty=subnode in faulty_subnodes: (
                    InterceptedLink(link, intercept_message) if is_faulty else link
                ),
            )

    return Cluster(path, "echo", SETTINGS | (settings or {})).run(start_subnodes, start=[])


def compute_weight_change(result):
    initial = np.fromfile(next(result.directory.checkpoint.glob("variants/*.weights")), np.float32)
    return (
        np.concatenate([tensor for _, tensor in sorted(load_file(result.directory.get_model_path()).items())]) - initial
    )


def compute_mean_increment(subnodes):
    return np.mean([EchoLearner(subnode).increment for subnode in subnodes])


FAULTS = {
    "nan": (inject_weight_value(np.nan), "non-finite values"),
    "infinity": (inject_weight_value(-np.inf), "non-finite values"),
    "oversized": (inject_weight_value(1e6), "an oversized update"),
    "overflowing": (inject_weight_value(3e38), "an oversized update"),
    "name": (override_tensor_spec(name="other"), "'other' float32[4] should be 'layer0' float32[4]"),
    "shape": (override_tensor_spec(shape=[2, 2]), "float32[2, 2] should be"),
    "broadcastable": (override_tensor_spec(shape=[1, 4]), "float32[1, 4] should be"),
    "scalar": (override_tensor_spec(shape=[]), "float32[] should be"),
    "dtype": (override_tensor_spec(dtype="int32"), "int32[4] should be"),
    "missing tensor": (
        make_upload_mutator(lambda upload, _: upload.parts[0].layout.tensors.pop()),
        "9 tensors instead of 10",
    ),
    "missing part": (make_upload_mutator(lambda upload, _: upload.parts.pop()), "do not add up"),
    "no model": (
        lambda message: [FramedMessage.from_body(pb.LocalModelUpload(sample_count=1), round=2)],
        "lacks 'model'",
    ),
    "cut short": (lambda message: [FramedMessage.from_body(message.body, message.payload[:-4], 2)], "do not add up"),
    "stale base": (
        make_upload_mutator(lambda upload, _: setattr(upload.parts[0], "base_version", 0)),
        "from version 0",
    ),
    "no samples": (override_sample_count(0), "a sample count of 0"),
    "absurd samples": (override_sample_count(2**60), f"a sample count of {2**60}"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_invalid_update_is_excluded_from_its_round_only(tmp_path, fault):
    tamper, reason = FAULTS[fault]
    result = run_tampered_cluster(tmp_path, tamper)
    (rejected,) = result.trace("Rejected")
    assert (rejected["round"], rejected["destinations"]) == (2, [FAULTY_SUBNODE])
    assert reason in rejected["fields"]["reason"]
    assert compute_weight_change(result) == pytest.approx(
        2 * compute_mean_increment([*HONEST_SUBNODES, FAULTY_SUBNODE]) + compute_mean_increment(HONEST_SUBNODES),
        abs=1e-6,
    )


@pytest.mark.parametrize("round", [1, 2], ids=["stale", "duplicate"])
def test_a_stale_or_second_upload_does_not_count(tmp_path, round):
    def add_extra_upload(message):
        (modified_upload,) = inject_weight_value(0.5)(message)
        extra = FramedMessage.from_body(modified_upload.body, modified_upload.payload, round)
        return [extra, message] if round == 1 else [message, extra]

    result = run_tampered_cluster(tmp_path, add_extra_upload)
    (rejected,) = result.trace("Rejected")
    assert rejected["fields"]["reason"] == f"a stale or repeated upload, of round {round}"
    assert compute_weight_change(result) == pytest.approx(
        3 * compute_mean_increment([*HONEST_SUBNODES, FAULTY_SUBNODE]), abs=1e-6
    )


@pytest.mark.parametrize("aggregator", ["median", "trimmed_mean"])
def test_robust_aggregator_tolerates_outliers_that_pass_validation(tmp_path, aggregator):
    add_small_offset = make_upload_mutator(lambda _, weights: np.add(weights, 0.1, out=weights))
    result = run_tampered_cluster(
        tmp_path, add_small_offset, rounds=(1, 2, 3), settings={"federation.aggregator": aggregator}
    )
    assert not any(result.trace("Rejected"))
    assert compute_weight_change(result) == pytest.approx(
        3 * max(EchoLearner(subnode).increment for subnode in HONEST_SUBNODES), abs=1e-6
    )


def test_run_fails_with_the_cause_when_all_subnodes_diverge(tmp_path):
    with pytest.raises(CellfedError, match=r"round 2 had too few good uploads .* non-finite values"):
        run_tampered_cluster(tmp_path, inject_weight_value(np.nan), faulty_subnodes=(*HONEST_SUBNODES, FAULTY_SUBNODE))


def test_a_silent_subnode_is_dropped_at_the_deadline(tmp_path):
    result = run_tampered_cluster(tmp_path, lambda _: [], settings={"federation.deadline_s": 5})
    (left,) = result.trace("Left")
    assert (left["destinations"], left["fields"]["reason"]) == ([FAULTY_SUBNODE], "no response within 5 s")
    assert next(result.trace("Aggregation", round=2))["destinations"] == HONEST_SUBNODES
