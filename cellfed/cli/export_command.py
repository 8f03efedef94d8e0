"""The `cellfed export` command, which writes a trained model as ONNX or as a torch program."""

from pathlib import Path
from typing import Annotated

import typer

from cellfed.cli.options import PluginOption, VersionOption
from cellfed_core.errors import CellfedError

app = typer.Typer()


@app.command()
def export(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A live or finished run.")],
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The file to write: NAME.onnx, or NAME.pt2 for torch.")],
    subnode: Annotated[str | None, typer.Option(help="Export this subnode's model, not the global one.")] = None,
    version: VersionOption = None,
    plugin: PluginOption = None,
) -> None:
    """Export a trained model with its scaling included."""
    if file.suffix not in (".onnx", ".pt2"):
        raise CellfedError(f"{file} must end in .onnx or .pt2")
    if file.exists():
        raise CellfedError(f"{file} exists already")
    import torch

    from cellfed.api.results import Result

    model = Result(run, version=version).model(subnode, plugin)
    if file.suffix == ".onnx":
        model.export_onnx(file)
    else:
        torch.export.save(model.export(), file)
