"""Activation, fallback and rollback on the subnodes, with the real nodes on the virtual clock."""

import itertools
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import cellfed
from cellfed.inference.subnode_model import load_model
from cellfed.traces.explain import explain_subnode
from cellfed.traces.trace_index import TraceIndex
from cellfed_core.coordination.versions import VersionPublisher
from cellfed_core.protocol import pb
from cellfed_core.protocol.framing import FramedMessage
from cellfed_core.storage.model_history import HistoryEntry, HistoryIndex
from subnode.client.local_round import RoundHandler
from subnode.serving.history import ModelHistory
from tests.cluster import LINEAR, Cluster, InterceptedLink, make_linear_data

ROW = np.array([[1.0, 0.0]])
SETTINGS = LINEAR | {
    "rounds": 8,
    "federation": {"method": "fedavg", "server_momentum": 0},
    "training": {"schedule": "constant", "learning_rate": 0.03, "iterations": 3},
}


def create_cluster(path, settings):
    """Return a cluster whose subnodes keep their models in `path`/models, as separately started ones do."""
    cluster = Cluster(path, "echo", SETTINGS | settings, make_linear_data(dict.fromkeys("abc", 1.0)))
    start_subnode, cluster.transforms = cluster.start_subnode, {}

    def start_standalone_subnode(subnode):
        transform = cluster.transforms.get(subnode, lambda message: [message])
        options = {"is_standalone": True, "model_directory": path / "models"}
        return start_subnode(subnode, lambda link: InterceptedLink(link, transform), **options)

    cluster.start_subnode = start_standalone_subnode
    return cluster


def predict_on_subnode(path, version=None):
    return load_model(path / "models" / "subnode-a.safetensors", version=version).predict(ROW).item()


def stop_after_round(round_number):
    async def stop_run(cluster):
        await cluster.wait_for_round(round_number + 1)
        cluster.central.request_stop()

    return stop_run


def explain_active_model(result, round_number):
    answers = explain_subnode(TraceIndex(result.directory), "a", round_number)
    return next(answer for answer in answers if answer.topic == "Active model")


def test_a_poisoned_candidate_never_becomes_active(tmp_path):
    def poison_upload(message):
        if isinstance(message.body, pb.LocalModelUpload) and message.body.sample_count and message.envelope.round >= 5:
            weights = np.frombuffer(message.payload, np.float32) * -4
            message = FramedMessage.from_body(message.body, weights.view(np.uint8).data, message.envelope.round)
        return [message]

    cluster = create_cluster(tmp_path, {"lifecycle": {"enabled": True}})
    cluster.transforms = dict.fromkeys("bc", poison_upload)
    result = cluster.run(stop_after_round(5), timeout_s=100)
    reports = list(result.trace("ActivationReport", "a"))
    outcomes = {report["fields"]["version"]: report["fields"]["outcome"] for report in reports}
    assert outcomes[4] == "ACTIVATION_OUTCOME_ACTIVATED" and outcomes[5] == "ACTIVATION_OUTCOME_REJECTED"
    assert all(report["bytes"] and report.get("counted", True) for report in reports)
    expected = result.model("a", version=4).predict(ROW).item()
    assert expected > result.model("a", version=3).predict(ROW).item()
    assert predict_on_subnode(tmp_path) == result.model("a").predict(ROW).item() == expected
    assert result.model().predict(ROW).item() == expected
    answer = explain_active_model(result, 6)
    assert answer.verdict == "Version 4." and any("candidate 5 was rejected" in reason for reason in answer.reasons)


