"""lm-eval's output files in, leaderboards and a page out. It imports neither torch nor lm-eval."""

from collections.abc import Sequence
from pathlib import Path

from shear_lmeval.errors import ShearError
from shear_lmeval.report import formats, page
from shear_lmeval.report.boards import make_boards
from shear_lmeval.report.runs import read_runs

TRACE_MB = 48  # keeps a page quick to open, and under what static hosts accept


def write_report(
    folders: Sequence[Path],
    output: Path,
    *,
    baseline: str | None = None,
    metric: str | None = None,
    trace_mb: float = TRACE_MB,
) -> str:
    """Writes leaderboard.md, .csv and .tex and index.html into `output`, and returns the tables as text."""
    index = output / "index.html"
    if index.is_file() and not page.is_ours(index):
        raise ShearError(f"{index} is not a report of ours, so it stays: choose another --output")
    runs, notes = read_runs(folders, metric)
    boards = make_boards(runs, baseline)
    files = {
        "leaderboard.md": formats.markdown(boards, notes),
        "leaderboard.csv": formats.spreadsheet(boards),
        "leaderboard.tex": formats.latex(boards, notes),
        index.name: page.render(boards, notes, trace_mb),
    }
    try:
        output.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (output / name).write_text(content, encoding="utf-8")
    except OSError as error:
        raise ShearError(f"cannot write the report to {output}: {error.strerror}") from None
    return formats.text(boards, notes)
