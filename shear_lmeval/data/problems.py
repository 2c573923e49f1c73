"""A problem, the prompt that asks it, and the reader for a user's own file of them."""

import os
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path

from shear_lmeval.data.golds import gold_answer
from shear_lmeval.data.tables import Row, read_rows
from shear_lmeval.errors import ShearError

_COLUMNS = {
    "problem": ("problem", "question", "prompt", "problems", "questions"),
    "answer": ("answer", "final_answer", "gold", "target", "answers"),
}
_ODD_SPACE = re.compile("[\u00a0\u2007\u2009\u202f]")
_INVISIBLE = re.compile(r"\x1b\[[\d;]*m|[\x00\u200b\ufeff]")  # colour codes, padding, zero-width marks


@dataclass(frozen=True)
class Problem:
    problem: str
    answer: str


def user_turn(problem: str) -> str:
    return f"{problem}\n\nPlease reason step by step, and put your final answer within \\boxed{{}}."


def read_problems(path: str | os.PathLike[str]) -> list[Problem]:
    """Read a JSONL or CSV file with a problem and an answer in each row."""
    problems = [_problem(row) for row in read_rows(Path(path).expanduser(), _COLUMNS)]
    if not problems:
        raise ShearError(f"{path} holds no problems.")
    return problems


def _problem(row: Row) -> Problem:
    cells = {key: _tidy(cell) for key, cell in row.cells.items()}
    for key, cell in cells.items():
        if not cell:
            raise ShearError(f"{row.where}: the {key} is empty. Fill it in or remove the row.")
    return Problem(cells["problem"], gold_answer(cells["answer"], row.delimiter, row.where))


def _tidy(cell: str) -> str:
    """Text that looks the same should give the same tokens."""
    return unicodedata.normalize("NFC", _INVISIBLE.sub("", _ODD_SPACE.sub(" ", cell))).strip()
