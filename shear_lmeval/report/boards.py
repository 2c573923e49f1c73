"""Sorts runs into leaderboards whose rows may be compared, and compares them."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import permutations
from statistics import fmean, stdev

from shear_lmeval.errors import ShearError
from shear_lmeval.report import protocol, statistics
from shear_lmeval.report.runs import Run
from shear_lmeval.report.samples import Json

SHARES = re.compile(r"acc|exact|math_|@|pass|^em$|_answer$|cut_off")


class Row:
    """One method with one choice of settings, over all its seeds."""

    def __init__(self, label: str, runs: list[Run], share: bool) -> None:
        self.label, self.runs = label, runs
        self.parts = [statistics.pooled(parts) for parts in zip(*(run.parts for run in runs), strict=True)]
        self.score = statistics.score(self.parts)
        self.interval = statistics.score_interval(self.parts, share)
        self.run_scores = [score for run in runs for score in statistics.run_scores(run.parts)]
        self.sd = stdev(self.run_scores) if len(self.run_scores) > 1 else None
        self.tokens, self.cut_off = _mean([run.tokens for run in runs]), _mean([run.cut_off for run in runs])
        # Against the baseline:
        self.difference: float | None = None
        self.paired: statistics.Paired | None = None
        self.fixed_broken: tuple[int, int] | None = None
        self.p: float | None = None  # corrected
        self.welch_p: float | None = None

    @property
    def significant(self) -> bool:
        return self.p is not None and self.p < statistics.LEVEL


@dataclass
class Board:
    number: int
    rows: list[Row]  # best first
    baseline: Row
    share: bool  # whether scores lie between 0 and 1, and so are shown as percentages
    notes: list[str] = field(default_factory=list)

    @property
    def run(self) -> Run:
        """One that stands for all, in what they have in common."""
        return self.baseline.runs[0]

    @property
    def conditions(self) -> Json:
        known = [run.conditions for row in self.rows for run in row.runs]
        return {name: value for one in known for name, value in one.items() if value is not None}


def make_boards(runs: Sequence[Run], baseline: str | None = None) -> list[Board]:
    labels = _labels(runs)
    if baseline and baseline not in labels.values():
        raise ShearError(f"no row is named {baseline}: choose from {'; '.join(sorted(set(labels.values())))}")
    by_score: dict[tuple[str, str], list[Run]] = defaultdict(list)
    for run in sorted(runs, key=lambda run: run.date):
        by_score[run.task, run.metric].append(run)

    boards: list[Board] = []
    for same in by_score.values():
        made = [
            _board(len(boards) + i, group, labels, baseline) for i, group in enumerate(_comparable(same), 1)
        ]
        for board in made:
            for other in made[1:] if board is made[0] else made[:1]:
                board.notes.insert(0, _apart(board, other))
        boards += made
    tested = [(row, row.paired.p) for board in boards for row in board.rows if row.paired]
    for (row, _), p in zip(tested, statistics.holm([p for _, p in tested]), strict=True):
        row.p = p
    return boards


def _mean(values: list[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if len(known) == len(values) else None


def _key(run: Run) -> tuple[str, str]:
    return run.method, protocol.listed(run.settings)


def _labels(runs: Sequence[Run]) -> dict[tuple[str, str], str]:
    """The method's name, and the settings that tell it from its namesakes on the same model."""
    namesakes: dict[tuple[str, str], dict[tuple[str, str], Json]] = defaultdict(dict)
    for run in runs:
        for model in filter(None, (run.conditions["model"], run.conditions["weights"])):
            namesakes[model, run.method][_key(run)] = run.settings
    telling: dict[tuple[str, str], Json] = {_key(run): {} for run in runs}
    for peers in namesakes.values():
        for (key, ours), (_, theirs) in permutations(peers.items(), 2):
            differing = {name for name in ours.keys() & theirs.keys() if ours[name] != theirs[name]}
            # The digest of the pieces changes with their settings, which say more.
            names = differing - {"pieces"} or differing or ours.keys() - theirs.keys()
            telling[key] |= {name: ours[name] for name in names}
    return {
        key: f"{key[0]} ({protocol.listed(shown)})" if shown else key[0] for key, shown in telling.items()
    }