@pytest.mark.parametrize(
    "settings",
    [{}, {"lifecycle": {"enabled": True}}, {"privacy": {"secure_aggregation": True}}],
    ids=["plain", "lifecycle", "private"],
)
def test_a_rollback_pins_a_subnode_across_a_restart_of_the_central_node(tmp_path, monkeypatch, settings):
    monkeypatch.setattr(VersionPublisher, "_is_due", lambda _: True)
    cluster = create_cluster(tmp_path, settings)

    async def roll_back(cluster):
        await cluster.wait_for_round(5)
        cellfed.Result(cluster.directory.path).roll_back(2)
        await cluster.wait_for_round(7)
        assert predict_on_subnode(tmp_path) == predict_on_subnode(tmp_path, 2) < predict_on_subnode(tmp_path, 3)
        await cluster.crash_node("central")
        cluster.start_central()
        await stop_after_round(7)(cluster)

    result = cluster.run(roll_back, timeout_s=100)
    assert predict_on_subnode(tmp_path) == predict_on_subnode(tmp_path, 2) == result.model().predict(ROW).item()
    command = next(result.trace("RollbackCommand", "a"))
    assert command["fields"] == {"version": 2} and command["bytes"]
    assert "rolled it back to version 2" in explain_active_model(result, command["round"]).reasons[-1]
    personal_files = list(result.directory.versions.glob("*/models/subnode-*"))
    assert bool(personal_files) == ("privacy" not in settings)


def test_a_failing_pinned_model_falls_back_and_ends_the_rollback(tmp_path, monkeypatch):
    handle_instruction, cluster = (
        RoundHandler.handle_instruction,
        create_cluster(tmp_path, {"lifecycle": {"enabled": True}}),
    )

    async def fail_in_round_8(handler, instruction):
        if (handler.id, instruction.version) == ("a", 7):
            assert handler.activation.active.version == 1
            await handler.activation.fall_back(7, instruction.parameters.loss)
        await handle_instruction(handler, instruction)

    async def roll_back(cluster):
        await cluster.wait_for_round(5)
        cellfed.Result(cluster.directory.path).roll_back(1)
        await stop_after_round(7)(cluster)

    monkeypatch.setattr(RoundHandler, "handle_instruction", fail_in_round_8)
    result = cluster.run(roll_back, timeout_s=100)
    fallback = next(result.trace("ActivationReport", "a", 8))["fields"]
    assert fallback["outcome"] == "ACTIVATION_OUTCOME_FALLBACK_TO_GLOBAL" and fallback["active_version"] == 4
    assert fallback["loss"] < fallback["previous_loss"]
    assert "fell back to the global model of version 4" in " ".join(explain_active_model(result, 8).reasons)
    assert not any(row["pinned"] for row in result.list_versions())
    assert result.model("a").predict(ROW) > result.model("b").predict(ROW)  # the others' models did not fail


def test_a_crash_at_any_step_of_an_activation_leaves_a_whole_version(tmp_path, monkeypatch):
    class CrashError(BaseException):
        pass

    def activate_version(history, version):
        def save_in_two_steps(path):
            path.write_bytes(b"half")
            count_step()
            path.write_bytes(bytes([version]) * 8)

        history.add_model(entry := HistoryEntry(version, f"digest{version}", "spec"), {}, save_in_two_steps)
        history.index.active = entry
        history.commit()

    def count_step():
        if next(steps) == crash_step:
            raise CrashError

    def inject_crash(function):
        return lambda *arguments, **options: (count_step(), function(*arguments, **options))[1]

    path, observed_versions = tmp_path / "models" / "subnode-a.safetensors", []
    for crash_step in itertools.count():  # noqa: B007
        shutil.rmtree(path.parent, ignore_errors=True)
        steps = itertools.repeat(None)
        activate_version(history := ModelHistory("run", path, True, True), 1)
        steps = itertools.count()
        with monkeypatch.context() as patch:
            for owner, name in ((os, "replace"), (os, "link"), (os, "fsync"), (os, "unlink"), (Path, "write_bytes")):
                patch.setattr(owner, name, inject_crash(getattr(owner, name)))
            try:
                activate_version(history, 2)
                break
            except CrashError:
                pass
        assert path.read_bytes() in (b"\1" * 8, b"\2" * 8)
        entry = ModelHistory("run", path, True, True).index.active
        assert path.read_bytes() == (history.directory / entry.file_name).read_bytes() == bytes([entry.version]) * 8
        observed_versions.append(entry.version)
    assert observed_versions == sorted(observed_versions) and set(observed_versions) == {1, 2}
    assert HistoryIndex.load(history.directory).active.version == 2
    assert sorted(file.name for file in history.directory.iterdir()) == ["digest2.safetensors", "index.json"]
