"""SecAgg+ masks. Neighbours u < v add and subtract the same stream, and each subnode also adds a self mask:

    y_u = x_u + stream(b_u) + sum_{v > u} stream(s_uv) - sum_{v < u} stream(s_uv)

Bell et al., "Secure Single-Server Aggregation with (Poly)Logarithmic Overhead", CCS 2020.
"""

import numpy as np
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from cellfed_core.privacy.word_encoding import Words
from cellfed_core.protocol.framing import ProtocolError

MIN_TERM_COUNT = 3
"""From a sum of two, either subnode would learn the other's term."""
BLOCK_WORDS = 1 << 16
_ZEROS = memoryview(bytes(4 * BLOCK_WORDS))


def derive_shared_key(private_key: X25519PrivateKey, peer_public_key: bytes, purpose: bytes) -> bytes:
    """Derive a 32-byte key for `purpose` from the X25519 exchange of `private_key` and `peer_public_key`."""
    try:
        secret = private_key.exchange(X25519PublicKey.from_public_bytes(peer_public_key))
    except ValueError:
        raise ProtocolError("the peer's public key is not a valid X25519 key") from None
    return HKDF(hashes.SHA256(), 32, None, b"cellfed " + purpose).derive(secret)


def add_mask_stream(words: Words, key: bytes, negated: bool = False) -> None:
    """Add the ChaCha20 stream of `key` to `words` in place, or subtract it if `negated`.

    Each key is used for only one stream, so the nonce can be fixed.
    """
    stream = Cipher(algorithms.ChaCha20(key, bytes(16)), None).encryptor()
    operation = np.subtract if negated else np.add
    for start in range(0, len(words), BLOCK_WORDS):
        block = words[start : start + BLOCK_WORDS]
        operation(block, np.frombuffer(stream.update(_ZEROS[: block.nbytes]), np.uint32), out=block)


def add_pair_mask(words: Words, key: X25519PrivateKey, index: int, peer_public_key: bytes, peer_index: int) -> None:
    """Add the pairwise mask of `key` and `peer_public_key` to `words`; subtract it if `peer_index` < `index`."""
    add_mask_stream(words, derive_shared_key(key, peer_public_key, b"mask"), negated=peer_index < index)
