"""The browser viewer for runs: served by `cellfed view`, or written as a single file by `cellfed report`."""

from pathlib import Path

STATIC_DIRECTORY = Path(__file__).parent / "static"
