"""A leaderboard as cells of plain text, which each format then escapes in its own way."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from shear_lmeval.report.boards import Board, Row
from shear_lmeval.report.statistics import Interval

NONE = "–"


@dataclass
class Table:
    title: str
    caption: str
    header: list[str]
    rows: list[list[str]]  # each starts with its label
    notes: list[str] = field(default_factory=list)


def metric_name(board: Board) -> str:
    name, _, filtered = board.run.metric.partition(",")
    return name if filtered == "none" else f"{name}, {filtered}"


def number(board: Board, value: float | None, sign: str = "") -> str:
    if value is None:
        return NONE
    return f"{100 * value:{sign}z.1f}" if board.share else f"{value:{sign}z,.3f}"


def _interval(board: Board, interval: Interval | None, sign: str = "") -> str:
    return f"[{number(board, interval[0], sign)}, {number(board, interval[1], sign)}]" if interval else NONE


def _p(p: float | None) -> str:
    return NONE if p is None else "<0.001" if p < 0.001 else f"{p:.3f}"


def _cells(board: Board, row: Row) -> dict[str, str]:
    spread = f"{number(board, row.score)} ± {number(board, row.sd)} ({len(row.run_scores)})"
    return {
        "Method": row.label,
        "Score": number(board, row.score),
        "95% CI": _interval(board, row.interval),
        "Δ": number(board, row.difference, "+") + "*" * row.significant,
        "Δ 95% CI": _interval(board, row.paired.interval if row.paired else None, "+"),
        "p": _p(row.p),
        "Fixed": str(row.fixed_broken[0]) if row.fixed_broken else NONE,
        "Broken": str(row.fixed_broken[1]) if row.fixed_broken else NONE,
        "Tokens": NONE if row.tokens is None else f"{row.tokens:,.0f}",
        "Cut off": NONE if row.cut_off is None else f"{row.cut_off:.1%}",
        "Mean ± SD (runs)": NONE if row.sd is None else spread,
        "Welch p": _p(row.welch_p),
    }


def _counted(count: object, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}" if isinstance(count, int) else f"{count} {noun}s"


def table(board: Board) -> Table:
    """Columns that no row fills are left out."""
    rows, conditions = [_cells(board, row) for row in board.rows], board.conditions
    header = [name for name in rows[0] if any(row[name] != NONE for row in rows)]
    facts: list[Any] = [
        conditions["model"],
        _counted(conditions["problems"], "problem")
        + f" in {len(board.run.tasks)} tasks" * bool(board.run.tasks),
        conditions["shots"] and _counted(conditions["shots"], "shot"),
        conditions.get("sampling"),
        conditions.get("repeats", 1) != 1 and _counted(conditions["repeats"], "repeat"),
        "token budget" in conditions and f"a budget of {_counted(conditions['token budget'], 'token')}",
        not board.run.higher_is_better and "lower is better",
        len(rows) > 1 and f"Δ is from {board.baseline.label}",
    ]
    title = f"{board.run.task}: {metric_name(board)}{' (%)' * board.share}"
    cells = [[row[name] for name in header] for row in rows]
    return Table(title, "; ".join(filter(None, facts)) + ".", header, cells, board.notes)


def overviews(boards: Sequence[Board]) -> list[Table]:
    """Methods by tasks, as a paper sets them out, wherever one model ran the same methods on several."""
    alike: dict[tuple[object, ...], list[Board]] = defaultdict(list)
    for board in boards:
        labels = frozenset(row.label for row in board.rows)
        alike[
            board.conditions["model"], board.conditions.get("sampling"), board.baseline.label, labels
        ].append(board)
    made = []
    for group in alike.values():
        tasks = [board.run.task for board in group]
        if not 1 < len(set(tasks)) <= len(tasks) <= 12:  # more would not fit a page
            continue
        group.sort(key=lambda board: bool(board.run.tasks))  # means last
        header = [
            board.run.task.removeprefix("shear_")
            + " (mean)" * bool(board.run.tasks)
            + f" (table {board.number})" * (tasks.count(board.run.task) > 1)
            for board in group
        ]
        first = group[0]
        rows = {
            row.label: [row.label]
            for row in sorted(first.rows, key=lambda row: (row is not first.baseline, row.label))
        }
        for board in group:
            for row in board.rows:
                rows[row.label].append(number(board, row.score) + "*" * row.significant)
        caption = f"{first.conditions['model']}. Each task's own table has its conditions and intervals."
        made.append(Table("Scores by task", caption, ["Method", *header], list(rows.values())))
    return made


def legend(boards: Sequence[Board]) -> str:
    tests = [row.paired.exact for board in boards for row in board.rows if row.paired]
    if not tests:
        return "Intervals are over problems."
    names = {True: "McNemar's exact test", False: "a paired permutation test over problems"}
    used = " or ".join(name for exact, name in names.items() if exact in tests)
    welch = any(row.welch_p is not None for board in boards for row in board.rows)
    return (
        f"Intervals are over problems, and uncorrected. p is from {used}, with Holm's correction for this "
        f"report's {_counted(len(tests), 'comparison')}; * marks p < 0.05."
        + " Welch's test is over runs: it is uncorrected, and holds for these problems alone."
        * welch
    )
