"""The AI model management node as a service."""

import shutil
from pathlib import Path

from ai_mgmt_node.service.node import ManagementNode
from cellfed.runtime.services.metrics import collect_manager_metrics, expose_metrics
from cellfed_core.security.keys import Keys, get_state_directory
from cellfed_core.transport.grpc_server import build_stream_handler, serve_grpc
from cellfed_core.transport.methods import MANAGE


async def serve_manager(
    listen: str, checkpoints: Path | None, keys_directory: Path | None = None, metrics: str | None = None
) -> None:
    """Run the management node on the address `listen` until its run ends.

    If `checkpoints` is None, checkpoints are stored in the user's state directory until then.
    """
    keys = Keys("manager", keys_directory)

    def get_default_directory(run: str) -> Path:
        return get_state_directory() / "manager" / run

    def is_private() -> bool:
        return bool(node.scenario and node.scenario.privacy.active_setting)

    node = ManagementNode(lambda run: checkpoints or get_default_directory(run))
    async with serve_grpc(listen, keys, {MANAGE: (keys["management_token"], build_stream_handler(node.serve_link))}):
        with expose_metrics(metrics, lambda: collect_manager_metrics(node), is_private):
            await node.finished.wait()
    if node.run_id and not checkpoints:
        shutil.rmtree(get_default_directory(node.run_id), ignore_errors=True)
