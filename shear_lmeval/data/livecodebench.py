"""LiveCodeBench's raw files, read without the Hub's script. Tests stay on disk until they are run."""

import base64
import io
import json
import pickle
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import date, datetime
from pathlib import Path
from typing import Any, NoReturn

from shear_lmeval.data.hub import dataset_file
from shear_lmeval.errors import ShearError
from shear_lmeval.grading.code import Case, Problem

REPO = "livecodebench/code_generation_lite"
FILES = ("test.jsonl", "test2.jsonl", "test3.jsonl", "test4.jsonl", "test5.jsonl", "test6.jsonl")
DEFAULT_RELEASE = "release_v1"
DOC_COLUMNS = (
    "question_id",
    "question_title",
    "question_content",
    "starter_code",
    "platform",
    "contest_date",
    "difficulty",
)


@dataclass(frozen=True)
class Row:
    """A problem's statement, and where to find its tests."""

    doc: dict[str, str]
    path: Path
    line: int
    offset: int

    def problem(self) -> Problem:
        """The public tests, then the private ones."""
        with _explained(self.path, self.line), self.path.open("rb") as file:
            file.seek(self.offset)
            row = json.loads(file.readline())
            if row["question_id"] != self.doc["question_id"]:
                raise ValueError("the file changed during the run")
            tests = json.loads(row["public_test_cases"]) + _private_tests(row.pop("private_test_cases"))
            if not tests or not all(
                isinstance(test[key], str) for test in tests for key in ("input", "output")
            ):
                raise ValueError("it needs tests, with input and output as text")
            cases = [Case(test["input"], test["output"]) for test in tests]
            return Problem(cases, json.loads(row["metadata"]).get("func_name"))


def load_rows(
    release: object = DEFAULT_RELEASE, start_date: object = None, end_date: object = None
) -> list[Row]:
    """A release's problems in file order. Both dates are inclusive."""
    names = release_files(release)
    first, last = _date("start_date", start_date) or date.min, _date("end_date", end_date) or date.max
    if first > last:
        raise ShearError(f"start_date {first} is after end_date {last}.")
    dated = [entry for name in names for entry in _scan(dataset_file(REPO, name))]
    if not dated:
        raise ShearError(f"The files of LiveCodeBench {release} are empty.")
    rows = [row for day, row in dated if first <= day <= last]
    if not rows:
        days = [day for day, _ in dated]
        raise ShearError(
            f"LiveCodeBench {release} has no problem within those dates: it runs from {min(days)} to "
            f"{max(days)}. Change the dates, or choose another release with --metadata release=."
        )
    return rows


def release_files(release: object) -> tuple[str, ...]:
    name = f"release_v{len(FILES)}" if release == "release_latest" else str(release)
    if match := re.fullmatch(r"(?:release_|v(\d)_)?v(\d)", name):
        last = int(match[2])
        first = 1 if name.startswith("release_") else int(match[1] or last)
        if 1 <= first <= last <= len(FILES):
            return FILES[first - 1 : last]
    raise ShearError(
        f"LiveCodeBench has no release {release!r}. Use release_v1 to release_v{len(FILES)}, release_latest, "
        "one file such as v5, or a range such as v4_v6."
    )


def _date(name: str, value: object) -> date | None:
    try:
        return None if value is None else datetime.strptime(str(value), "%Y-%m-%d").date()
    except ValueError:
        raise ShearError(f"{name} must be a date such as 2024-08-01, not {value!r}.") from None


def _scan(path: Path) -> Iterator[tuple[date, Row]]:
    offset = 0
    with path.open("rb", buffering=1 << 20) as file:
        for number, line in enumerate(file, 1):
            if not line.isspace():
                with _explained(path, number):
                    row = json.loads(line)
                    doc = {column: row[column] for column in DOC_COLUMNS}
                    day = datetime.fromisoformat(doc["contest_date"]).date()
                yield day, Row(doc, path, number, offset)
            offset += len(line)


class _DataOnlyUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"its private tests would run {module}.{name}")


def _private_tests(stored: str) -> list[dict[str, Any]]:
    """JSON, either as it is or pickled, compressed and in base64."""
    if not stored.lstrip().startswith("["):
        stored = _DataOnlyUnpickler(io.BytesIO(zlib.decompress(base64.b64decode(stored)))).load()
    return json.loads(stored)


@contextmanager
def _explained(path: Path, line: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # JSON, base64, zlib and pickle share no base class
        cause = f"no {error}" if isinstance(error, KeyError) else str(error).partition("\n")[0]
        raise ShearError(f"{path}, line {line}, is not a LiveCodeBench problem: {cause}.") from error
