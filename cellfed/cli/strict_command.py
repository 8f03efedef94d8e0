"""Rejects a repeated single-valued option, whose last value the parser would otherwise use silently."""

from collections import Counter
from typing import Any

from typer.core import TyperCommand, TyperOption

from cellfed_core.errors import CellfedError


class StrictCommand(TyperCommand):
    """Typer command that raises `CellfedError` if a single-valued option is repeated."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, occurrences = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter(occurrences).items():
            if count == 1 or not isinstance(option, TyperOption) or option.multiple:
                continue
            if not option.is_flag or option.secondary_opts:
                names = "/".join([*option.opts, *option.secondary_opts])
                raise CellfedError(f"{names} was given {count} times, but `{ctx.info_name}` takes one value for it")
        return super().parse_args(ctx, args)
