"""`cellfed init`: generates an initial scenario for a data file."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cellfed.runtime.preflight.dry_run import check_start_up
from cellfed.scaffold.rendering import format_inference_summary, render_scenario
from cellfed.scaffold.roles import infer_settings
from cellfed_core.config.loading import build_scenario
from cellfed_core.data.validation.overview import collect_source_notes
from cellfed_core.errors import CellfedError

# The reader's errors name settings. No scenario exists yet, so they are rewritten to name command-line options.
OPTION_BY_SETTING_HINT = {
    r"set data\.day_first to true or false": "give --day-first or --month-first",
    r"set data\.(decimal|encoding)": r"set --\1",
    r"set data\.beam_unit": "set --beam-unit",
    r"data\.exact_names = true": "--exact-names",
    r'data\.(scaling|split) = "(\w+)"': r"--\1 \2",
    r"name one in data\.sheet": "name one with --sheet",
}


def write_initial_scenario(data: Path, output: Path, options: Mapping[str, Any]) -> list[str]:
    """Return the lines to print. `output` is written only if the scenario passes `cellfed check`."""
    try:
        inferred = infer_settings(data, build_scenario({"data": options}).data)
        settings = {key: str(value) if isinstance(value, Path) else value for key, value in inferred.settings.items()}
        checked_scenario = check_start_up(build_scenario({"data": settings}))
    except CellfedError as error:
        message = str(error)
        for hint_pattern, option in OPTION_BY_SETTING_HINT.items():
            message = re.sub(hint_pattern, option, message)
        raise CellfedError(message) from None
    output.write_text(render_scenario(output.parent, inferred), encoding="utf-8")
    return [*format_inference_summary(inferred), *collect_source_notes(checked_scenario.source)]
