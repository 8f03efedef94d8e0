"""Hides the APIs that Windows lacks from cellfed's packages, but not from libraries, in every process that loads it."""

import builtins
import os
import selectors
import signal
import sys
import types
import warnings

PROJECT_PACKAGES = ("cellfed", "cellfed_core", "central_node", "ai_mgmt_node", "subnode")
BLOCKED_MODULES = {"fcntl", "grp", "pwd", "pty", "resource", "termios", "tty", "uvloop", "select"}
BLOCKED_ATTRIBUTES = {
    os: {"fork", "getpgid", "getuid", "geteuid", "killpg", "mkfifo", "sched_getaffinity", "setsid", "sysconf", "uname"},
    signal: {"SIGALRM", "SIGCHLD", "SIGHUP", "SIGKILL", "SIGPIPE", "SIGUSR1", "alarm", "pthread_sigmask", "setitimer"},
    selectors: {"DefaultSelector"},  # On Windows it does not accept pipes.
}
real_import = builtins.__import__


def import_without_posix(name, globals=None, locals=None, fromlist=(), level=0):
    module = real_import(name, globals, locals, fromlist, level)
    if getattr((globals or {}).get("__spec__"), "name", "").partition(".")[0] not in PROJECT_PACKAGES:
        return module
    if name in BLOCKED_MODULES:
        raise ModuleNotFoundError(f"No module named {name!r}")
    if name in ("os", "signal", "selectors"):
        return types.SimpleNamespace(
            **{key: value for key, value in vars(module).items() if key not in BLOCKED_ATTRIBUTES[module]}
        )
    return module


builtins.__import__ = import_without_posix
assert sys.flags.warn_default_encoding
warnings.filterwarnings("error", category=EncodingWarning, module=f"({'|'.join(PROJECT_PACKAGES)})")
