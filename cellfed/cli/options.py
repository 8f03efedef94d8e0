"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

ScenarioArgument = Annotated[str, typer.Argument(metavar="SCENARIO", help="A built-in name or a TOML file.")]
RunArgument = Annotated[Path | None, typer.Argument(metavar="[RUN]", help="A run directory; by default the newest.")]
SetOption = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a setting.")]
OutOption = Annotated[Path | None, typer.Option(help="The directory to write; by default a new one under runs/.")]
CentralOption = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="The central node; by default that of the newest run here.")
]
KeysOption = Annotated[Path | None, typer.Option(help="A keys directory or an invitation; default: the user's keys.")]
VersionOption = Annotated[
    int | None, typer.Option(min=0, help="A version from `cellfed models`; by default the active one.")
]
CredentialsOption = Annotated[
    Path | None,
    typer.Option(metavar="DIRECTORY", help="The model server's token, certificate.pem and private_key.pem."),
]
PluginOption = Annotated[
    list[Path] | None, typer.Option(envvar="CELLFED_PLUGINS", help="A Python file with custom code; may be repeated.")
]
