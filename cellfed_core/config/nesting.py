"""Bounds the nesting depth of settings, since parsing and validation are recursive or quadratic in it."""

import re
import tomllib
from collections.abc import Mapping
from typing import Any

from cellfed_core.errors import CellfedError

MAX_DEPTH = 32
MAX_VALUE_COUNT = 2**21
# Closing quotes are optional, which keeps the scan linear on unterminated strings.
_STRING_OR_COMMENT_PATTERN = re.compile(
    r'"""(?:\\.|[^\\])*?(?:"{3,5}|\\?\Z)' r"|'''.*?(?:'{3,5}|\Z)" r'|"(?:\\.|[^"\\\n])*+"?' r"|'[^'\n]*+'?|#[^\n]*+",
    re.DOTALL,
)
_DEEP_KEY_PATTERN = re.compile(rf"(?:\.[ \t]*+[\w-]++[ \t]*+){{{MAX_DEPTH}}}")


def parse_toml(text: str, origin: str) -> dict[str, Any]:
    """Parse `text`. Dotted keys are measured first, because tomllib's time and memory are quadratic in their depth."""
    if _DEEP_KEY_PATTERN.search(_STRING_OR_COMMENT_PATTERN.sub("_", text)):
        raise _build_depth_error(origin)
    settings = tomllib.loads(text)
    require_bounded_nesting(settings, origin)
    return settings


def split_key(key: str) -> list[str]:
    """Split the dotted `key`. Raise CellfedError if it has more than MAX_DEPTH components."""
    if key.count(".") >= MAX_DEPTH:
        raise _build_depth_error(f"the key {key:.60}...")
    return key.split(".")


def require_bounded_nesting(settings: Mapping[str, Any], origin: str) -> None:
    """Raise CellfedError, naming `origin`, if `settings` exceeds MAX_DEPTH or MAX_VALUE_COUNT.

    The traversal is breadth-first and bounded, so it also terminates on a cyclic container.
    """
    level: list[Any] = [settings]
    value_count = 0
    for _ in range(MAX_DEPTH + 1):
        containers = [value for value in level if isinstance(value, Mapping | list | tuple)]
        if not containers:
            return
        if (value_count := value_count + sum(map(len, containers))) > MAX_VALUE_COUNT:
            raise CellfedError(f"{origin} has more than {MAX_VALUE_COUNT:,} values")
        level = [item for value in containers for item in (value.values() if isinstance(value, Mapping) else value)]
    raise _build_depth_error(origin)


def _build_depth_error(origin: str) -> CellfedError:
    return CellfedError(f"{origin} is nested more than {MAX_DEPTH} levels deep")
