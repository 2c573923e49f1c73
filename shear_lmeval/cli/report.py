"""`shear report`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from shear_lmeval.report import TRACE_MB, write_report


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
    trace_mb: Annotated[
        float, Option(min=0, help="The most megabytes of traces that the page holds.")
    ] = TRACE_MB,
) -> None:
    """Rank saved runs, with intervals and paired tests, as Markdown, CSV, LaTeX and a page."""
    output = output or (folders[0].parent if folders[0].is_file() else folders[0])
    show(write_report(folders, output, baseline=baseline, metric=metric, trace_mb=trace_mb), output)


def show(tables: str, output: Path) -> None:
    typer.echo(f"{tables}\n\nWrote {output / 'index.html'}, and leaderboard.md, .csv and .tex beside it.")