def _comparable(runs: list[Run]) -> list[list[Run]]:
    """Runs that say the most about themselves are placed first."""
    groups: list[list[Run]] = []
    for run in sorted(runs, key=lambda run: not run.conditions.get("prompts")):
        for group in groups:
            if not any(protocol.differing(run.conditions, other.conditions) for other in group):
                group.append(run)
                break
        else:
            groups.append([run])
    return groups


def _apart(board: Board, other: Board) -> str:
    pairs = (
        protocol.explain(ours.conditions, theirs.conditions)
        for ours in (run for row in board.rows for run in row.runs)
        for theirs in (run for row in other.rows for run in row.runs)
    )
    return f"Not ranked with table {other.number}: {next(filter(None, pairs), 'other conditions')}."


def _board(number: int, runs: list[Run], labels: dict[tuple[str, str], str], wanted: str | None) -> Board:
    notes = []
    seeds: dict[tuple[str, str], dict[object, Run]] = defaultdict(dict)
    for run in sorted(runs, key=lambda run: (run.parts[0].values is not None, run.date)):
        if earlier := seeds[_key(run)].get(run.seed):
            notes.append(f"{labels[_key(run)]}: {earlier.file} repeats {run.file}, and is not counted.")
        seeds[_key(run)][run.seed] = run
    share = _is_share(runs)
    rows = [
        Row(labels[key], sorted(kept.values(), key=lambda run: run.date), share)
        for key, kept in seeds.items()
    ]

    # With no vanilla run, the earliest stands in: a choice by score would bias the tests.
    baseline = min(
        rows,
        key=lambda row: (
            row.label != wanted,
            not row.label.startswith("vanilla"),
            row.parts[0].values is None,
            row.runs[0].method != "vanilla",
            row.runs[0].date,
        ),
    )
    if len(rows) > 1 and baseline.label != wanted and (wanted or not baseline.label.startswith("vanilla")):
        notes.append(f"There is no {wanted or 'vanilla'} run here, so differences are from {baseline.label}.")
    sign = 1 if runs[0].higher_is_better else -1
    for row in rows:
        if row is not baseline:
            row.difference = row.score - baseline.score
            row.welch_p = statistics.welch_p(row.run_scores, baseline.run_scores)
            row.paired = statistics.paired(row.parts, baseline.parts, share)
        if row.paired:
            row.fixed_broken = (
                (row.paired.higher, row.paired.lower) if sign > 0 else (row.paired.lower, row.paired.higher)
            )
            if len(row.run_scores) != len(baseline.run_scores):
                notes.append(
                    f"{row.label} and {baseline.label} differ in their number of runs, which weakens p."
                )
    if uncut := [row.label for row in rows if _is_barely_cut(row.runs[0])]:
        notes.append(
            f"Under two completions a problem for {'; '.join(uncut)}: the traces hold too few markers to "
            "vote on. split=paragraph cuts at blank lines instead."
        )
    if unlogged := [row.label for row in rows if not all(run.conditions.get("prompts") for run in row.runs)]:
        notes.append(
            f"No samples for {'; '.join(unlogged)}, so no paired test, and only settings show that the "
            "prompts and problems agree. Run with --log_samples."
        )
    elif len(rows) > 1 and not any(row.paired for row in rows):
        notes.append("This metric is not the mean of the logged scores, so there is no paired test.")
    return Board(
        number,
        sorted(rows, key=lambda row: (-sign * round(row.score, 12), row is not baseline)),
        baseline,
        share,
        notes,
    )


def _is_barely_cut(run: Run) -> bool:
    at_markers = run.settings.get("split") == "markers" and run.settings.get("max_forks") != 1
    return at_markers and run.columns.get("completions,none", 2) < 2


def _is_share(runs: list[Run]) -> bool:
    """Without each problem's score only the name can tell, as a correlation may also lie in that range."""
    parts = [part for run in runs for part in run.parts]
    logged = [part.values for part in parts if part.values is not None]
    within = all(0 <= part.score <= 1 for part in parts) and all(0 <= v.min() <= v.max() <= 1 for v in logged)
    return within and bool(logged or SHARES.search(runs[0].metric.partition(",")[0]))
