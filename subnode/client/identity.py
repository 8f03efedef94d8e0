"""The secret that authenticates this host's subnodes to a central node when they reconnect."""

import os
import secrets
from contextlib import suppress
from pathlib import Path

from cellfed_core.security.keys import write_secret


def generate_identity() -> str:
    """Return a random 128-bit secret in hexadecimal."""
    return secrets.token_hex(16)


def load_or_create_identity(directory: Path) -> bytes:
    """Return the identity stored in `directory`, creating it atomically so that concurrent processes agree."""
    path = directory / "identity"
    if not path.exists():
        write_secret(temporary_path := directory / f".identity.{secrets.token_hex(8)}", generate_identity())
        with suppress(FileExistsError):
            os.link(temporary_path, path)
        temporary_path.unlink()
    return path.read_bytes()
