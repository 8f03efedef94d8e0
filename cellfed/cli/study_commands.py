"""Commands that run several simulations and tabulate their results: `compare` and `sweep`."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cellfed.cli.options import ScenarioArgument, SetOption
from cellfed_core.common.portability import quote_shell_path
from cellfed_core.errors import CellfedError, escape_unprintable

if TYPE_CHECKING:
    from cellfed.studies import Findings

app = typer.Typer()

OUTPUT_FILES = {"Table": "table.csv", "Runs": "runs.csv", "LaTeX": "table.tex", "Plot": "plot.pdf", "CDF": "cdf.pdf"}
SeedsOption = Annotated[int, typer.Option(min=1, max=10_000, help="The seed count, starting at the scenario's seed.")]
StudyOption = Annotated[Path | None, typer.Option(help="The study directory. Finished runs in it are reused.")]
JobsOption = Annotated[int | None, typer.Option(min=1, help="Concurrent simulations; by default one per core.")]
UnitOption = Annotated[
    str | None, typer.Option(metavar="TEXT", help="The metric's unit in figures, tables and the viewer.")
]
LabelOption = Annotated[
    list[str] | None,
    typer.Option("--label", metavar="NAME=TEXT", help="The text for a setting, a value or `metric` in figures."),
]
RayOption = Annotated[str | None, typer.Option(metavar="ADDRESS", help="Simulate on this Ray cluster.")]


@app.command()
def compare(
    scenario: ScenarioArgument,
    methods: Annotated[
        list[str] | None,
        typer.Option(
            "--method", "--methods", metavar="A,B", help="Or `every`. Default: the scenario's, fedavg, local."
        ),
    ] = None,
    policies: Annotated[
        list[str] | None, typer.Option("--policy", "--policies", metavar="A,B", help="Default: the scenario's policy.")
    ] = None,
    timings: Annotated[
        list[str] | None, typer.Option("--timing", "--timings", metavar="A,B", help="synchronous, buffered or both.")
    ] = None,
    accesses: Annotated[
        list[str] | None, typer.Option("--access", "--accesses", metavar="A,B", help="orthogonal, analog or both.")
    ] = None,
    seeds: SeedsOption = 3,
    learning_rates: Annotated[
        list[str] | None, typer.Option(metavar="A,B", help="Each method uses the best on validation rows.")
    ] = None,
    tune: Annotated[bool, typer.Option(help="Tune method hyperparameters and extend the learning rate grid.")] = True,
    target: Annotated[
        float | None, typer.Option(help="Target metric to time; by default the final one of `all`.")
    ] = None,
    equal_rounds: Annotated[
        bool, typer.Option("--equal-rounds", help="Give policies equal rounds, not equal emulated time.")
    ] = False,
    time_share: Annotated[float, typer.Option(help="The fraction of `all`'s time that other policies get.")] = 1.0,
    unit: UnitOption = None,
    labels: LabelOption = None,
    assignments: SetOption = None,
    out: StudyOption = None,
    jobs: JobsOption = None,
    ray: RayOption = None,
) -> None:
    """Compare methods, policies, timings or access schemes over seeds, in a table and a plot."""
    from cellfed import studies
    from cellfed_core.config.loading import parse_assignments

    study_result = _run_interruptible_study(
        lambda: studies.compare(
            scenario,
            methods=_split_comma_lists(methods),
            policies=_split_comma_lists(policies),
            timings=_split_comma_lists(timings),
            accesses=_split_comma_lists(accesses),
            seeds=seeds,
            learning_rates=list(map(_parse_learning_rate, _split_comma_lists(learning_rates))),
            tune=tune,
            target=target,
            equal_rounds=equal_rounds,
            time_share=time_share,
            unit=unit,
            labels=_parse_labels(labels),
            set=parse_assignments(assignments or []),
            out=out,
            jobs=jobs,
            ray=ray,
            note=_print_notice,
        )
    )
    _print_study_result(study_result)


@app.command()
def sweep(
    scenario: ScenarioArgument,
    grid: Annotated[
        list[str] | None, typer.Option(metavar="KEY=A,B", help="A setting and its values; may be repeated.")
    ] = None,
    seeds: SeedsOption = 1,
    unit: UnitOption = None,
    labels: LabelOption = None,
    assignments: SetOption = None,
    out: StudyOption = None,
    jobs: JobsOption = None,
    ray: RayOption = None,
) -> None:
    """Simulate every combination of some settings, into a table and a plot."""
    if not grid and seeds == 1:
        raise CellfedError("there is nothing to sweep; give --grid KEY=A,B, or --seeds N to repeat one setting")
    from cellfed import studies
    from cellfed.studies.grid import parse_grid
    from cellfed_core.config.loading import parse_assignments

    axes, overrides = parse_grid(grid or []), parse_assignments(assignments or [])
    study_result = _run_interruptible_study(
        lambda: studies.sweep(
            scenario,
            axes,
            seeds=seeds,
            unit=unit,
            labels=_parse_labels(labels),
            set=overrides,
            out=out,
            jobs=jobs,
            ray=ray,
            note=_print_notice,
        )
    )
    _print_study_result(study_result)


def _split_comma_lists(values: list[str] | None) -> list[str]:
    return [item.strip() for value in values or [] for item in value.split(",") if item.strip()]


def _parse_labels(assignments: list[str] | None) -> dict[str, str]:
    labels = {}
    for assignment in assignments or []:
        name, _, text = (part.strip() for part in assignment.partition("="))
        if not (name and text):
            raise CellfedError(f"--label takes NAME=TEXT, not {assignment!r}")
        labels[name] = text
    return labels


def _parse_learning_rate(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise CellfedError(f"--learning-rates takes numbers, not {text!r}") from None


def _print_notice(line: str) -> None:
    typer.echo(line, err=True)


def _run_interruptible_study(run_study: "Callable[[], Findings]") -> "Findings":
    try:
        return run_study()
    except KeyboardInterrupt:
        _print_notice("Stopped. Finished runs are saved: the same command resumes the study.")
        raise typer.Exit(130) from None


def _print_study_result(study_result: "Findings") -> None:
    print(f"{study_result}\n")
    for label, file_name in OUTPUT_FILES.items():
        if (study_result.path / file_name).exists():
            print(escape_unprintable(f"{label + ':':6} {study_result.path / file_name}"))
    print(escape_unprintable(f"Next:  cellfed view {quote_shell_path(study_result.path)}"))
    if not study_result.is_complete:
        failures = [outcome for outcome in study_result.outcomes if outcome.error]
        first_failure = failures[0]
        raise CellfedError(
            f"{len(failures)} of {len(study_result.outcomes)} runs failed; {first_failure.trial}: {first_failure.error}"
        )
