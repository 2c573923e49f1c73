"""Read the shape of a normalised answer: a list, a tuple, a region, a matrix, an equation or one value."""

import re
from dataclasses import dataclass
from functools import lru_cache

from .latex import enclosed, split
from .notation import squeeze, words
from .numerals import NUMBER_WORDS
from .regions import Span, read_region
from .units import split_unit


@dataclass(frozen=True)
class Scalar:
    text: str
    unit: str = ""


@dataclass(frozen=True)
class Word:
    text: str


@dataclass(frozen=True)
class Choice:
    letter: str
    value: "Answer | None"  # what the option says, as in "(C) 12"


@dataclass(frozen=True)
class Numeral:
    digits: str
    base: int


@dataclass(frozen=True)
class Several:
    """Answers in no order."""

    items: tuple["Answer", ...]
    braces: bool = False


@dataclass(frozen=True)
class Ordered:
    """A tuple or a vector, or, with two items, perhaps an interval."""

    items: tuple["Answer", ...]
    brackets: str = "()"
    layout: str = ""  # "row" or "column", if written as a matrix


@dataclass(frozen=True)
class Region:
    spans: tuple[Span, ...]


@dataclass(frozen=True)
class Relation:
    """An equation or inequality. If it only names a value, as `x = 3` does, it has that name and value."""

    text: str
    name: str = ""
    value: "Answer | None" = None


Answer = Scalar | Word | Choice | Numeral | Several | Ordered | Region | Relation

_LIST = r"(?:[,;]|\b(?:or|and)\b|\\\\)(?:[ ,]|\b(?:or|and)\b)*"
_MATRIX = re.compile(
    r"(?P<factor>[^=,(\[]{0,40}?)[(\[]? ?\\begin\{(?:[pbB]?matrix|smallmatrix|array\} ?\{[lcr| ]*)\}"
    r"(?P<cells>(?:(?!\\begin).)*)\\end\{\w+\} ?[)\]]?"
)
_CHOICE = re.compile(
    r"(?i:(?:option|choice|answer):? *)?(?:\( *([A-Ja-e]) *\)[.:]?|([A-J])(?: *\)|[.:](?= |$)|$))"
    r"(?: +|$|(?=[\d\\]))(.*)"
)
_NUMERAL = re.compile(
    r"\(? *(-?(?=[A-F]*\d)[\dA-F. ]+|[A-F]{2,})\)? *(?:_\{[ (]*|\(?(?:in )?base )(\d\d?|[a-z]{3,9})[ )]*\}?"
)
_QUANTIFIER = re.compile(r"[ ,]*(?:\\text\{ ?)?(?:\bfor (?:all|every|any|some)\b|\\forall).*")
_TRANSPOSED = re.compile(r"(.*[)\]}]) ?\^\{? ?(?:T|\\top|\\text\{T\}) ?\}?")
_DOTS = re.compile(r"\\[lc]?dots|\.\.\.")
_LONGEST_RUN = 100  # items that dots may stand for
_INEQUALITY = r"[<>]|\\(?:[lgn]e|equiv|in)(?![a-zA-Z])"


@lru_cache(maxsize=16384)
def read(text: str) -> Answer:
    text = _QUANTIFIER.sub("", text).strip() or text
    return (
        _choice(text)
        or _transposed(text)
        or _matrix(text)
        or _region(text)
        or _several(text)
        or _relation(text)
        or _bracketed(text)
        or _signs(text)
        or _single(text)
    )


def _choice(text: str) -> Answer | None:
    found = _CHOICE.fullmatch(words(text))
    if found is None or re.match(r"(?:or|and)\b|[,/+*^=]|\([A-J]\)", found[3]):
        return None
    return Choice((found[1] or found[2]).upper(), read(found[3]) if found[3] else None)


def _transposed(text: str) -> Answer | None:
    found = _TRANSPOSED.fullmatch(text)
    vector = read(found[1]) if found else None
    if not isinstance(vector, Ordered) or not all(isinstance(item, Scalar) for item in vector.items):
        return None
    return Ordered(vector.items, layout="row" if vector.layout == "column" else "column")


def _matrix(text: str) -> Answer | None:
    found = _MATRIX.fullmatch(text)
    if found is None:
        return None
    factor = found["factor"].removesuffix(r"\cdot ").strip()
    factor += "1" if factor == "-" else ""
    rows = [
        tuple(read(rf"({factor})\cdot({cell})" if factor else cell) for cell in split(row, "&"))
        for row in split(found["cells"], r"\\\\")
        if row
    ]
    if all(len(row) == 1 for row in rows):
        return Ordered(tuple(row[0] for row in rows), layout="column")
    return Ordered(rows[0], layout="row") if len(rows) == 1 else Ordered(tuple(map(Ordered, rows)))


def _region(text: str) -> Answer | None:
    spans = read_region(text)
    return Region(spans) if spans else None


