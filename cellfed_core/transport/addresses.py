"""Network addresses. The address alone determines whether a connection uses TLS."""

import ipaddress
import socket

from cellfed_core.errors import CellfedError

# Requests TLS on loopback. All other addresses always use TLS.
TLS_PREFIX = "tls://"


def split_address(address: str) -> tuple[str, int]:
    """Split `address` into host and port. An IPv6 host keeps its brackets."""
    host, _, port = address.removeprefix(TLS_PREFIX).rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
        raise CellfedError(f"expected an address as HOST:PORT, got {address!r}")
    return host, int(port)


def is_loopback(host: str) -> bool:
    """Return whether `host` is a loopback address or "localhost"."""
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def uses_tls(address: str) -> bool:
    """Return whether connections to `address` use TLS."""
    return address.startswith(TLS_PREFIX) or not is_loopback(split_address(address)[0])


def require_free_port(host: str, port: int) -> int:
    """Return `port`, or a free port if it is 0, after a trial bind on `host`. gRPC's bind error omits the cause."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        with socket.create_server((host.strip("[]"), port), family=family) as probe:
            return int(probe.getsockname()[1])
    except OSError as error:
        raise CellfedError(f"cannot listen on port {port} of {host}: {str(error.strerror).split(' (')[0]}") from None
