"""Modulation and coding schemes and transport block sizes for one layer, from 3GPP TS 38.214, 5.1.3."""

import math
from typing import NamedTuple

MAX_ELEMENTS_PER_PRB = 156
# Tables 5.1.3.1-1 to -3: the code rates x 1024 of each modulation order, in the order of the MCS index.
_CODE_RATES: dict[int, dict[int, tuple[float, ...]]] = {
    1: {
        2: (120, 157, 193, 251, 308, 379, 449, 526, 602, 679),
        4: (340, 378, 434, 490, 553, 616, 658),
        6: (438, 466, 517, 567, 616, 666, 719, 772, 822, 873, 910, 948),
    },
    2: {
        2: (120, 193, 308, 449, 602),
        4: (378, 434, 490, 553, 616, 658),
        6: (466, 517, 567, 616, 666, 719, 772, 822, 873),
        8: (682.5, 711, 754, 797, 841, 885, 916.5, 948),
    },
    3: {
        2: (30, 40, 50, 64, 78, 99, 120, 157, 193, 251, 308, 379, 449, 526, 602),
        4: (340, 378, 434, 490, 553, 616),
        6: (438, 466, 517, 567, 616, 666, 719, 772),
    },
}
# Table 5.1.3.2-1.
_SMALL_BLOCK_BITS = (
    *range(24, 192, 8),
    *range(192, 384, 16),
    *range(384, 576, 24),
    *range(576, 768, 32),
    *range(768, 929, 40),
    *(984, 1032, 1064, 1128, 1160, 1192, 1224, 1256, 1288, 1320),
    *range(1352, 1929, 64),
    *range(2024, 2281, 64),
    *range(2408, 2857, 64),
    *(2976, 3104, 3240, 3368, 3496, 3624, 3752, 3824),
)


class Scheme(NamedTuple):
    """A modulation and coding scheme."""

    modulation_order: int
    code_rate: float


class TransportBlock(NamedTuple):
    """The payload of one slot, and the number of LDPC code blocks into which it is segmented."""

    bits: int
    code_block_count: int


MCS_TABLES = {
    table: [Scheme(order, rate / 1024) for order, rates in rates_by_order.items() for rate in rates]
    for table, rates_by_order in _CODE_RATES.items()
}


def compute_transport_block(scheme: Scheme, prb_count: int, elements_per_prb: int) -> TransportBlock:
    """Return the block that `scheme` carries on `prb_count` PRBs with `elements_per_prb` data elements (5.1.3.2)."""
    info_bits = min(elements_per_prb, MAX_ELEMENTS_PER_PRB) * prb_count * scheme.modulation_order * scheme.code_rate
    if info_bits <= _SMALL_BLOCK_BITS[-1]:
        step = 2 ** max(3, math.floor(math.log2(info_bits)) - 6)
        return TransportBlock(next(bits for bits in _SMALL_BLOCK_BITS if bits >= info_bits // step * step), 1)
    step = 2 ** (math.floor(math.log2(info_bits - 24)) - 5)
    quantized_bits = max(3840, step * math.floor((info_bits - 24) / step + 0.5))  # Ties round up.
    if scheme.code_rate <= 1 / 4:
        block_count = math.ceil((quantized_bits + 24) / 3816)
    else:
        block_count = math.ceil((quantized_bits + 24) / 8424) if quantized_bits > 8424 else 1
    return TransportBlock(8 * block_count * math.ceil((quantized_bits + 24) / (8 * block_count)) - 24, block_count)
