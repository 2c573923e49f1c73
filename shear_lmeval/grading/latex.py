"""Bracket matching in LaTeX. Every function makes one pass over its text."""

import re
from collections.abc import Iterator
from typing import NamedTuple

_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?![a-zA-Z])\s*+")
_BOX_OR_BRACE = re.compile(rf"(?P<box>{_BOX.pattern})(?:\{{|(?P<bare>-?[\w.]*\w|\\[^\s$]+))|\\.|[{{}}]")
_BRACKET = re.compile(r"(?P<open>\\?[(\[{]|\\begin\{\w+\*?\})|(?P<close>\\?[)\]}]|\\end\{\w+\*?\})|\\\\")


class Box(NamedTuple):
    start: int
    end: int
    content: str


def boxes(text: str) -> list[Box]:
    """The outermost boxes that are closed, in order."""
    first = _BOX.search(text)
    if first is None:
        return []
    spans: list[tuple[int, int, slice]] = []
    opened: list[re.Match[str]] = []
    for token in _BOX_OR_BRACE.finditer(text, first.start()):
        if token["bare"]:
            spans.append((*token.span(), slice(*token.span("bare"))))
        elif token["box"] or token[0] == "{":
            opened.append(token)
        elif token[0] == "}" and opened and (opener := opened.pop())["box"]:
            while spans and spans[-1][0] > opener.start():
                spans.pop()
            spans.append((opener.start(), token.end(), slice(opener.end(), token.start())))
    return [Box(start, end, text[inside].strip()) for start, end, inside in spans]


def last_boxed(text: str) -> str | None:
    r"""The content of the last box that has any. `\boxed 2` and `\fbox{2}` count."""
    return next((box.content for box in reversed(boxes(text)) if box.content), None)


def depths(text: str) -> Iterator[tuple[re.Match[str], int]]:
    """Each bracket, and the depth after it. Any kind closes any other, as in `[0, 1)`."""
    depth = 0
    for bracket in _BRACKET.finditer(text):
        if bracket.lastgroup:
            depth += 1 if bracket["open"] else -1
            yield bracket, depth


def split(text: str, separator: str) -> list[str]:
    """Like `re.split`, but only outside brackets. The parts are stripped."""
    if not re.search(separator, text):
        return [text.strip()]
    masked, done = [], 0
    for bracket, depth in depths(text):
        outside = bracket["open"] and depth == 1
        masked.append(text[done : bracket.start()] if outside else "\0" * (bracket.start() - done))
        masked.append("\0" * len(bracket[0]))
        done = bracket.end()
    parts, start = [], 0
    for cut in re.finditer(separator, "".join(masked) + text[done:]):
        parts += [text[start : cut.start()], *cut.groups()]
        start = cut.end()
    return [part.strip() for part in (*parts, text[start:])]


def enclosed(text: str) -> tuple[str, str] | None:
    """If one pair of brackets holds all of `text`: that pair, and what is inside."""
    opener = _BRACKET.match(text)
    if opener is None or not opener["open"]:
        return None
    closer = next((bracket for bracket, depth in depths(text) if depth == 0), None)
    if closer is None or closer.end() != len(text):
        return None
    return opener[0] + closer[0], text[opener.end() : closer.start()].strip()


def unwrap(text: str, command: re.Pattern[str]) -> str:
    """Drop each `command`, a pattern that ends at an opening brace, and its closing brace."""
    while found := command.search(text):
        rest = text[found.end() - 1 :]
        end = next((bracket.start() for bracket, depth in depths(rest) if depth == 0), len(rest))
        text = text[: found.start()] + rest[1:end] + rest[end + 1 :]
    return text
