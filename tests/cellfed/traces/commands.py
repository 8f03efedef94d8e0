"""Helpers that run the cellfed CLI and read its output files."""

import json
import subprocess
import sys
import time
from contextlib import contextmanager

from typer.testing import CliRunner

from cellfed.cli import app


def run_cli(*arguments):
    """Run the CLI in-process with `arguments`. CellfedError propagates, because `main` is bypassed."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def read_trace_records(run_directory):
    """Parse the trace in `run_directory` independently of the production trace reader."""
    return [json.loads(line) for line in run_directory.trace.read_bytes().splitlines()]


@contextmanager
def spawn_cli(*arguments, **popen_options):
    """Start the CLI with `arguments` as a subprocess, and terminate it when the context exits."""
    with subprocess.Popen(
        [sys.executable, "-m", "cellfed", *map(str, arguments)], text=True, **popen_options
    ) as process:
        try:
            yield process
        finally:
            process.terminate()


def wait_for_address(run_directory, central_node_process):
    while not run_directory.address.exists():
        assert central_node_process.poll() is None
        time.sleep(0.02)
    return run_directory.address.read_text()
