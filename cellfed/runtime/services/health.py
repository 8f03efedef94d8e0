"""The container health check. It has few imports, since it runs every few seconds."""

from pathlib import Path

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from cellfed_core.errors import CellfedError
from cellfed_core.security.keys import SERVER_NAMES, Keys, get_keys_directory
from cellfed_core.transport.addresses import TLS_PREFIX, uses_tls

TIMEOUT_S = 5


def check_health(address: str, keys_directory: Path | None) -> None:
    """Raise CellfedError unless a node with keys in `keys_directory` answers a gRPC health check at `address`."""
    directory = keys_directory or get_keys_directory()
    cause = f"there are no keys of a node in {directory}"
    for role, server_name in SERVER_NAMES.items():
        if (directory / role / "keys.json").exists():
            try:
                with _open_channel(address, server_name, Keys(role, directory)["authority"]) as channel:
                    health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=TIMEOUT_S)
                return
            except grpc.RpcError:
                cause = f"no healthy node responds at {address}"
    raise CellfedError(cause)


def _open_channel(address: str, server_name: str, authority: str) -> grpc.Channel:
    options = [("grpc.ssl_target_name_override", server_name), ("grpc.enable_http_proxy", 0)]
    if not uses_tls(address):
        return grpc.insecure_channel(address, options)
    credentials = grpc.ssl_channel_credentials(authority.encode())
    return grpc.secure_channel(address.removeprefix(TLS_PREFIX), credentials, options)
