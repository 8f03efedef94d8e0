"""A subnode's side of one SecAgg+ sum. cellfed_core/privacy/masked_sum.py has the diagram."""

import secrets

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

from cellfed_core.errors import CellfedError
from cellfed_core.privacy import shamir
from cellfed_core.privacy.masks import MIN_TERM_COUNT, add_mask_stream, add_pair_mask, derive_shared_key
from cellfed_core.privacy.word_encoding import Words
from cellfed_core.protocol import pb
from cellfed_core.protocol.framing import ProtocolError


class MaskingSession:
    """The SecAgg+ state for one sum. Each step runs once: reusing masks or unmasking twice would leak the term."""

    def __init__(self) -> None:
        self._channel_key, self._mask_key = X25519PrivateKey.generate(), X25519PrivateKey.generate()
        self._self_mask_seed = secrets.token_bytes(shamir.SECRET_BYTES)
        channel_public_key = self._channel_key.public_key().public_bytes_raw()
        self.keys = pb.PublicKeys(channel=channel_public_key, mask=self._mask_key.public_key().public_bytes_raw())
        self._completed_steps = 0

    @property
    def can_mask(self) -> bool:
        return self._completed_steps == 2

    def create_shares(self, neighbours: pb.NeighbourKeys) -> pb.SecretShares:
        """Split the self-mask seed and the mask key into Shamir shares, encrypted for each of `neighbours`."""
        self._advance_step(1)
        self._index, self._keys = neighbours.place, dict(sorted(neighbours.keys.items()))
        if self._keys.get(self._index) != self.keys or not MIN_TERM_COUNT <= len(self._keys) < shamir.PRIME:
            raise ProtocolError("neighbours that are too few, or do not include the subnode")
        self._threshold = max(neighbours.threshold, shamir.compute_min_threshold(len(self._keys)))
        if self._threshold > len(self._keys):
            raise ProtocolError(f"threshold={self._threshold} exceeds the {len(self._keys)} share holders")
        secret = self._self_mask_seed + self._mask_key.private_bytes_raw()
        combined_shares = shamir.split_secret(secret, len(self._keys), self._threshold)
        shares = dict(zip(self._keys, combined_shares, strict=True))
        self._stored_shares = {self._index: shares.pop(self._index)}
        self._channels = {
            neighbour_index: ChaCha20Poly1305(
                derive_shared_key(self._channel_key, self._keys[neighbour_index].channel, b"channel")
            )
            for neighbour_index in shares
        }
        nonce = _build_nonce(self._index)
        sealed = {recipient: self._channels[recipient].encrypt(nonce, shares[recipient], None) for recipient in shares}
        return pb.SecretShares(sealed=sealed)

    def store_shares(self, shares: pb.NeighbourShares) -> None:
        """Decrypt and store the neighbours' `shares`."""
        self._advance_step(2)
        if shares.sealed.keys() != self._channels.keys():
            raise ProtocolError("the share senders do not match the neighbour list")
        for neighbour_index, ciphertext in shares.sealed.items():
            try:
                nonce = _build_nonce(neighbour_index)
                self._stored_shares[neighbour_index] = self._channels[neighbour_index].decrypt(nonce, ciphertext, None)
            except InvalidTag:
                raise CellfedError("a neighbour's secret share was modified in transit") from None

    def apply_masks(self, term: Words) -> None:
        """Add the self mask and the pairwise masks to `term`, in place."""
        self._advance_step(3)
        add_mask_stream(term, self._self_mask_seed)
        for neighbour_index in self._channels:
            add_pair_mask(term, self._mask_key, self._index, self._keys[neighbour_index].mask, neighbour_index)

    def reveal_shares(self, request: pb.UnmaskRequest) -> pb.UnmaskShares:
        """Return the self-mask shares of the survivors in `request`, and the mask-key shares of dropped neighbours."""
        self._advance_step(4)
        survivors, share_size = self._stored_shares.keys() & request.survivors, shamir.SHARE_BYTES
        if self._index not in survivors or len(survivors) < max(self._threshold, MIN_TERM_COUNT):
            raise ProtocolError("a request to unmask a sum of too few")
        return pb.UnmaskShares(
            shares={
                index: combined_shares[:share_size] if index in survivors else combined_shares[share_size:]
                for index, combined_shares in self._stored_shares.items()
            }
        )

    def _advance_step(self, step_number: int) -> None:
        if self._completed_steps != step_number - 1:
            raise ProtocolError("a step of secure aggregation out of order")
        self._completed_steps = step_number


def _build_nonce(sender: int) -> bytes:
    """Return the nonce for `sender`. It is unique because a channel key encrypts one message in each direction."""
    return sender.to_bytes(12, "little")
