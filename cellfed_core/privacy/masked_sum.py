"""SecAgg+: a sum whose individual terms are hidden from the central nodes and the coordinator.

coordinator                    subnode
    | --- KeyRequest ------------> |
    | <-- PublicKeys ------------- |
    | --- NeighbourKeys ---------> |
    | <-- SecretShares ----------- |
    | --- NeighbourShares -------> |
    | <-- its masked term -------- |   a LocalModelUpload or a StatisticsUpload
    | --- UnmaskRequest ---------> |   only if enough terms arrived
    | <-- UnmaskShares ----------- |
"""

import math
import secrets
from collections.abc import Sequence

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from cellfed_core.coordination.signalling import SignalRelay
from cellfed_core.privacy import shamir
from cellfed_core.privacy.ledger import PrivacyLedger
from cellfed_core.privacy.masks import MIN_TERM_COUNT, add_mask_stream, add_pair_mask, derive_shared_key
from cellfed_core.privacy.ring import MIN_SURVIVING_FRACTION, Ring
from cellfed_core.privacy.word_encoding import Words
from cellfed_core.protocol import pb
from cellfed_core.protocol.framing import ProtocolError
from cellfed_core.tracing.writer import CENTRAL_NODE_NAME, TraceWriter

ENCRYPTED_SHARE_BYTES = 2 * shamir.SHARE_BYTES + 16


class Summation:
    """The coordinator's side of one sum at a time, whose individual terms are visible to the central nodes."""

    min_term_count = 1
    is_repeated = False
    """True if a previous attempt at this sum may be known. Each term then has a secret factor with mean 1/2."""

    async def begin_sum(self, relay: SignalRelay, subnodes: Sequence[str], sum_number: int) -> bool:
        """Start a sum over `subnodes`, which `relay` reaches. Return False if they cannot send terms.

        `sum_number` is the round number, or below 1 during initialization.
        """
        return True

    async def close_sum(self, total: Words, contributors: Sequence[str], quorum: int) -> Words | None:
        """Return the plain sum for `total`, the words of `contributors`, or None if they are fewer than `quorum`."""
        return total if len(contributors) >= quorum else None


