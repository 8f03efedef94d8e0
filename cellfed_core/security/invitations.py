"""Per-subnode invitations: tokens that contain the subnode id and are signed with the central node's secret."""

import hmac
import json
from base64 import urlsafe_b64decode, urlsafe_b64encode
from typing import NamedTuple


class Invitation(NamedTuple):
    """The signed content of one subnode's join token."""

    subnode: str
    max_rows: int | None
    """The maximum number of training rows that count towards the subnode's aggregation weight."""
    issued_at: float
    """Unix time in seconds. Revoking an id invalidates the invitations issued before the revocation."""

    def create_token(self, secret: str) -> str:
        """Serialize this invitation and sign it with `secret`."""
        content = urlsafe_b64encode(json.dumps(self).encode()).decode()
        return f"{content}.{_compute_signature(content, secret)}"


def parse_invitation(token: str, secret: str) -> Invitation | None:
    """Return the invitation in `token`, or None if it is not signed with `secret`."""
    content, _, signature = token.partition(".")
    if not hmac.compare_digest(signature.encode(), _compute_signature(content, secret).encode()):
        return None
    return Invitation(*json.loads(urlsafe_b64decode(content)))


def _compute_signature(content: str, secret: str) -> str:
    return hmac.new(secret.encode(), f"invitation {content}".encode(), "sha256").hexdigest()
