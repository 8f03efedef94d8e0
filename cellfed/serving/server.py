"""Runs a model server, in this process or in a child of a subnode's process."""

import hashlib
import multiprocessing
import os
import socket
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from cellfed.serving.credentials import TOKEN_VARIABLE, Credentials, load_credentials
from cellfed.serving.sources import ModelSource, SubnodeSource
from cellfed_core.common.registry import load_plugins
from cellfed_core.errors import CellfedError, escape_unprintable
from cellfed_core.security.keys import get_state_directory
from cellfed_core.storage.run_directory import write_document
from cellfed_core.transport.addresses import split_address

MAX_CONNECTIONS = 512


def open_listener(address: str, credentials_directory: Path | None) -> tuple[socket.socket, Credentials]:
    """Listen on `address`, print the URL, and return the socket with the credentials that the address requires."""
    host, port = split_address(address)
    credentials, family = (
        load_credentials(address, credentials_directory),
        socket.AF_INET6 if ":" in host else socket.AF_INET,
    )
    try:
        listener = socket.create_server((host.strip("[]"), port), family=family)
    except OSError as error:
        raise CellfedError(f"cannot listen on {host}:{port}: {str(error.strerror).split(' (')[0]}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    message = f"Serving predictions at http{'s' * bool(credentials.directory)}://{host}:{listener.getsockname()[1]}/v2"
    if directory := credentials.directory:
        token_source = TOKEN_VARIABLE if os.environ.get(TOKEN_VARIABLE) else directory / "token"
        message += f", with the token in {token_source} and the certificate {directory / 'certificate.pem'}"
    print(escape_unprintable(message), file=sys.stderr, flush=True)
    return listener, credentials


def run_server(source: ModelSource, listener: socket.socket, credentials: Credentials) -> None:
    """Answer requests on `listener` with the models of `source`, until interrupted."""
    import torch
    import uvicorn

    from cellfed.serving.application import InferenceApi
    from cellfed.serving.repository import ModelRepository

    torch.set_num_threads(1)
    directory = credentials.directory
    config = uvicorn.Config(
        InferenceApi(ModelRepository(source), credentials.token).build_application(),
        log_level="warning",
        access_log=False,
        ws="none",
        lifespan="off",
        proxy_headers=False,
        limit_concurrency=MAX_CONNECTIONS,
        timeout_keep_alive=120,
        timeout_graceful_shutdown=1,
        ssl_certfile=directory and directory / "certificate.pem",
        ssl_keyfile=directory and directory / "private_key.pem",
    )
    with suppress(KeyboardInterrupt):  # Ctrl-C is the normal shutdown
        uvicorn.Server(config).run([listener])


@contextmanager
def serve_subnode_models(
    address: str, credentials_directory: Path | None, plugins: Sequence[Path], command_key: object
) -> Iterator[Callable[[str, Path], None]]:
    """Serve on `address` from a child process, and continue after the block until interrupted.

    Yield the function that registers a subnode's id and history directory. A restarted command with the same
    `command_key` serves those at once. In the subnodes' process, requests would wait for training and would disturb its
    random generators.
    """
    listener, credentials = open_listener(address, credentials_directory)
    key = hashlib.sha256(repr((address, command_key)).encode()).hexdigest()[:16]
    path, directories = get_state_directory() / "serving" / f"subnodes-{key}.json", dict[str, str]()
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)

    def register_history(subnode_id: str, directory: Path) -> None:
        directories[subnode_id] = str(directory.resolve())
        write_document(path, {"subnodes": directories})

    arguments = SubnodeSource(path), listener, credentials, plugins
    child = multiprocessing.get_context("spawn").Process(target=_run_child, args=arguments, daemon=True)
    with listener:
        child.start()
    try:
        yield register_history
        print("The run has ended. Serving continues until this process is interrupted", file=sys.stderr, flush=True)
        with suppress(KeyboardInterrupt):
            child.join()
    finally:
        child.terminate()


def _run_child(source: ModelSource, listener: socket.socket, credentials: Credentials, plugins: Sequence[Path]) -> None:
    def exit_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(0)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    load_plugins(plugins)
    run_server(source, listener, credentials)
