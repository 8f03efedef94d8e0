"""Selects the output directory of a run. An existing run is never overwritten."""

from pathlib import Path

from cellfed.runtime.resume.resumption import read_inherited_settings
from cellfed_core.config import Scenario
from cellfed_core.config.loading import apply_overrides, format_scenario, read_scenario
from cellfed_core.errors import CellfedError
from cellfed_core.storage.run_directory import RunDirectory, write_atomically


def create_run_directory(scenario: Scenario, name: str, out: Path | None) -> RunDirectory:
    """Create the run directory `out`, or a new one named after `name`, and write `scenario` to it."""
    directory = RunDirectory(out) if out else RunDirectory.allocate_new(name)
    if directory.summary.exists():
        raise CellfedError(f"{directory.path} holds a finished run; choose another directory with --out")
    if directory.scenario.exists():
        raise CellfedError(f"{directory.path} holds an unfinished run; continue with --resume, or choose another")
    if directory.path.exists() and (not directory.path.is_dir() or any(directory.path.iterdir())):
        raise CellfedError(f"{directory.path} is not an empty directory; choose another with --out")
    directory.path.mkdir(parents=True, exist_ok=True)
    write_atomically(directory.scenario, format_scenario(scenario).encode())
    return directory


def open_service_directory(scenario: Scenario, name: str, out: Path | None) -> RunDirectory:
    """Return the unfinished run of `scenario` for a restarted central node, or else create a new run directory."""
    directory = RunDirectory(out) if out else RunDirectory.find_latest()
    if directory and directory.scenario.exists() and not directory.summary.exists():
        if read_scenario(directory.scenario) == apply_overrides(scenario, read_inherited_settings(directory)):
            return directory
        if out:
            raise CellfedError(f"{out} holds an unfinished run with other settings; choose another directory")
    return create_run_directory(scenario, name, out)
