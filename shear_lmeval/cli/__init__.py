"""The `shear` command: parse, call, print. Each subcommand is the function of its module's name."""

from typing import Any

import typer
from typer.core import TyperGroup

from shear_lmeval.cli.build import build
from shear_lmeval.cli.compare import compare
from shear_lmeval.cli.report import report
from shear_lmeval.errors import ShearError


class _Commands(TyperGroup):
    def invoke(self, context: Any) -> Any:
        try:
            return super().invoke(context)
        except ShearError as error:
            typer.echo(f"error: {error}", err=True)
            raise typer.Exit(1) from None


app = typer.Typer(cls=_Commands, add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """Tools for the `shear` model of lm-evaluation-harness."""


app.command()(build)
app.command()(compare)
app.command()(report)
