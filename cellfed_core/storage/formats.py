"""The format version that every stored file records."""

from pathlib import Path

from cellfed_core.errors import CellfedError

FORMAT_VERSION = 3


def validate_format_version(version: object, path: Path) -> None:
    """Raise CellfedError, naming `path`, unless `version` is an integer from 1 to FORMAT_VERSION."""
    if str(version) not in map(str, range(1, FORMAT_VERSION + 1)):
        raise CellfedError(f"{path} has format version {version}; this cellfed reads versions up to {FORMAT_VERSION}")
