"""Parts of the real line, from intervals, unions, inequalities and set-builder notation."""

import re
from typing import NamedTuple

from .latex import enclosed, split
from .notation import squeeze, words
from .numeric import real_value


class Span(NamedTuple):
    low: str
    high: str
    brackets: str  # "[)" and so on


_LOW, _HIGH = r"-\infty", r"\infty"
_SIGN = re.compile(r"[<>]|\\(?:[lgn]e|cup|mathbb|infty)(?![a-zA-Z])|[Rr]eal")
_REALS = re.compile(r"\\mathbb ?\{?R\}?|(?i:all real(?: numbers|s)?)")
_NAME = re.compile(r"(?:[a-zA-Z]|\\(?!pi|infty)[a-z]+)(?:_\{\w+\})?(?:\([a-z]\))?")
_FLIPPED = {"<": ">", ">": "<", r"\le": r"\ge", r"\ge": r"\le", r"\ne": r"\ne"}


def read_region(text: str) -> tuple[Span, ...] | None:
    """The region as disjoint spans in order. A lone `(1, 2)` gives None, as it may be a point."""
    if not _SIGN.search(text):
        return None
    if (pair := enclosed(text)) and len(parts := split(pair[1], r"\||:|\\mid")) == 2:
        text = parts[1]
    spans: list[Span] = []
    names: set[str] = set()
    for part in split(text, r"\\cup|,? ?\b(?:or|and)\b|,"):
        if not (piece := _piece(part, names)):
            return None
        spans += piece
    if len(names) > 1:
        return None
    if r"\ne" in text and len(spans) > 2:
        return None
    if len(spans) == 2 and " and " in text:  # "x > 1 and x < 3"
        lower, upper = sorted(spans, key=lambda span: span.low == _LOW)
        low, high = real_value(lower.low), real_value(upper.high)
        if (lower.high, upper.low) == (_HIGH, _LOW) and low is not None and high is not None and low < high:
            return (Span(lower.low, upper.high, lower.brackets[0] + upper.brackets[1]),)
    return _merged(spans)


def _piece(text: str, names: set[str]) -> list[Span] | None:
    text = re.sub(r"^[a-zA-Z] ?\\in(?![a-zA-Z]) ?", "", text)
    whole, *removed = split(text, r"\\setminus|-(?= ?\0\0)")
    if _REALS.fullmatch(words(whole)):
        if not removed:
            return _all_but([])
        pair = enclosed(removed[0])
        return _all_but(split(pair[1], ",")) if pair and pair[0] == r"\{\}" else None
    if pair := enclosed(text):
        items = [squeeze(item) for item in split(pair[1], ",")]
        if pair[0] == r"\{\}":
            return [Span(item, item, "[]") for item in items]
        return [Span(items[0], items[1], pair[0])] if len(items) == 2 else None
    return _inequality(split(text, r"([<>=]|\\[lgn]e(?![a-zA-Z]))"), names)


def _all_but(points: list[str]) -> list[Span]:
    ends = [_LOW, *sorted(points, key=lambda point: real_value(point) or 0), _HIGH]
    return [Span(low, high, "()") for low, high in zip(ends, ends[1:], strict=False)]


def _inequality(parts: list[str], names: set[str]) -> list[Span] | None:
    """`parts` alternates terms and signs, as in `1`, `<`, `x`."""
    if len(parts) not in (3, 5):
        return None
    backwards = parts[1] in (">", r"\ge") if len(parts) == 5 else not _NAME.fullmatch(parts[0].strip("| "))
    if backwards:
        parts = [_FLIPPED.get(part, part) for part in reversed(parts)]
    if len(parts) == 3 and (bars := re.fullmatch(r"\| ?(\w) ?\|", parts[0])):
        return _by_size(bars[1], parts[1], parts[2], names)
    name = parts[0] if len(parts) == 3 else parts[2]
    if not _NAME.fullmatch(name):
        return None
    names.add(name)
    match parts:
        case [low, "<" | r"\le" as left, _, "<" | r"\le" as right, high]:
            return [Span(low, high, ("(" if left == "<" else "[") + (")" if right == "<" else "]"))]
        case [_, _, bound] if real_value(bound) is None:
            return None
        case [_, "<" | r"\le" as sign, high]:
            return [Span(_LOW, high, "()" if sign == "<" else "(]")]
        case [_, ">" | r"\ge" as sign, low]:
            return [Span(low, _HIGH, "()" if sign == ">" else "[)")]
        case [_, "=", point]:
            return [Span(point, point, "[]")]
        case [_, r"\ne", point]:
            return _all_but([point])
    return None


def _by_size(name: str, sign: str, bound: str, names: set[str]) -> list[Span] | None:
    """`|x| < 3` and `|x| > 3`."""
    if sign in ("=", r"\ne") or (real_value(bound) or 0) <= 0:
        return None
    negative = f"-({bound})"
    if sign in ("<", r"\le"):
        return _inequality([negative, sign, name, sign, bound], names)
    below, above = (
        _inequality([name, _FLIPPED[sign], negative], names),
        _inequality([name, sign, bound], names),
    )
    return below and above and below + above


def _merged(spans: list[Span]) -> tuple[Span, ...]:
    at = {end: value for span in spans for end in span[:2] if (value := real_value(end)) is not None}
    if any(end not in at for span in spans for end in span[:2]):
        return tuple(spans)
    spans = sorted(spans, key=lambda span: (at[span.low], span.brackets[0] == "("))
    merged = spans[:1]
    for span in spans[1:]:
        last = merged[-1]
        touches = at[span.low] == at[last.high] and last.brackets[1] + span.brackets[0] != ")("
        if at[span.low] >= at[last.high] and not touches:
            merged.append(span)
        elif (at[span.high], span.brackets[1] == "]") > (at[last.high], last.brackets[1] == "]"):
            merged[-1] = Span(last.low, span.high, last.brackets[0] + span.brackets[1])
    return tuple(merged)
