"""`cellfed init`, `cellfed check` and `cellfed evaluate`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from cellfed.cli.options import PluginOption, ScenarioArgument, SetOption, VersionOption

app = typer.Typer()


@app.command()
def init(
    data: Annotated[
        Path, typer.Argument(help="A CSV, TSV, xlsx, Parquet, npz, mat or h5 file, or a directory of them.")
    ],
    output: Annotated[Path | None, typer.Option(help="The file to write; by default DATA's name with .toml.")] = None,
    target: Annotated[list[str] | None, typer.Option(help="A column to predict; may be repeated.")] = None,
    subnode_by: Annotated[str | None, typer.Option(help="The column that assigns each row to a subnode.")] = None,
    weight_column: Annotated[str | None, typer.Option(help="The column of sample weights.")] = None,
    task: Annotated[str | None, typer.Option(help="position, regression, classification or beam.")] = None,
    test_path: Annotated[Path | None, typer.Option(help="A file or a directory of test rows.")] = None,
    split_by: Annotated[str | None, typer.Option(help="The column with train, validation or test.")] = None,
    order_by: Annotated[list[str] | None, typer.Option(help="The time column, or `row` for the file's order.")] = None,
    keep_together: Annotated[list[str] | None, typer.Option(help="Rows with equal values share a split.")] = None,
    window: Annotated[int | None, typer.Option(help="Forecast from this many rows.")] = None,
    horizon: Annotated[int | None, typer.Option(help="How many rows ahead to forecast.")] = None,
    encoding: Annotated[str | None, typer.Option(help="The encoding of a text file, if it is not UTF-8.")] = None,
    decimal: Annotated[str | None, typer.Option(help="The decimal mark, if it is ambiguous.")] = None,
    day_first: Annotated[bool | None, typer.Option("--day-first/--month-first", help="For 01/02/2024.")] = None,
    sheet: Annotated[str | None, typer.Option(help="The sheet, in a workbook that has several.")] = None,
    beam_unit: Annotated[str | None, typer.Option(help="dB or linear, if the beam power unit is ambiguous.")] = None,
    exact_names: Annotated[bool | None, typer.Option("--exact-names", help="Keep Lab and lab distinct.")] = None,
    scaling: Annotated[str | None, typer.Option(help="data.scaling; `pooled` accepts outliers.")] = None,
    split: Annotated[str | None, typer.Option(help="data.split; `random` skips the tests for leaks.")] = None,
) -> None:
    """Write a commented scenario for your data."""
    from cellfed.scaffold import write_initial_scenario
    from cellfed_core.common.portability import quote_shell_path
    from cellfed_core.data.readers.files import get_file_stem
    from cellfed_core.errors import CellfedError, escape_unprintable

    output = output or Path(f"{get_file_stem(data.resolve())}.toml")
    if output.exists():
        raise CellfedError(f"{output} exists already; remove it, or name another file with --output")
    options: dict[str, Any] = {"targets": target, "subnode_by": subnode_by, "task": task}
    options |= {"test_path": test_path and str(test_path), "split_by": split_by, "order_by": order_by}
    options |= {"keep_together": keep_together, "window": window, "horizon": horizon, "beam_unit": beam_unit}
    options |= {"encoding": encoding, "decimal": decimal, "day_first": day_first, "sheet": sheet}
    options |= {"exact_names": exact_names, "scaling": scaling, "split": split, "weight_column": weight_column}
    provided_options = {key: value for key, value in options.items() if value not in (None, [], "")}
    lines = write_initial_scenario(data, output, provided_options)
    typer.echo("\n".join(map(escape_unprintable, lines)))
    scenario_argument = escape_unprintable(quote_shell_path(output))
    typer.echo(
        f"\nWrote {scenario_argument}. Correct any wrong setting there, "
        "or with the options of `cellfed init --help`. Then:"
    )
    typer.echo(f"  cellfed check {scenario_argument}\n  cellfed run {scenario_argument}")


@app.command()
def check(scenario: ScenarioArgument, set_: SetOption = None) -> None:
    """Validate a scenario and its data, and show the rows of each subnode."""
    from cellfed.runtime.preflight.dry_run import check_start_up
    from cellfed.runtime.preflight.privacy_checks import describe_privacy_impact
    from cellfed.runtime.preflight.unused_settings import find_unused_settings, warn_of_unused_settings
    from cellfed.scenarios import get_scenario_name, load_scenario
    from cellfed_core.config.loading import parse_assignments
    from cellfed_core.data.validation.overview import format_data_overview
    from cellfed_core.errors import escape_unprintable

    settings = load_scenario(scenario, parse_assignments(set_ or []))
    preflight_result = check_start_up(settings)
    warn_of_unused_settings(find_unused_settings(settings, get_scenario_name(scenario)))
    lines = format_data_overview(
        preflight_result.scenario, preflight_result.source, preflight_result.started_ids, preflight_result.initial_count
    )
    typer.echo("\n".join(map(escape_unprintable, [*lines, *describe_privacy_impact(preflight_result.scenario)])))


@app.command()
def evaluate(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A live or finished run.")],
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A file or a directory with features and targets.")],
    subnode: Annotated[str | None, typer.Option(help="Use this subnode's model for all rows.")] = None,
    target: Annotated[list[str] | None, typer.Option(help="A target column, if the run names none.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    version: VersionOption = None,
    plugin: PluginOption = None,
) -> None:
    """Score a run on labelled rows: members with their individualized models, other subnodes with the global one."""
    import orjson

    from cellfed.api.results import Result
    from cellfed.cli.evaluation_output import format_evaluation_lines

    scores = Result(run, version=version).evaluate(file, subnode, plugin, target or ())
    typer.echo(
        orjson.dumps(scores, option=orjson.OPT_INDENT_2) if as_json else "\n".join(format_evaluation_lines(scores))
    )
