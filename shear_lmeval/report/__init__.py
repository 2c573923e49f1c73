"""lm-eval's output files in, leaderboards and a page out. It imports neither torch nor lm-eval."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from shear_lmeval.errors import ShearError
from shear_lmeval.report import formats, page
from shear_lmeval.report.boards import make_boards
from shear_lmeval.report.runs import read_runs

TRACE_MB = 48  # keeps a page quick to open, and under what static hosts accept


def check_output(output: Path) -> None:
    """Makes the folder, and refuses one that cannot take a report."""
    try:
        if (index := output / "index.html").is_file() and not page.is_ours(index):
            raise ShearError(f"{index} is not a report of ours, so it stays: choose another --output")
        output.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=output).close()
    except OSError as error:
        raise ShearError(f"cannot write the report to {output}: {error.strerror}") from None


def write_report(
    folders: Sequence[Path],
    output: Path,
    *,
    baseline: str | None = None,
    metric: str | None = None,
    trace_mb: float = TRACE_MB,
) -> str:
    """Writes leaderboard.md, .csv and .tex and index.html into `output`, and returns the tables as text."""
    runs, notes = read_runs(folders, metric)
    boards = make_boards(runs, baseline)
    check_output(output)
    files = {
        "leaderboard.md": formats.markdown(boards, notes),
        "leaderboard.csv": formats.spreadsheet(boards),
        "leaderboard.tex": formats.latex(boards, notes),
        "index.html": page.render(boards, notes, trace_mb),
    }
    try:
        for name, content in files.items():
            (output / name).write_text(content, encoding="utf-8")
    except OSError as error:
        raise ShearError(f"cannot write the report to {output}: {error.strerror}") from None
    return formats.text(boards, notes)
