"""Decodes a run's capture with real tshark."""

import re
import shlex
import shutil
import subprocess

from tests.cellfed.traces.commands import read_trace_records, run_cli
from tests.requirements import skip_unless


def decode_with_tshark(run, tmp_path, *options):
    """Export `run` as pcapng, run the tshark command that `cellfed trace` prints with `options`, and return its
    stdout.
    """
    skip_unless(shutil.which("tshark"), "needs tshark")
    hint = run_cli("trace", run.path, "--format", "pcapng", "--output", tmp_path / "my run.pcapng").stderr
    command = shlex.split(hint.partition("decode it with: ")[2])
    return subprocess.run([*command, *options], capture_output=True, text=True, check=True).stdout


def assert_all_messages_decoded(tshark_output, run):
    decoded_names = re.findall(r"Message: cellfed\.v1\.Envelope\n(?:.*\n)*?\s+Field\(\d\d\): (\w+)", tshark_output)
    traced_names = [line["message"].lower() for line in read_trace_records(run) if line["kind"] == "message"]
    assert [name.replace("_", "") for name in decoded_names] == traced_names
    assert "Malformed" not in tshark_output
