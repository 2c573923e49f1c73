"""`shear report`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option


def report(
    folders: Annotated[
        list[Path], Argument(metavar="DIR...", help="Folders of lm-eval output, or results files.")
    ],
    output: Annotated[
        Path | None, Option(help="Where to write the report. By default, the first folder.")
    ] = None,
    baseline: Annotated[str | None, Option(help="The row to compare with, in place of vanilla.")] = None,
    metric: Annotated[
        str | None, Option(help="Rank by this one, such as maj@16, in place of the usual.")
    ] = None,
) -> None:
    """Rank saved runs, with intervals and paired tests, as Markdown, CSV, LaTeX and a page."""
    from shear_lmeval.report import write_report  # the other commands need none of its libraries

    output = output or (folders[0].parent if folders[0].is_file() else folders[0])
    typer.echo(write_report(folders, output, baseline=baseline, metric=metric))
    typer.echo(f"\nWrote {output / 'index.html'}, and leaderboard.md, .csv and .tex beside it.")
