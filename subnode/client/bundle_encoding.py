"""S22: encodes a method's bundles as the central node instructs, with error feedback."""

from collections.abc import Sequence

import numpy as np

from cellfed_core.common.seeds import derive_seed
from cellfed_core.common.vector_math import compute_distance
from cellfed_core.methods.bundles import MODEL, PERSONALIZED, Bundles, set_bundle_name
from cellfed_core.methods.plain_bundles import encode_plain_bundle
from cellfed_core.methods.weights import Weights
from cellfed_core.protocol import pb
from cellfed_core.protocol.codec import EncodedPart, VersionedVector, build_compressor, decode_own, encode
from cellfed_core.protocol.layout import Part, Vector


def encode_bundles(
    bundles: Bundles,
    received: Bundles,
    forms: Sequence[pb.UploadForm],
    version: int,
    feedback: dict[str, Vector],
    seed: int = 0,
) -> list[EncodedPart]:
    """Encode `bundles` in `forms`, as deltas from the `received` bundles of `version` where a form requests it.

    The compression residual of a delta is stored in `feedback` and added to the next upload. `seed` is the subnode's.
    """
    forms_by_part, parts = {form.part: form for form in forms[:]}, []
    for name, bundle in bundles.items():
        if not isinstance(bundle, Weights):
            # A method may have sent a plain bundle as "model".
            model = received[MODEL] if isinstance(received[MODEL], Weights) else Weights({}, {})
            form, key = forms[0] if forms else pb.UploadForm(), f"{name}/{pb.PART_UNSPECIFIED}"
            encoded, residual = encode_plain_bundle(
                bundle, version + 1, form, model.layout, model, feedback.pop(key, None), derive_seed(seed, name)
            )
            feedback |= {} if residual is None else {key: residual}
            parts.append(encoded)
            set_bundle_name(encoded.header, name)
            continue
        for part, vector in sorted(bundle.vectors.items()):
            layout, form = bundle.layout[part], forms_by_part.get(part) or pb.UploadForm(part=part)
            # A subnode that changes its model type continues with the same error feedback.
            replaces_model = name == PERSONALIZED and _get_part_vector(bundles.get(MODEL), part) is None
            feedback_key = f"{MODEL if replaces_model else name}/{part}"
            base_name, base = (
                _select_delta_base(name, part, vector, received, version) if form.difference else (name, None)
            )
            if base and feedback_key in feedback:
                vector = vector + feedback[feedback_key]
            part_seed = derive_seed(seed, name) if form.compression else 0
            parts.append(encoded := encode(layout, form, vector, version + 1, base, part_seed))
            set_bundle_name(encoded.header, name)
            if base_name != name:
                encoded.header.base_name = base_name
            if base and form.compression and build_compressor(form).error_feedback:
                feedback[feedback_key] = residual = vector - decode_own(layout, encoded, base)
                residual[layout.trainable_size :] = 0
    return parts


def _select_delta_base(
    name: str, part: Part, vector: Vector, received: Bundles, version: int
) -> tuple[str, VersionedVector]:
    """Return the name and delta base for `vector`: the `received` bundle `name`, else the nearest bundle or zero."""
    bases = {
        bundle_name: base
        for bundle_name, bundle in received.items()
        if (base := _get_part_vector(bundle, part)) is not None
    }
    if name not in bases:
        bases[""] = np.zeros_like(vector)
        name = min(sorted(bases), key=lambda bundle_name: compute_distance(vector, bases[bundle_name]))
    return name, VersionedVector(version, bases[name])


def _get_part_vector(bundle: object, part: Part) -> Vector | None:
    return bundle.vectors.get(part) if isinstance(bundle, Weights) else None
