"""Operator RPCs to a running central node."""

import asyncio
import json
from pathlib import Path
from typing import Any

from google.protobuf.message import Message

from cellfed_core.errors import CellfedError
from cellfed_core.protocol import pb
from cellfed_core.security.keys import Keys
from cellfed_core.storage.run_directory import RunDirectory
from cellfed_core.tracing.writer import CENTRAL_NODE_NAME
from cellfed_core.transport.grpc_client import GrpcClient
from cellfed_core.transport.methods import GET_STATUS


def get_local_address(run: Path | None = None) -> str:
    """Return the listen address of the central node of the local `run`, by default the newest."""
    directory = RunDirectory.find_existing(run)
    if not (directory.is_live() and directory.address.exists()):
        raise CellfedError(f"{directory.path} is not running; name a central node with --central")
    return directory.address.read_text(encoding="utf-8")


def call_central_node(address: str, method: str, request: Message, keys_directory: Path | None = None) -> bytes:
    """Send `request` to the RPC `method` at `address` with the operator token, and return the serialized response."""
    keys = Keys("central", keys_directory)

    async def send_request() -> bytes:
        client = GrpcClient(address, CENTRAL_NODE_NAME, keys["authority"], keys["operator_token"])
        try:
            return await client.call_unary(method, request)
        finally:
            await client.close()

    return asyncio.run(send_request())


def fetch_status(address: str, keys_directory: Path | None = None) -> dict[str, Any]:
    """Return the status document of the central node at `address`."""
    serialized_response = call_central_node(address, GET_STATUS, pb.GetStatusRequest(), keys_directory)
    response = pb.GetStatusResponse.FromString(serialized_response)
    return dict(json.loads(response.status_json))
