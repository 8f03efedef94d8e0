"""Secure aggregation on a subnode. The inverse needs the subnodes' shares, so `privacy/masked_sum.py` runs it."""

from google.protobuf.message import Message

from cellfed_core.aggregation.requirements import SUMS_UPLOADS, Capability, Declaration
from cellfed_core.aggregation.transforms.base import Update, UpdateTransform
from cellfed_core.errors import CellfedError
from cellfed_core.privacy.masking_session import MaskingSession
from cellfed_core.privacy.word_encoding import Words
from cellfed_core.protocol import pb
from cellfed_core.protocol.framing import ProtocolError


class Masking(UpdateTransform):
    """Adds the SecAgg+ masks to `Update.words`. The central node's instructions cannot disable it."""

    declaration = Declaration(
        requires={
            Capability.FIXED_COHORT: "to agree on masks",
            Capability.SUMMABLE_ENCODING: "to cancel the masks",
            Capability.DIGITAL_UPLINK: "to cancel the masks exactly",
        },
        withholds=SUMS_UPLOADS,
    )
    _session: MaskingSession | None = None

    def get_enabling_setting(self) -> str:
        return "privacy.secure_aggregation" if self.settings.privacy.secure_aggregation else ""

    @property
    def can_mask(self) -> bool:
        return bool(self._session and self._session.can_mask)

    def apply(self, update: Update) -> None:
        self.mask_words(update.words)

    def mask_words(self, words: Words) -> None:
        """Mask `words` in place, with the keys of the last exchange."""
        if not (self._session and self.can_mask):
            raise CellfedError("too few neighbours to mask with")
        self._session.apply_masks(words)

    def handle_signal(self, signal: Message) -> Message | None:
        """Run the SecAgg+ stage that `signal` requests, and return the response if it has one."""
        match signal, self._session:
            case pb.KeyRequest(), _:
                self._session = MaskingSession()
                return self._session.keys
            case pb.NeighbourKeys() as neighbours, MaskingSession() as session:
                return session.create_shares(neighbours)
            case pb.NeighbourShares() as shares, MaskingSession() as session:
                session.store_shares(shares)
                return None
            case pb.UnmaskRequest() as request, MaskingSession() as session:
                self._session = None
                return session.reveal_shares(request)
        raise ProtocolError(f"an unexpected {type(signal).__name__}")
