"""Runs `cellfed view` as a subprocess."""

import re
import subprocess
from contextlib import contextmanager

from tests.cellfed.traces.commands import spawn_cli


@contextmanager
def start_viewer(*arguments, **popen_options):
    """Start `cellfed view` with `arguments`, and yield its URL and process."""
    with spawn_cli("view", "--port", 0, *arguments, stderr=subprocess.PIPE, **popen_options) as process:
        startup_line = process.stderr.readline()
        assert startup_line.startswith("Showing"), startup_line + process.stderr.read()
        yield re.search(r"http://\S+", startup_line)[0], process
