"""index.html: the tables as markup, the charts' numbers as JSON, and the traces packed by problem.

The browser unpacks only the problem that it shows, so a page opens quickly however long the traces are.
"""

import base64
import zlib
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

import jinja2
import numpy as np
from pydantic_core import to_json

from shear_lmeval.report import protocol, tables
from shear_lmeval.report.boards import Board, Row
from shear_lmeval.report.samples import Json, Samples, grades

MARK = b'<meta name="generator" content="shear-lmeval'
QUESTIONS = ("problem", "Problem", "question", "question_content")


def is_ours(path: Path) -> bool:
    with path.open("rb") as file:
        opening = file.read(500)
    return MARK in opening or not opening


def render(boards: Sequence[Board], notes: Sequence[str], trace_mb: float) -> str:
    loader = jinja2.FileSystemLoader(Path(__file__).with_name("assets"))
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    traces = _pack(boards, trace_mb * 1e6)
    return environment.get_template("page.html").render(
        version=version("shear-lmeval"),
        models=list(dict.fromkeys(board.conditions["model"] for board in boards)),
        overviews=tables.overviews(boards),
        boards=[(board, tables.table(board)) for board in boards],
        legend=tables.legend(boards),
        notes=notes,
        listed=protocol.listed,
        data=[_describe(board) for board in boards],
        traces=traces,
    )


def _logged(row: Row) -> list[tuple[Samples, np.ndarray]]:
    """The row's runs that wrote text, with their scores: [repeats, problems]."""
    return [
        (run.samples, run.parts[0].values)
        for run in row.runs
        if run.samples and run.parts[0].values is not None and "sampling" in run.conditions
    ]


def _problems(board: Board) -> list[int]:
    logged = [samples for row in board.rows for samples, _ in _logged(row)]
    private = any(run.private for row in board.rows for run in row.runs)
    return list(logged[0].problems) if logged and not private else []


def _scores(row: Row) -> np.ndarray | None:
    return np.mean([values.mean(0) for _, values in logged], 0) if (logged := _logged(row)) else None


def _describe(board: Board) -> Json:
    def describe(row: Row) -> Json:
        entropies: tuple[list[float], list[float]] = ([], [])
        for samples, values in _logged(row):
            for problem, scores in zip(samples.problems.values(), values.T, strict=True):
                for bits, score in zip(problem.entropy, scores, strict=False):
                    if bits is not None and score in (0, 1):
                        entropies[int(score)].append(round(bits, 3))
        scores = _scores(row) if problems else None
        return {
            "label": row.label,
            "score": row.score,
            "interval": row.interval,
            "tokens": row.tokens,
            "gap": row.paired and row.paired.interval,
            "entropy": {"right": entropies[1], "wrong": entropies[0]},
            "scores": None if scores is None else scores.round(4).tolist(),
        }

    problems = _problems(board)
    return {
        "number": board.number,
        "metric": tables.metric_name(board),
        "share": board.share,
        "sign": 1 if board.run.higher_is_better else -1,
        "baseline": board.rows.index(board.baseline),
        "rows": list(map(describe, board.rows)),
        "problems": problems,
    }


def _pack(boards: Sequence[Board], limit: float) -> dict[str, str]:
    """Where not all will fit, the tables take turns, each with the problems on which its rows differ most."""
    turns = []
    for board in boards:
        if problems := _problems(board):
            spread = np.ptp([scores for row in board.rows if (scores := _scores(row)) is not None], axis=0)
            order = np.argsort(-spread, kind="stable").tolist()
            turns += [(turn, board, place, problems[place]) for turn, place in enumerate(order)]
    packed, size = {}, 0
    for _, board, place, doc_id in sorted(turns, key=lambda entry: entry[0]):
        if size >= limit:
            break
        problem = to_json(_problem(board, place, doc_id), inf_nan_mode="null")
        text = packed[f"{board.number}-{doc_id}"] = base64.b64encode(zlib.compress(problem, 3)).decode()
        size += len(text)
    return packed


def _problem(board: Board, place: int, doc_id: int) -> Json:
    rows: list[list[Json]] = []
    for row in board.rows:
        rows.append([])
        for samples, values in _logged(row):
            logged = samples.row(doc_id)
            rows[-1] += _samples(logged, values[:, place].tolist())
    doc, prompt = logged["doc"], logged["arguments"]["gen_args_0"]["arg_0"]
    question = next((doc[name] for name in QUESTIONS if isinstance(doc.get(name), str)), prompt)
    return {"question": str(question), "target": logged["target"], "rows": rows}


def _samples(row: Json, scores: list[float]) -> list[Json]:
    """Another task may score only the first repeat, or all as one, so the rest get no verdict."""
    records = row.get("shear") or [{"text": text} for text in row["resps"][0]]
    verdicts = grades(row)
    judged = [{"answer": one["answer"], "score": float(one["correct"])} for one in verdicts]
    judged = judged or [{"score": scores[0]}] + [{}] * (len(records) - 1)
    return [_trace(record) | verdict for record, verdict in zip(records, judged, strict=False)]


def _trace(record: Json) -> Json:
    steps = [
        [step.get(name) for name in ("offset", "token", "c", "alpha")] for step in record.get("steps", [])
    ]
    trace = record | {"steps": np.array(steps, float).round(4).tolist()}
    if vote := record.get("vote"):
        trace["vote"] = vote | {"first": _trace(vote["first"])}
        if vote["first"]["text"] == record["text"]:
            trace |= {"text": None, "steps": []}  # the page takes the trace's
    return trace
