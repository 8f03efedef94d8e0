"""Upgrades the management node's checkpoint."""

from typing import Any

from cellfed_core.methods.bundles import MODEL, PERSONALIZED
from cellfed_core.protocol.layout import FEDERATED_PARTS
from cellfed_core.storage.snapshots import Snapshot


def upgrade_management_checkpoint(snapshot: Snapshot) -> Snapshot:
    """Return `snapshot` in the current format."""
    metadata = snapshot.metadata
    if snapshot.format_version < 2:
        metadata = metadata | _convert_version_1(snapshot)
    if snapshot.format_version < 3:
        metadata = {"starts": [], "held_bases": []} | metadata
    return Snapshot(metadata, snapshot.arrays)


def _convert_version_1(snapshot: Snapshot) -> dict[str, Any]:
    """Return the metadata entries that describe the arrays `PART/FIELD` and `PART/FIELD/SUBNODE` as method state."""
    metadata, arrays = snapshot.metadata, snapshot.arrays
    first_variant = next(iter(metadata["variants"]))  # a subnode's next upload sets its actual variant

    def build_state(fields: dict[str, str]) -> dict[str, Any]:
        entries: list[Any] = []
        for name, field in fields.items():
            if parts := [[part, f"{part}/{field}"] for part in FEDERATED_PARTS if f"{part}/{field}" in arrays]:
                entries.append([name, {"array": parts[0][1]} if name == "signature" else {"weights": parts}])
            elif name == MODEL:  # the model has no federated part
                entries.append([name, {"weights": []}])
        return {"dict": entries}

    def build_subnode_record(subnode_id: str, sample_count: int) -> list[Any]:
        fields = {
            "offset": f"vector/{subnode_id}",
            "anchor": f"anchor/{subnode_id}",
            "signature": f"signature/{subnode_id}",
        }
        return [subnode_id, first_variant, sample_count, False, 1.0, True, build_state(fields)]

    return {
        "state": build_state({MODEL: "model", f"{MODEL}/velocity": "velocity"}),
        "subnodes": [build_subnode_record(subnode_id, count) for subnode_id, count in metadata["samples"].items()],
        "delivered": [
            [PERSONALIZED if owner else MODEL, part, variant, "individualized" if owner else MODEL, owner, version]
            for part, variant, owner, version in metadata["editions"]
        ],
    }
