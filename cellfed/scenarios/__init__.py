"""The built-in scenarios, and scenario lookup by name or path."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cellfed_core.common.portability import quote_shell_path
from cellfed_core.config import Scenario
from cellfed_core.config.loading import apply_overrides, build_scenario, read_scenario
from cellfed_core.errors import CellfedError, suggest_choice

ScenarioLike = str | Path | Mapping[str, Any] | Scenario
BUILT_IN_SCENARIOS = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.toml"))}


def load_scenario(scenario: ScenarioLike, overrides: Mapping[str, Any] | None = None) -> Scenario:
    """Load `scenario` (a built-in name, path, mapping or Scenario) and apply the dotted-key `overrides`."""
    if isinstance(scenario, Scenario):
        return apply_overrides(scenario, overrides or {})
    if isinstance(scenario, Mapping):
        return build_scenario(scenario, overrides)
    path = BUILT_IN_SCENARIOS.get(str(scenario), Path(scenario))
    if not path.is_file():
        hint = "" if path.suffix else f"; {suggest_choice(str(scenario), BUILT_IN_SCENARIOS)}"
        raise CellfedError(f"there is no scenario file or built-in scenario {str(scenario)!r}{hint}")
    if path.suffix != ".toml":
        from cellfed_core.data.readers.files import DATA_SUFFIXES

        if path.name.lower().endswith(DATA_SUFFIXES):
            raise CellfedError(f"{path} is data, not a scenario; `cellfed init {quote_shell_path(path)}` writes one")
    return read_scenario(path, overrides)


def get_scenario_name(scenario: ScenarioLike | None) -> str:
    """Return the file stem of `scenario`, or "run" if it is not a name or a path."""
    return Path(scenario).stem if isinstance(scenario, str | Path) else "run"
