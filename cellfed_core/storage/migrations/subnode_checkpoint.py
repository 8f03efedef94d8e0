"""Upgrades a subnode's checkpoint, which includes its optimizers' state."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from cellfed_core.protocol import pb
from cellfed_core.protocol.layout import Layout, Vector
from cellfed_core.storage.snapshots import Snapshot, select_arrays

if TYPE_CHECKING:
    from torch import nn

_VERSION_1_MOMENTS = {"mean": "exp_avg", "square": "exp_avg_sq", "velocity": "momentum_buffer"}
_VERSION_1_OPTIMIZER_PREFIXES = {"": "optimizer/", "personal": "personal-optimizer/"}


def upgrade_subnode_checkpoint(snapshot: Snapshot, layout: Layout) -> Snapshot:
    """Return `snapshot` in the current format. `layout` is that of the subnode's model."""
    if snapshot.format_version < 2:
        return _convert_version_1(snapshot.arrays, layout)
    return Snapshot(snapshot.metadata, snapshot.arrays)


def restore_version_2_attributes(module: "nn.Module", optimizer_state: Mapping[str, Mapping[str, Any]]) -> None:
    """Assign to `module` the changed attributes that version 2 stored, by dotted name, in `optimizer_state`.

    This conversion cannot run at load time: only the module shows whether a name is an attribute or a buffer.
    """
    for name, value in optimizer_state.get("module state", {}).items():
        layer_name, _, attribute = name.rpartition(".")
        setattr(module.get_submodule(layer_name), attribute, value)


def _convert_version_1(stored_arrays: Mapping[str, Vector], layout: Layout) -> Snapshot:
    """Version 1 has no metadata, and fixed key prefixes for Ditto's personal model and its optimizer."""
    prefixes = {f"kept/{pb.PART_KEPT}": "kept", "feedback/": "feedback/model/", "personal/": "personal/"}
    arrays = {
        new_prefix + key: array
        for old_prefix, new_prefix in prefixes.items()
        for key, array in select_arrays(stored_arrays, old_prefix).items()
    }
    for index, prefix in enumerate(_VERSION_1_OPTIMIZER_PREFIXES.values()):
        optimizer_state = _convert_version_1_optimizer(select_arrays(stored_arrays, prefix), layout)
        arrays |= {f"optimizer/{index}/{key}": array for key, array in optimizer_state.items()}
    personal_parts = [[int(part), f"personal/{part}"] for part in select_arrays(arrays, "personal/")]
    method_state = {"dict": [["personal", {"weights": personal_parts}]] if personal_parts else []}
    return Snapshot({"method": method_state, "optimizers": list(_VERSION_1_OPTIMIZER_PREFIXES)}, arrays)


def _convert_version_1_optimizer(stored_arrays: Mapping[str, Vector], layout: Layout) -> dict[str, Vector]:
    """Split each moment by tensor. Version 1 has one vector per part or, for a policy, one for all parts."""
    converted_keys = (*_VERSION_1_MOMENTS, "steps")
    arrays = {key: array for key, array in stored_arrays.items() if key.split("/")[0] not in converted_keys}
    for moment, entry in _VERSION_1_MOMENTS.items():
        start = 0
        for part in sorted(layout):
            vector = stored_arrays[moment][start:] if moment in stored_arrays else stored_arrays.get(f"{moment}/{part}")
            start += layout[part].trainable_size
            for slot in layout[part].slots:
                if vector is not None and not slot.buffer:
                    arrays[f"{slot.name}/{entry}:{slot.dtype}"] = slot.get_view(vector)
                    if moment == "mean":
                        arrays[f"{slot.name}/step:float32"] = np.array(stored_arrays["steps"][0], np.float32)
    return arrays