class MaskedSummation(Summation):
    """A sum of masked terms, unmasked with the surviving subnodes' secret shares."""

    min_term_count = MIN_TERM_COUNT

    def __init__(self, ledger: PrivacyLedger, trace: TraceWriter) -> None:
        self._ledger, self._trace, self._probe_key = ledger, trace, X25519PrivateKey.generate()

    async def begin_sum(self, relay: SignalRelay, subnodes: Sequence[str], sum_number: int) -> bool:
        """Exchange keys among `subnodes`. No term is masked yet, so after a dropout the remaining subnodes retry."""
        self._relay, self._sum_number, self._ring_indices = relay, sum_number, dict[str, int]()
        self.is_repeated = self._ledger.may_have_unmasked(sum_number)
        while len(subnodes) >= MIN_TERM_COUNT and not self._ring_indices:
            subnodes = await self._exchange_keys(subnodes)
        return bool(self._ring_indices)

    async def close_sum(self, total: Words, contributors: Sequence[str], quorum: int) -> Words | None:
        survivors, total = {self._ring_indices[subnode]: subnode for subnode in contributors}, total.copy()
        min_survivor_count = max(quorum, MIN_TERM_COUNT, math.ceil(MIN_SURVIVING_FRACTION * len(self._ring_indices)))
        if len(survivors) < min_survivor_count or not self._ring.can_unmask(survivors, self._ring_indices.values()):
            return self._abort_sum(f"too few masked terms arrived: {len(survivors)} of {len(self._ring_indices)}")
        self._ledger.record_unmasking(self._sum_number)
        shares_by_holder = await self._collect_shares(survivors)
        dropped = set(self._ring_indices.values()) - survivors.keys()
        for ring_index in (*survivors, *dropped):
            holders = self._ring.get_share_holders(ring_index)
            if not (partners := [holder for holder in holders if holder in survivors]):
                continue
            shares = [
                (index, shares_by_holder[holder][ring_index])
                for index, holder in enumerate(holders)
                if holder in shares_by_holder
            ]
            if len(shares) < self._ring.threshold:
                return self._abort_sum(f"too few shares arrived to unmask: {len(shares_by_holder)} of {len(survivors)}")
            secret = shamir.recover_secret(dict(shares[: self._ring.threshold]))
            if ring_index in survivors:
                add_mask_stream(total, secret, negated=True)
                continue
            key = X25519PrivateKey.from_private_bytes(secret)
            for partner in partners:  # Add the dropped subnode's pairwise masks to cancel those of its partners.
                add_pair_mask(total, key, ring_index, self._keys[partner].mask, partner)
        trace_fields = {"terms": len(survivors), "dropped": len(dropped), "shares": self._ring.share_count}
        step, ids = self._relay.step, sorted(contributors)
        self._trace.record_event("Unmasking", step, CENTRAL_NODE_NAME, ids, **trace_fields, repeated=self.is_repeated)
        return total

    async def _exchange_keys(self, subnodes: Sequence[str]) -> list[str]:
        """Run stages 1 to 3, and return the subnodes that responded to all requests."""

        def validate_keys(
            _: str, keys: pb.PublicKeys
        ) -> None:  # Otherwise the subnode's neighbours would fail instead.
            for key in (keys.channel, keys.mask):
                derive_shared_key(self._probe_key, key, b"")

        def validate_shares(subnode: str, shares: pb.SecretShares) -> None:
            has_all_holders = {indices[subnode], *shares.sealed} == set(ring.get_share_holders(indices[subnode]))
            if not has_all_holders or set(map(len, shares.sealed.values())) != {ENCRYPTED_SHARE_BYTES}:
                raise ProtocolError("it did not seal one share for each neighbour")

        keys = await self._relay.request_valid_responses(dict.fromkeys(subnodes, pb.KeyRequest()), validate_keys)
        if len(keys) < MIN_TERM_COUNT:
            return list(keys)
        order = secrets.SystemRandom().sample(list(keys), len(keys))
        indices = {subnode: index for index, subnode in enumerate(order)}
        self._keys = [keys[subnode] for subnode in order]
        ring = self._ring = Ring(len(order))
        requests = {
            subnode: pb.NeighbourKeys(place=index, threshold=ring.threshold) for subnode, index in indices.items()
        }
        for request in requests.values():
            for holder in ring.get_share_holders(request.place):
                request.keys[holder].CopyFrom(self._keys[holder])
        shares = await self._relay.request_valid_responses(requests, validate_shares)
        if len(shares) == len(order):
            # Continue only without dropouts, since each would reduce the number tolerated later.
            self._ring_indices, forwarded = indices, {subnode: pb.NeighbourShares() for subnode in order}
            for sender, sent_shares in shares.items():
                for holder, share in sent_shares.sealed.items():
                    if holder != indices[sender]:
                        forwarded[order[holder]].sealed[indices[sender]] = share
            await self._relay.send_requests(forwarded)
        return list(shares)

    async def _collect_shares(self, survivors: dict[int, str]) -> dict[int, dict[int, bytes]]:
        holders = {subnode: self._ring.get_share_holders(index) for index, subnode in survivors.items()}

        def validate_shares(subnode: str, response: pb.UnmaskShares) -> None:
            shares = response.shares
            if set(shares) != set(holders[subnode]) or set(map(len, shares.values())) != {shamir.SHARE_BYTES}:
                raise ProtocolError("it did not send one share for each neighbour")

        requests = {
            subnode: pb.UnmaskRequest(survivors=[holder for holder in indices if holder in survivors])
            for subnode, indices in holders.items()
        }
        responses = await self._relay.request_valid_responses(requests, validate_shares)
        return {self._ring_indices[subnode]: dict(response.shares) for subnode, response in responses.items()}

    def _abort_sum(self, reason: str) -> Words | None:
        self._trace.record_event("Waiting", self._relay.step, CENTRAL_NODE_NAME, reason=reason)
        return None
