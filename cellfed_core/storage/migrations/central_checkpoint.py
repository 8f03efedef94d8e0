"""Upgrades the central node's checkpoint."""

from typing import Any

from cellfed_core.storage.formats import FORMAT_VERSION
from cellfed_core.storage.snapshots import Snapshot


def upgrade_central_checkpoint(snapshot: Snapshot, method: str) -> Snapshot:
    """Return `snapshot` in the current format. `method` is the run's `federation.method`."""
    if snapshot.format_version == FORMAT_VERSION:
        return snapshot
    metadata: dict[str, Any] = {"checksums": {}, "pending": {}} | snapshot.metadata
    # Up to version 2, the clip norm of running statistics was in the features' units.
    metadata["progress"] = {"has_normalized_statistics": False} | metadata["progress"]
    # Release 0.2.0 relabelled a version 1 checkpoint as version 2 when it reopened the run, without converting it.
    metadata["members"] = [_upgrade_member(fields, method) for fields in metadata["members"]]
    return Snapshot(metadata, snapshot.arrays)


def _upgrade_member(stored_fields: dict[str, Any], method: str) -> dict[str, Any]:
    """Convert a version 1 member, which has `rows_digest` instead of `identity` and a flag instead of `type`."""
    fields = {"identity": ""} | stored_fields
    fields.pop("rows_digest", None)
    if "individualized" in fields:
        default_type = "local" if method == "local" else "global"
        fields["type"] = "individualized" if fields.pop("individualized") else default_type
    return fields
