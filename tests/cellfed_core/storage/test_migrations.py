"""The stored format version selects the conversions."""

import orjson
import pytest

from cellfed.traces.reader import TraceFile
from cellfed.traces.records import REQUIRED_KEYS
from cellfed_core.config.loading import read_scenario
from cellfed_core.storage.formats import FORMAT_VERSION
from cellfed_core.storage.migrations.central_checkpoint import upgrade_central_checkpoint
from cellfed_core.storage.snapshots import Snapshot, SnapshotStore


@pytest.mark.parametrize(
    ("version", "is_stored_by_run", "expected"),
    [(1, True, False), (2, True, False), (2, False, True), (FORMAT_VERSION, True, True)],
)
def test_only_an_older_runs_scenario_treats_every_label_as_a_class(tmp_path, version, is_stored_by_run, expected):
    path = tmp_path / "scenario.toml"
    path.write_text(f"format_version = {version}\n[data]\npath = 'rows.csv'\ntargets = ['y']\n")
    if is_stored_by_run:
        (tmp_path / "trace.jsonl").touch()
    assert read_scenario(path).data.ignore_labels is expected


def test_a_checkpoint_saved_again_without_conversion_retains_its_version(tmp_path):
    stored = {"progress": {}, "members": [{"id": "a", "individualized": False, "rows_digest": "00"}]}
    snapshots = SnapshotStore(tmp_path)
    snapshots.save_snapshot(1, Snapshot(stored, {}, 1))
    snapshots.save_snapshot(1, snapshots.load_snapshot(1))
    assert snapshots.load_snapshot(1).format_version == 1
    upgraded = upgrade_central_checkpoint(snapshots.load_snapshot(1), "local")
    assert upgraded.format_version == FORMAT_VERSION
    assert upgraded.metadata["members"] == [{"id": "a", "identity": "", "type": "local"}]
    assert upgraded.metadata["progress"] == {"has_normalized_statistics": False}


def test_a_resumed_trace_is_upgraded_only_in_its_version_1_records(tmp_path):
    current_fields = {"for_test": True, "header": {"version": 3, "name": "trial_own"}}
    records = [
        ("Started", {"format_version": 1}),
        ("FederatedModelDelivery", {"trial": "TRIAL_OWN", "header": {"version": 3}}),
        ("Resumed", {"format_version": FORMAT_VERSION}),
        ("FederatedModelDelivery", current_fields),
    ]
    template = dict.fromkeys(REQUIRED_KEYS) | {"round": 1}
    lines = (orjson.dumps(template | {"message": message, "fields": fields}) + b"\n" for message, fields in records)
    (path := tmp_path / "trace.jsonl").write_bytes(b"".join(lines))
    deliveries = [record["fields"] for record in TraceFile(path).iter_records()][1::2]
    assert deliveries == [current_fields | {"trial": "TRIAL_OWN"}, current_fields]
