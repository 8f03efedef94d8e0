"""Writes docs/settings.md from the scenario schema. With --check, fails if that page is out of date."""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from cellfed_core.config.loading import collect_sections

SETTINGS_PAGE = Path(__file__).resolve().parent.parent / "docs" / "settings.md"
INTRODUCTION = """# Settings

<!-- Written by scripts/settings_reference.py from the docstrings in cellfed_core/config/schema/. -->

A scenario is a TOML file in which only `[data]` is required. `--set KEY=VALUE` changes a setting for one command, as in
`--set radio.resource_blocks=4`, and `--set KEY=` removes one. Paths in a file are relative to that file.
`cellfed check SCENARIO` validates it all, and runs the simulator's start-up as far as the first training instruction,
so it refuses what `simulate` would before training. Of many generated subnodes it starts a sample. Without torch, or
where subnodes bring private files, it checks only the settings and the data.
"""
TYPE_LABELS = {"integer": "integer", "number": "number", "string": "text", "boolean": "`true`, `false`"}
BOUND_SIGNS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
Schema = dict[str, Any]


def describe_allowed_values(schema: Schema) -> str:
    if "anyOf" in schema:
        return " or ".join(
            describe_allowed_values(option) for option in schema["anyOf"] if option.get("type") != "null"
        )
    if "enum" in schema or "const" in schema:
        return ", ".join(map(format_literal, schema.get("enum") or [schema["const"]]))
    match schema.get("type"):
        case "array":
            return f"list, each {describe_allowed_values(schema['items'])}"
        case "object" if isinstance(entry := schema.get("additionalProperties"), dict):
            return f"table, each {describe_allowed_values(entry)}"
        case "object":
            return "table"
    bounds = ", ".join(
        f"{sign} {format_bound(schema[bound])}" for bound, sign in BOUND_SIGNS.items() if bound in schema
    )
    return f"{TYPE_LABELS.get(schema.get('type', ''), 'anything')} {bounds}".strip()


def format_bound(bound: float) -> str:
    return {2**31: "2³¹", 2**63: "2⁶³"}.get(bound, f"{bound:g}")


def format_literal(value: object) -> str:
    return f"`{json.dumps(value)}`"


def format_section(prefix: str, model: type[BaseModel]) -> Iterator[str]:
    properties = model.model_json_schema()["properties"]
    rows = []
    for name, field in model.model_fields.items():
        if f"{prefix}{name}." not in collect_sections():
            value = field.get_default(call_default_factory=True)
            default = "required" if field.is_required() else "" if value is None else format_literal(value)
            description = " ".join((field.description or "").split()).replace("|", "\\|")
            rows.append(f"| `{name}` | {default} | {describe_allowed_values(properties[name])} | {description} |")
    yield f"## {prefix.removesuffix('.') or 'Top level'}\n"
    if prefix and model.__doc__:
        yield " ".join(model.__doc__.split()) + "\n"
    if rows:
        yield "\n".join(["| setting | default | values | meaning |", "|---|---|---|---|", *rows, ""])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("page", nargs="?", type=Path, default=SETTINGS_PAGE)
    parser.add_argument("--check", action="store_true")
    options = parser.parse_args()
    text = "\n".join(
        [INTRODUCTION, *(line for section in collect_sections().items() for line in format_section(*section))]
    )
    if not options.check:
        options.page.write_text(text, encoding="utf-8")
    elif not options.page.is_file() or options.page.read_text(encoding="utf-8") != text:
        sys.exit(f"{options.page} is out of date; run python scripts/settings_reference.py")


if __name__ == "__main__":
    main()
