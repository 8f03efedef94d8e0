"""Converts a federation's state to and from a snapshot."""

from base64 import b64decode, b64encode

from ai_mgmt_node.federation.method_runner import Federation
from ai_mgmt_node.federation.server import Subnode
from ai_mgmt_node.models.delivery import DeliveredModel, DeliverySeries
from cellfed_core.methods.state import deserialize_state, serialize_state
from cellfed_core.protocol import pb
from cellfed_core.protocol.codec import VersionedVector
from cellfed_core.storage.migrations.management_checkpoint import upgrade_management_checkpoint
from cellfed_core.storage.snapshots import Snapshot


def build_snapshot(federation: Federation) -> Snapshot:
    """Return the server state, the variants and the delivered models of `federation` as a snapshot."""
    server, latest_deliveries = federation.server, federation.deliveries.latest_deliveries
    arrays = {
        f"edition/{index}": delivered.received.vector for index, delivered in enumerate(latest_deliveries.values())
    }
    metadata = {
        "version": federation.version,
        "variants": {
            variant: b64encode(model.SerializeToString()).decode()
            for variant, model in federation.variants.models.items()
        },
        "state": serialize_state(server.state, arrays),
        "subnodes": [
            [
                record.id,
                record.variant,
                record.samples,
                record.individualized,
                record.own_share,
                record.present,
                serialize_state(record.state, arrays),
            ]
            for record in server.subnodes.values()
        ],
        "delivered": [[*series, delivered.received.version] for series, delivered in latest_deliveries.items()],
        "held_bases": [[subnode_id, *series] for subnode_id, series in federation.deliveries.list_cached_bases()],
        "starts": federation.training_bases.serialize_bases(arrays),
        "typical_step": federation.median_update_norm,
        "movements": federation.movements,
        "best_state": serialize_state(federation.best_state, arrays),
    }
    return Snapshot(metadata, arrays)


def restore_snapshot(federation: Federation, snapshot: Snapshot) -> None:
    """Load `snapshot`, of any readable format version, into an empty `federation`."""
    metadata, arrays, _ = upgrade_management_checkpoint(snapshot)
    for variant, encoded_model in metadata["variants"].items():
        federation.variants.add_variant(variant, pb.InitialModel.FromString(b64decode(encoded_model)))
    server, layout = federation.server, federation.variants.common
    server.round, server.state = metadata["version"] + 1, deserialize_state(metadata["state"], arrays, layout)
    for *fields, state in metadata["subnodes"]:
        record = server.subnodes[fields[0]] = Subnode(*fields)
        record.state = deserialize_state(state, arrays, layout)
    for index, (*series, version) in enumerate(metadata["delivered"]):
        received = VersionedVector(version, arrays[f"edition/{index}"])
        federation.deliveries.latest_deliveries[DeliverySeries(*series)] = DeliveredModel(received)
    for subnode_id, *series in metadata["held_bases"]:
        federation.deliveries.record_cached_base(subnode_id, DeliverySeries(*series))
    federation.training_bases.deserialize_bases(metadata["starts"], arrays)
    federation.best_state = deserialize_state(metadata.get("best_state"), arrays, layout) or {}
    federation.median_update_norm, federation.movements = metadata["typical_step"], metadata["movements"]