def _written_out(parts: list[str]) -> list[str]:
    """`1, 3, ..., 9` in full."""
    if len(parts) < 4 or not _DOTS.fullmatch(parts[-2]):
        return parts
    if not all(re.fullmatch(r"-?\d{1,9}", part) for part in (*parts[:-2], parts[-1])):
        return parts
    *given, last = map(int, (*parts[:-2], parts[-1]))
    step = given[1] - given[0] or 1
    run = range(given[0], last + step, step)
    fits = len(given) < len(run) <= _LONGEST_RUN and run[-1] == last and list(run[: len(given)]) == given
    return list(map(str, run)) if fits else parts


def _listed(parts: list[str]) -> tuple[Answer, ...]:
    """The items of a list, with the two values of each `±` as items of their own."""
    answers = [read(part) for part in _written_out(parts) if part]
    return tuple(x for a in answers for x in (a.items if isinstance(a, Several) and not a.braces else [a]))


def _several(text: str) -> Answer | None:
    if re.fullmatch(r"\\text\{[^{}]*\}", text):
        text = words(text)
    parts = split(text, _LIST)
    return Several(_listed(parts)) if len(parts) > 1 and all(parts) else None


def _relation(text: str) -> Answer | None:
    exact, *rounded = split(text, r"\\approx")
    if rounded:  # "1/3 ≈ 0.33" means 1/3, and "x ≈ 0.33" means 0.33
        return read(exact if re.search(r"\d|\\pi", exact) else rounded[0])
    if len(split(text, _INEQUALITY)) > 1:
        name, *members = split(text, r"\\in(?![a-zA-Z])")
        return read(members[0]) if len(members) == 1 and len(name) == 1 else Relation(text)
    name, *values = split(text, "=")
    if not values:
        return None
    if not name:
        return read(values[-1])
    if _is_curve(name, values[-1]):
        return Relation(text)
    value = read(values[-1])
    if isinstance(value, Several) and not value.braces:
        return value
    return Relation(f"{name}={values[-1]}", squeeze(name), value)


def _is_curve(left: str, right: str) -> bool:
    """Whether an equation is itself the answer, as `4x + y = 5` is and `m + n = 73` is not."""
    left = re.sub(r"\\text\{[^{}]*\}|\\[a-zA-Z]+|_\{[^{}]*\}|[a-zA-Z]{4,}|(?<=[a-wA-Z])\([^()]*\)", "", left)
    is_compound = re.search("[a-zA-Z]", left) and re.search(r"[-+^\d]", left)
    in_coordinates = re.search("[xyz]", left) and re.search(r"\d", left)
    return bool(is_compound and (in_coordinates or right == "0" or re.search("[xyz]", right)))


def _bracketed(text: str) -> Answer | None:
    if re.fullmatch(r"[a-z](?:\(.*,.*\]|\[.*,.*\))", text):  # "t(0,4]": a gold that lost its \in
        text = text[1:]
    text = re.sub(r"^[A-Z] ?(?=\(.*,.*\)$)", "", text)  # a point's name
    if (pair := enclosed(text)) is None or "matrix" in pair[0]:  # a determinant
        return None
    brackets, inside = pair
    parts = split(inside, "[,;]")
    if brackets == r"\{\}" or (brackets == "{}" and len(parts) > 1):
        return Several(tuple(dict.fromkeys(_listed(parts))), braces=True)
    if len(parts) == 1:
        return read(inside)
    if brackets == "[]" and all(re.fullmatch(r"\[.*\]", part) for part in parts):  # a matrix as lists
        return Ordered(tuple(Ordered(tuple(map(read, split(row[1:-1], ",")))) for row in parts))
    return _signs(text) or Ordered(tuple(map(read, parts)), brackets)


def _signs(text: str) -> Answer | None:
    sign = re.compile(r"\\(pm|mp)(?![a-zA-Z]) ?")
    count = len(sign.findall(text))
    if not count:
        return None
    if 1 < count <= 4 and r"\mp" not in text:
        return Several(_listed([sign.sub(mark, text, count=1) for mark in "+-"]))  # independent signs
    upper = sign.sub(lambda m: "+" if m[1] == "pm" else "-", text)
    lower = sign.sub(lambda m: "-" if m[1] == "pm" else "+", text)
    return Several((read(upper), read(lower)))


def _single(text: str) -> Answer:
    plain = words(text)
    if plain != text and (pair := enclosed(plain)) and pair[1].isalpha():
        plain = pair[1]
    found = _NUMERAL.fullmatch(plain)
    if found and (base := NUMBER_WORDS.get(found[2], found[2])).isdecimal():
        return Numeral(found[1].replace(" ", "").lstrip("0"), int(base))
    if re.fullmatch(r"(?:[^\W\d_]|[ .'-])+", plain) and re.search(r"\\text|[a-zA-Z]{4}|[^\x00-\x7f]", text):
        name = re.sub(r"^(?:the \w+ is )?(?:(?:the|an?) )?", "", " ".join(plain.lower().rstrip(".").split()))
        if name in NUMBER_WORDS:
            return Scalar(NUMBER_WORDS[name])
        return Scalar(plain) if len(plain) == 1 else Word(name)
    value, unit = split_unit(text)
    return read(value) if value != text and not unit else Scalar(value, unit)
