"""A `samples_*.jsonl` file. Only its numbers are kept: the page reads the text again, a problem at a time."""

import codecs
import hashlib
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from pydantic_core import from_json

from shear_lmeval.response import Record

Json = dict[str, Any]
HEADLINES = ("math_equal,none", "pass@1,none")  # of our tasks, which log a verdict on each repeat


def parse(data: bytes) -> Any:
    return from_json(data.removeprefix(codecs.BOM_UTF8))


def digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()


def grades(row: Json) -> list[Json]:
    """Our tasks' verdicts, one for each repeat. Other tasks have none."""
    ours = "no_answer" in row and "timeouts" in row
    return [from_json(grade) for grade in row["filtered_resps"][0]] if ours else []


@dataclass
class Problem:
    offset: int  # of its first row in the file
    content: str
    prompt: str
    prompt_bytes: int
    tokens: list[int]  # for each repeat, like the next two; empty unless the model was ours
    cut_off: list[bool]
    entropy: list[float | None]
    scores: dict[str, list[Any]] = field(default_factory=lambda: defaultdict(list))  # by "metric,filter"


@dataclass
class Samples:
    path: Path
    problems: dict[int, Problem]  # by doc_id, in order
    canary: bool  # whether the data asks not to be published

    def values(self, metric: str) -> np.ndarray | None:
        """[repeats, problems], or None unless every problem has numbers for the metric."""
        scores = [problem.scores[metric] for problem in self.problems.values()]
        numeric = all(isinstance(value, int | float) for problem in scores for value in problem)
        even = len({len(problem) for problem in scores}) == 1
        return np.array(scores, float).T if numeric and even and scores[0] else None

    def mean(self, name: str) -> float | None:
        values = [value for problem in self.problems.values() for value in getattr(problem, name)]
        return float(np.mean(values)) if values else None

    def row(self, doc_id: int) -> Json:
        with self.path.open("rb") as file:
            file.seek(self.problems[doc_id].offset)
            return parse(file.readline())


def read_samples(path: Path) -> Samples:
    problems: dict[int, Problem] = {}
    offset, canary = 0, False
    with path.open("rb", buffering=2**20) as file:
        for line in file:
            if not line.isspace():
                row = parse(line)  # one for each problem and filter
                if row["doc_id"] not in problems:
                    problems[row["doc_id"]] = _problem(row, offset)
                scores = {
                    f"{name},{row.get('filter', 'none')}": [row[name]] for name in row.get("metrics", row)
                }
                if verdicts := [grade["correct"] for grade in grades(row)]:
                    scores |= {name: verdicts for name in HEADLINES if name in scores}
                problems[row["doc_id"]].scores |= {k: v for k, v in scores.items() if np.isscalar(v[0])}
                canary = canary or any("canary" in name.lower() for name in row["doc"])
            offset += len(line)
    return Samples(path, dict(sorted(problems.items())), canary)


def _problem(row: Json, offset: int) -> Problem:
    # A request is a prompt, then either a continuation or the generation settings.
    requests = [
        [a for a in request.values() if not isinstance(a, dict)] for request in row["arguments"].values()
    ]
    records = row.get("shear", [])
    return Problem(
        offset,
        content=row["doc_hash"] + row["target_hash"],
        prompt=digest(requests),
        prompt_bytes=max(sum(len(str(text).encode()) for text in request) for request in requests),
        tokens=[record["vote"]["total_tokens"] if record["vote"] else record["tokens"] for record in records],
        cut_off=[Record(record["text"], record["tokens"], record["finish"]).cut_off for record in records],
        entropy=[record["vote"] and record["vote"]["entropy"] for record in records],
    )
