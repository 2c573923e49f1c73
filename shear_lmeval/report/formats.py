"""The tables as text, Markdown, LaTeX and CSV. Whatever a name contains, it stays text."""

import csv
import io
import re
import textwrap
from collections.abc import Callable, Sequence

from tabulate import tabulate

from shear_lmeval.report.boards import Board, Row
from shear_lmeval.report.tables import Table, legend, metric_name, overviews, table

TEX = {
    **{sign: f"\\{sign}" for sign in "#$%&_{}"},
    **{sign: f"{{{sign}}}" for sign in "[]*"},  # after \\ they would be its arguments
    **{"\\": r"\textbackslash{}", "^": r"\^{}", "~": r"\~{}", "|": r"\textbar{}", "`": r"\`{}", '"': "''"},
    **{"<": "$<$", ">": "$>$", "±": r"$\pm$", "Δ": r"$\Delta$", "–": "--", "…": r"\ldots{}"},
}
TEX_FLOATS = 16  # between page breaks, since LaTeX stops when too many wait for a place
TEX_OPENING = r"""% Compile this file as it is, or \input it in a document that loads booktabs and graphicx.
\ifdefined\section\def\shearend{}\else
\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}\def\shearend{\end{document}}
\fi
"""


def _printable(text: str) -> str:
    """On one line, and with nothing that a terminal would obey."""
    return "".join(sign if sign.isprintable() else repr(sign)[1:-1] for sign in text)


def _grid(shown: Table, escape: Callable[[str], str], style: str) -> str:
    rows, header = [list(map(escape, row)) for row in shown.rows], list(map(escape, shown.header))
    return tabulate(
        rows, header, style, disable_numparse=True, colalign=["left", *["right"] * (len(header) - 1)]
    )


def text(boards: Sequence[Board], notes: Sequence[str]) -> str:
    def wrapped(lines: Sequence[str]) -> list[str]:
        return [
            textwrap.fill(_printable(line), 110, break_long_words=False, break_on_hyphens=False)
            for line in lines
        ]

    titled = [(f"Table {board.number}. ", table(board)) for board in boards] + [
        ("", one) for one in overviews(boards)
    ]
    blocks = [
        [
            *wrapped([number + shown.title, shown.caption]),
            _grid(shown, _printable, "simple"),
            *wrapped(shown.notes),
        ]
        for number, shown in titled
    ]
    return "\n\n".join("\n".join(block) for block in [*blocks, wrapped([legend(boards), *notes])])


def _markdown(text: str) -> str:
    """Also what GitHub adds: maths, links without brackets, and emoji."""
    special = r"[\\`*<>|~&$#!@]|(?<![^\W_])_|_(?![^\W_])|\](?=[(:\[])|:(?=\S)|(?<=www)\.|^[-+](?=\s|-)"
    return re.sub(special, r"\\\g<0>", _printable(text).strip())


def markdown(boards: Sequence[Board], notes: Sequence[str]) -> str:
    def section(number: str, shown: Table) -> list[str]:
        heading = f"## {number}{_markdown(shown.title)}"
        return [
            heading,
            _markdown(shown.caption),
            _grid(shown, _markdown, "pipe"),
            *map(_markdown, shown.notes),
        ]

    blocks = ["# Leaderboard", *map(_markdown, [legend(boards), *notes])]
    blocks += [block for shown in overviews(boards) for block in section("", shown)]
    for board in boards:
        commands = "\n".join(_commands(board))
        fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", commands)))
        blocks += section(f"Table {board.number}. ", table(board)) + [f"{fence}sh\n{commands}\n{fence}"]
    return "\n\n".join(blocks) + "\n"


def _commands(board: Board) -> list[str]:
    return [
        line
        for row in board.rows
        for run in row.runs
        for line in (_printable(f"# {row.label}: {run.versions}"), run.command)
    ]


def _tex(text: str) -> str:
    """pdfLaTeX stops at a character that its fonts lack, so those are given by number."""
    escaped = "".join(
        TEX.get(
            sign, sign if sign.isascii() or sign in "àáâäçèéêëíîïñóôöùúûüßÄÉÖÜ" else f"(U+{ord(sign):04X})"
        )
        for sign in _printable(text)
    )
    return re.sub(r"(?<![\w-])-(?=\d)", "$-$", escaped)


def latex(boards: Sequence[Board], notes: Sequence[str]) -> str:
    def floated(shown: Table, label: str, comments: Sequence[str] = ()) -> str:
        header, *rows = (" & ".join(map(_tex, row)) + r" \\" for row in [shown.header, *shown.rows])
        caption = _tex(" ".join([f"{shown.title}.", shown.caption, legend(boards)]))
        lines = [
            *(f"% {line}" for comment in comments for line in comment.splitlines()),
            r"\begin{table}[!htbp]\centering",
            rf"\caption{{{caption}}}\label{{tab:shear-{label}}}\smallskip",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{l{'r' * (len(shown.header) - 1)}}}",
            *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
            r"\end{tabular}}",
            *(rf"\par\smallskip{{\footnotesize\raggedright {_tex(note)}\par}}" for note in shown.notes),
            r"\end{table}",
        ]
        return re.sub(r"(with table |\(table )(\d+)", r"\1\\ref{tab:shear-\2}", "\n".join(lines))

    blocks = [floated(table(board), str(board.number), _commands(board)) for board in boards]
    blocks += [floated(shown, f"overview-{i}") for i, shown in enumerate(overviews(boards), 1)]
    for i in range(TEX_FLOATS, len(blocks), TEX_FLOATS):
        blocks[i] = "\\clearpage\n" + blocks[i]
    return "\n\n".join([TEX_OPENING, *(f"% {_printable(note)}" for note in notes), *blocks, "\\shearend\n"])


def spreadsheet(boards: Sequence[Board]) -> str:
    """Unrounded, with shares between 0 and 1."""
    records = [_record(board, row) for board in boards for row in board.rows]
    file = io.StringIO()
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow(records[0])
    writer.writerows(map(_inert, record.values()) for record in records)
    return file.getvalue()


def _record(board: Board, row: Row) -> dict[str, object]:
    conditions, paired = board.conditions, row.paired
    score_low, score_high = row.interval or (None, None)
    difference_low, difference_high = paired and paired.interval or (None, None)
    fixed, broken = row.fixed_broken or (None, None)
    return {
        "table": board.number,
        "task": board.run.task,
        "metric": metric_name(board),
        "model": conditions["model"],
        "problems": conditions["problems"],
        "token_budget": conditions.get("token budget"),
        "sampling": conditions.get("sampling"),
        "method": row.label,
        "score": row.score,
        "score_low": score_low,
        "score_high": score_high,
        "baseline": board.baseline.label,
        "difference": row.difference,
        "difference_low": difference_low,
        "difference_high": difference_high,
        "test": paired and ("mcnemar" if paired.exact else "permutation"),
        "p": paired and paired.p,
        "p_holm": row.p,
        "fixed": fixed,
        "broken": broken,
        "tokens": row.tokens,
        "cut_off": row.cut_off,
        "runs": len(row.run_scores),
        "sd": row.sd,
        "welch_p": row.welch_p,
        "command": "\n".join(run.command for run in row.runs),
        "versions": "\n".join(run.versions for run in row.runs),
        "notes": " ".join(board.notes),
    }


def _inert(value: object) -> object:
    """A spreadsheet runs text that begins like a formula, unless an apostrophe comes first."""
    return f"'{value}" if isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value) else value
