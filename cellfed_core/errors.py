"""The user-facing exception, and helpers that format error messages."""

import difflib
import re
import sysconfig
import traceback
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path

PROJECT_PACKAGES = ("cellfed", "cellfed_core", "central_node", "ai_mgmt_node", "subnode")
MAX_SHOWN_FRAMES = 3
TORCH_MISSING_MESSAGE = (
    "needs torch; install it or, in a container, use the subnodes' image (Compose: CELLFED_SERVER_IMAGE)"
)


class CellfedError(Exception):
    """An error that the user can correct. Its message is one line that names the cause."""


def describe_error(error: BaseException) -> str:
    """Format `error` as one line, with its stack frames in user code, innermost first."""
    cause = str(error) if isinstance(error, CellfedError) else f"{type(error).__name__}: {error}"
    library_paths = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))
    locations = [
        f"{Path(frame.f_code.co_filename).name}, line {line}, in {frame.f_code.co_name}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in PROJECT_PACKAGES
        and not frame.f_code.co_filename.startswith(library_paths)
    ]
    location_suffix = f" ({'; '.join(locations[::-1][:MAX_SHOWN_FRAMES])})" if locations else ""
    return f"{cause.partition(chr(10))[0]:.300}{location_suffix}"


def require_torch(purpose: str) -> None:
    """Raise CellfedError that names `purpose` if torch is not installed, as in the server image."""
    if not find_spec("torch"):
        raise CellfedError(f"{purpose} {TORCH_MISSING_MESSAGE}")


def suggest_choice(word: str, choices: Iterable[str]) -> str:
    """Return an error message suffix with the entry of `choices` closest to `word`, or else the first entries."""
    if not (candidates := list(choices)):
        return "there is none to choose from"
    spellings = {_normalize_choice(choice): choice for choice in reversed(candidates)}
    if matches := difflib.get_close_matches(_normalize_choice(word), spellings, n=1):
        return f"did you mean {spellings[matches[0]]!r}?"
    return f"choose from {', '.join(candidates[:12])}{', ...' if len(candidates) > 12 else ''}"


def _normalize_choice(name: str) -> str:
    """Remove case and leading zeros from `name`, so that ue-3 is closer to ue-003 than to ue-013."""
    return re.sub(r"(?<![0-9])0+(?=[0-9])", "", name.casefold())


def escape_unprintable(text: str) -> str:
    """Escape control characters in `text`, so that a name from a file or a peer cannot control the terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


class JoinRejectedError(CellfedError):
    """The subnode cannot participate. It receives the reason, and the run continues."""


class BatteriesDepletedError(Exception):
    """Too few subnodes have the energy for another round."""
