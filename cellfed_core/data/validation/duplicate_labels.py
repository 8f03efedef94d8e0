"""Rejects labels and ids that are probably two spellings of the same value."""

import unicodedata
from collections.abc import Iterable

from cellfed_core.config.schema.data import Data
from cellfed_core.errors import CellfedError


def reject_near_duplicates(names: Iterable[str], kind: str, settings: Data) -> None:
    """Raise CellfedError if two `names` are equal after normalization, unless `settings.exact_names` is set.

    `kind` describes the names in the message, such as "labels".
    """
    if settings.exact_names:
        return
    first_spellings: dict[str, str] = {}
    for name in names:
        normalized = " ".join(unicodedata.normalize("NFKC", name).casefold().split()).rstrip(".\u3002 ")
        if (first_spelling := first_spellings.setdefault(normalized, name)) != name:
            raise CellfedError(
                f"the {kind} {first_spelling!r} and {name!r} differ only in letter case, width, spaces or a full stop; "
                "spell them alike or, if they are two, set data.exact_names = true"
            )
