"""Encodes a subnode's class and category names as a term of a sum, which reveals all names but not their owners.

The term is an invertible Bloom lookup table: each name is added to four cells, and the sum is decoded by peeling the
cells that contain one name. Goodrich and Mitzenmacher, "Invertible Bloom Lookup Tables", 2011.
"""

import hashlib
import math
from collections.abc import Collection

import numpy as np

from cellfed_core.errors import CellfedError
from cellfed_core.privacy.word_encoding import Words

CLASS_PREFIX, CATEGORY_PREFIX = "c", "f"
"""The prefixes that distinguish class names from category names."""
TABLE_COUNT, CELLS_PER_TABLE, MAX_NAME_BYTES, CHECKSUM_BYTES = 4, 256, 96, 8
MAX_NAME_COUNT = 700
WEIGHT_SCALE = 256
TERM_WORD_COUNT = TABLE_COUNT * CELLS_PER_TABLE * (1 + MAX_NAME_BYTES + CHECKSUM_BYTES)


def encode_names(names: Collection[str], factor: float) -> Words:
    """Encode `names` as a lookup table whose weight vector has an L2 norm of at most 1, scaled by `factor`."""
    table = np.zeros(TERM_WORD_COUNT, np.uint32).reshape(TABLE_COUNT * CELLS_PER_TABLE, -1)
    if len(names) > MAX_NAME_COUNT:
        raise CellfedError(_format_capacity_error())
    for name in names:
        if len(text := name.encode()) > MAX_NAME_BYTES:
            raise CellfedError(f"a class or a category has a name of more than {MAX_NAME_BYTES - 1} bytes")
        cells, entry = _build_entry(text)
        table[cells] += entry * math.ceil(factor * int(WEIGHT_SCALE / math.sqrt(len(names))))
    return table.ravel()


def decode_name_weights(total: Words) -> dict[str, float]:
    """Decode the summed lookup table `total` into the weight of each name."""
    table, name_weights = total.reshape(TABLE_COUNT * CELLS_PER_TABLE, -1).copy(), dict[str, float]()
    while table.any():
        previous_count = len(name_weights)
        for cell in table[table[:, 0] > 0]:
            text = (cell[1 : 1 + MAX_NAME_BYTES] // cell[0]).astype(np.uint8).tobytes().rstrip(b"\0")
            cells, entry = _build_entry(text)
            if (entry * cell[0] == cell).all() and (name := text.decode(errors="replace")) not in name_weights:
                table[cells] -= cell
                name_weights[name] = int(cell[0]) / WEIGHT_SCALE
        if len(name_weights) == previous_count:
            raise CellfedError(_format_capacity_error())
    return dict(sorted(name_weights.items()))


def _build_entry(text: bytes) -> tuple[list[int], Words]:
    digest = hashlib.sha256(text).digest()
    content = b"\1" + text.ljust(MAX_NAME_BYTES, b"\0") + digest[-CHECKSUM_BYTES:]
    cell_indices = [table * CELLS_PER_TABLE + digest[table] for table in range(TABLE_COUNT)]
    return cell_indices, np.frombuffer(content, np.uint8).astype(np.uint32)


def _format_capacity_error() -> str:
    return f"a private sum holds about {MAX_NAME_COUNT} classes and categories; list the classes in privacy.classes"
