"""Entry point of a launched process. It reads its job from stdin, and exits when the launcher closes stdin."""

import importlib
import logging
import os
import pickle
import signal
import sys
import threading
import time
from typing import BinaryIO

from cellfed.runtime.process import run_service
from cellfed_core.common.portability import detach_stdin
from cellfed_core.common.registry import Registry, load_plugins
from cellfed_core.errors import CellfedError, escape_unprintable

ERROR_PREFIX = "cellfed: "
SHUTDOWN_TIMEOUT_S = 3.0


def main() -> None:
    """Import the modules named in `sys.argv`, unpickle the job from stdin, and run its service."""
    role, *modules = sys.argv[1:]
    for module in modules:  # these imports run in parallel with the launcher's scenario checks and data loading
        importlib.import_module(module)
    launcher_pipe = detach_stdin()
    try:
        service, arguments, plugins, entries = pickle.load(launcher_pipe)
    except EOFError:
        return
    threading.Thread(target=_exit_on_stdin_close, args=(launcher_pipe,), daemon=True).start()
    try:
        load_plugins(plugins)
        for kind, name, entry in entries:
            Registry[object](kind).entries[name] = entry
        module, _, function = service.rpartition(".")
        level = logging.INFO if role == "central-node" or function == "serve_leader" else logging.WARNING
        run_service(getattr(importlib.import_module(module), function)(**arguments), level)
    except (CellfedError, OSError) as error:
        sys.exit(f"{ERROR_PREFIX}{escape_unprintable(str(error))}")


def _exit_on_stdin_close(launcher_pipe: BinaryIO) -> None:
    os.read(launcher_pipe.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(SHUTDOWN_TIMEOUT_S)
    os._exit(1)


if __name__ == "__main__":
    main()
