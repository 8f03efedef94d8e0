"""Locates the training and test files of a published data set."""

import re
from pathlib import Path

from cellfed_core.data.readers.files import DATA_SUFFIXES, get_file_stem
from cellfed_core.errors import CellfedError

_TRAINING_PATTERN = re.compile(r"training|train|trn")
# In order of preference. A "validation" file is used as the test set only if no other test file exists.
_TEST_PATTERNS = (r"testing|test|tst", r"evaluation|eval|holdout", r"validation|valid|val")


def find_training_and_test_paths(data_path: Path) -> tuple[Path, list[Path]]:
    """Return the training path and the candidate test paths.

    `data_path` is the training path itself, or a directory that contains both.
    """
    if (test_paths := _find_test_siblings(data_path)) or not data_path.is_dir():
        return data_path, test_paths
    entries = _list_data_entries(data_path)
    pairs = [(entry, test_paths) for entry in entries if (test_paths := _find_test_siblings(entry))]
    if len(pairs) > 1:
        raise CellfedError(
            f"{data_path} holds {len(pairs)} pairs such as {pairs[0][0].name} and {pairs[0][1][0].name}; "
            "name one training "
            "file or, for a subnode each, move them under equal names into the directories train and test"
        )
    # An archive often unpacks into a single directory.
    if len(entries) == 1 and (nested := find_training_and_test_paths(entries[0]))[1]:
        return nested
    return pairs[0] if pairs else (data_path, [])


def _list_data_entries(directory: Path) -> list[Path]:
    visible = (path for path in sorted(directory.iterdir()) if not path.name.startswith((".", "~$", "__MACOSX")))
    return [path for path in visible if path.is_dir() or path.name.lower().endswith(DATA_SUFFIXES)]


def _find_test_siblings(path: Path) -> list[Path]:
    """Return the siblings of `path` whose name has a test keyword instead of the training keyword, best first."""
    if not path.exists() or not _TRAINING_PATTERN.search(get_file_stem(path).casefold()):
        return []
    base_name = _TRAINING_PATTERN.sub("", get_file_stem(path).casefold())
    siblings = [sibling for sibling in _list_data_entries(path.parent) if sibling.is_dir() == path.is_dir()]
    siblings.sort(key=lambda sibling: sibling.suffix != path.suffix)
    return [
        sibling
        for pattern in _TEST_PATTERNS
        for sibling in siblings
        if re.subn(pattern, "", get_file_stem(sibling).casefold()) == (base_name, 1)
    ]
