"""The protocol version, which nodes compare when they connect."""

PROTOCOL_VERSION = 3


def describe_protocol_mismatch(peer_version: int, peer_name: str, local_name: str) -> str:
    """Return an error message that names both nodes, or "" if `peer_version` equals PROTOCOL_VERSION."""
    if peer_version == PROTOCOL_VERSION:
        return ""
    stated = f"uses protocol version {peer_version} and" if peer_version else "states no protocol version and"
    return f"{peer_name} {stated} {local_name} version {PROTOCOL_VERSION}; install the same cellfed on both"
