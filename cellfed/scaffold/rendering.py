"""Renders inferred settings as a commented scenario file and as summary lines for the terminal."""

import os
import textwrap
from collections.abc import Iterator
from pathlib import Path

import tomli_w

from cellfed.scaffold.roles import InferredSettings
from cellfed_core.config.schema.data import Data
from cellfed_core.data.validation.overview import format_column_names
from cellfed_core.errors import escape_unprintable
from cellfed_core.storage.formats import FORMAT_VERSION

FORECAST_TEMPLATE = """\
# To forecast, remove these comment signs: the model then sees the last 10 rows, and predicts 1 row ahead.
# window = 10
# horizon = 1"""
MISSING_VALUES_TEMPLATE = """\
# If a value stands for "not measured":
# missing = { marker = 100, fill = -105 }"""
FOOTER_TEMPLATE = """
[federation]
# Or fedavg, ditto, finetune, local and others; see docs/methods.md.
method = "adaptive"

# The network and the learning rate follow the task, unless you choose them.
# [model]
# structure = "mlp"

# Remove the comment signs to send the models over an emulated radio cell.
# [radio]
# resource_blocks = 8
"""


def render_scenario(directory: Path, inferred: InferredSettings) -> str:
    """Return the TOML scenario for `inferred`, with paths relative to `directory`."""
    lines = [
        "# The columns' roles are guessed from their names and values. Check them before you trust a result.",
        _format_setting("format_version", FORMAT_VERSION),
        _format_setting("seed", 0),
        _format_setting("rounds", 60),
        "\n[data]",
    ]
    for key, value in inferred.settings.items():
        if isinstance(value, Path):
            path, base_directory = value.resolve(), directory.resolve()
            # On Windows, no relative path leads to another drive.
            value = Path(
                os.path.relpath(path, base_directory) if path.drive == base_directory.drive else path
            ).as_posix()
        if key != "missing":
            description = str(Data.model_fields[key].description).replace("\n", " ")
            lines += [_format_comment(description), _format_setting(key, value)]
        if key == "features":
            lines += [
                _format_comment(f"Not used ({reason}): {', '.join(names)}.")
                for reason, names in inferred.unused.items()
            ]
        if key == "order_by" and "window" not in inferred.settings:
            lines.append(FORECAST_TEMPLATE)
    if missing := inferred.settings.get("missing"):
        missing_table = tomli_w.dumps({"data": {"missing": missing}}).strip()
        lines += ["", _format_comment(inferred.missing_values_note), missing_table]
    else:
        lines.append(_format_comment(inferred.missing_values_note) or MISSING_VALUES_TEMPLATE)
    return "\n".join([*lines, FOOTER_TEMPLATE])


def format_inference_summary(inferred: InferredSettings) -> Iterator[str]:
    """Yield the terminal lines that describe the task, columns, subnodes and split in `inferred`."""
    settings = inferred.settings
    default_assignment = (
        "assigned at random, as no column seems to name one" if "partition" in settings else "one for each file"
    )
    yield f"task      {settings['task']}"
    yield f"targets   {format_column_names(settings['targets']) or 'the strongest of ' + settings['beam_powers'][0]}"
    yield f"features  {format_column_names(settings['features'], max_listed=20)}"
    yield f"subnodes  {'by ' + settings['subnode_by'] if 'subnode_by' in settings else default_assignment}"
    if "weight_column" in settings:
        yield f"weights   {settings['weight_column']}"
    for reason, names in inferred.unused.items():
        yield f"not used  {format_column_names(names, max_listed=20)} ({reason})"
    order = settings.get("order_by", [])
    splits = {
        "test rows from": [str(settings["test_path"])] if "test_path" in settings else [],
        "as given in": [settings["split_by"]] if "split_by" in settings else [],
        "in the order of": [order] if isinstance(order, str) else order,
        "with rows kept together by": settings["keep_together"],
    }
    split_description = "; ".join(f"{label} {format_column_names(names)}" for label, names in splits.items() if names)
    yield f"split     {split_description or 'at random'}"
    yield from filter(None, [inferred.missing_values_note, *inferred.remarks])


def _format_setting(key: str, value: object) -> str:
    if isinstance(value, dict):
        return f"{key} = {{ {', '.join(_format_setting(*entry) for entry in value.items())} }}"
    text = tomli_w.dumps({key: value}).strip()
    one_line = text.replace("[\n    ", "[").replace(",\n    ", ", ").replace(",\n]", "]")
    return one_line if len(one_line) <= 120 else text


def _format_comment(text: str) -> str:
    return textwrap.fill(escape_unprintable(text), 120, initial_indent="# ", subsequent_indent="# ")
