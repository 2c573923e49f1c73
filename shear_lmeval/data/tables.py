"""Named columns out of a JSONL or CSV file, as people and spreadsheets save them."""

import csv
import io
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

from shear_lmeval.errors import ShearError

Columns = Mapping[str, Sequence[str]]  # each wanted column, and the names it may go by, best first

_DELIMITERS = ",;\t|"
# In JSON, "\frac" is a form feed and "rac": valid, and never what was meant.
_EATEN_BACKSLASH = re.compile(
    r"[\b\f][a-z]|\t(?:imes|ext|frac|heta|riangle|an\b)|\r(?:ight|angle|ceil|floor)"
)


@dataclass(frozen=True)
class Row:
    where: str  # the file and line, for messages
    cells: dict[str, str]
    delimiter: str | None = None  # None in JSON


def read_rows(path: Path, columns: Columns) -> list[Row]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ShearError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise ShearError(f"{path} is not UTF-8 text. Save it as CSV UTF-8, or as JSONL in UTF-8.") from error
    if not text.strip():
        return []
    is_json = re.match(r"\s*(\[\s*)?\{", text) or path.suffix.lower() in (".jsonl", ".json")
    return list((_json_rows if is_json else _csv_rows)(path, text, columns))


def _locate(header: Sequence[str], columns: Columns, where: str) -> dict[str, int] | None:
    """The position of each wanted column, or None when one is missing."""
    names = [re.sub(r"[\s_-]+", "_", name.strip().casefold()) for name in header]
    chosen = {key: next((name for name in known if name in names), "") for key, known in columns.items()}
    if not all(chosen.values()):
        return None
    for name in chosen.values():
        if names.count(name) > 1:
            raise ShearError(f"{where}: two columns are named '{name}'. Rename or remove one.")
    return {key: names.index(name) for key, name in chosen.items()}


def _wanted(columns: Columns) -> str:
    return " and ".join(f"'{known[0]}' (or {', '.join(known[1:])})" for known in columns.values())


def _json_rows(path: Path, text: str, columns: Columns) -> Iterator[Row]:
    for where, record in _json_records(path, text):
        if not isinstance(record, dict):
            raise ShearError(f"{where}: expected an object with the keys {_wanted(columns)}.")
        positions = _locate(list(record), columns, where)
        if positions is None:
            raise ShearError(f"{where}: needs the keys {_wanted(columns)}, but has {list(record)}.")
        values = list(record.values())
        yield Row(where, {key: _json_cell(values[at], key, where) for key, at in positions.items()})


def _json_records(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    """Each top-level value, or each item of one that is a list. Numbers keep all their digits."""
    decoder = json.JSONDecoder(parse_int=str, parse_float=_positional, parse_constant=lambda _: None)
    visible = re.compile(r"\S")
    line, counted, end = 1, 0, 0
    while start := visible.search(text, end):
        line += text.count("\n", counted, start.start())
        counted = start.start()
        try:
            value, end = decoder.raw_decode(text, counted)
        except json.JSONDecodeError as error:
            hint = " Write each backslash twice." if "escape" in error.msg else ""
            raise ShearError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).{hint}") from error
        if isinstance(value, list):
            yield from ((f"{path}, item {number}", item) for number, item in enumerate(value, 1))
        else:
            yield f"{path}, line {line}", value


def _positional(number: str) -> str:
    return f"{Decimal(number):f}"


def _json_cell(value: Any, key: str, where: str) -> str:
    if isinstance(value, list) and len(value) == 1:
        [value] = value
    if isinstance(value, list | dict):
        raise ShearError(f"{where}: the {key} must be one string or number, not a list or an object.")
    text = "" if value is None else str(value)
    # Where any backslash came through, the writer did double them.
    if "\\" not in text and (eaten := _EATEN_BACKSLASH.search(text)):
        raise ShearError(
            f"{where}: JSON read {json.dumps(eaten[0])} as an escape. Write each backslash twice."
        )
    return text


def _csv_rows(path: Path, text: str, columns: Columns) -> Iterator[Row]:
    lines = io.StringIO(text).readlines()
    top, delimiter, header = _find_header(path, lines, columns)
    positions = _locate(header, columns, f"{path}, line {top + 1}") or {}
    records = [
        (where, cells) for where, cells in _csv_records(path, lines, top + 1, delimiter) if cells != header
    ]
    # An unquoted delimiter shifts the cells after it, and shows only as a row that is wider than the rest.
    width = max(len(header), min((len(cells) for _, cells in records), default=0))
    for where, cells in records:
        if len(cells) > width or "".join(cells[len(header) :]).strip():
            raise ShearError(f"{where}: more cells than the header has. Quote text that holds {delimiter!r}.")
        cells += [""] * (width - len(cells))
        yield Row(where, {key: cells[at] for key, at in positions.items()}, delimiter)


def _csv_records(path: Path, lines: list[str], start: int, delimiter: str) -> Iterator[tuple[str, list[str]]]:
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    where = f"{path}, line {start + 1}"
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield where, cells
            where = f"{path}, line {start + 1 + reader.line_num}"
    except csv.Error as error:
        raise ShearError(f"{where}: broken CSV ({error}). Check this row's quotes.") from error


def _find_header(path: Path, lines: list[str], columns: Columns) -> tuple[int, str, list[str]]:
    """The first line that names every column, under any delimiter. Titles and notes may come before it."""
    for number, line in enumerate(lines[:50]):
        for delimiter in _DELIMITERS:
            header = next(
                csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True)
            )
            if _locate(header, columns, f"{path}, line {number + 1}"):
                return number, delimiter, header
    raise ShearError(
        f"{path}: no header row names the columns {_wanted(columns)}; it begins {lines[0][:60]!r}."
    )
