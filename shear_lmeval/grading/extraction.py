"""Which text of a response is its answer."""

import re

from . import prose
from .latex import Box, boxes
from .limits import MAX_LENGTH
from .notation import normalize, squeeze
from .numerals import rational
from .thinking import after_thinking, thinks_aloud

_EMPTY = re.compile(
    r"(?:\\(?:text\w*|mathrm|[lc]?dots|q?quad|square|phantom\{\w*\})"
    r"|(?:your |final )*answer(?: here)?|[\W_])*+",
    re.IGNORECASE,
)
# What may stand between the boxes of one list: delimiters, commas, "and", "or", an item's number, a name
# such as "y =", and a label that marks one of a pair, as in "and the maximum is".
_BETWEEN = re.compile(
    r"(?:[\s$,;*-]|\\[()\[\],; \\]|\\q?quad|\\text\{[ ,]*(?:and|or)[ ,]*\}|\b(?:and|or)\b"
    r"|(?<=\n)\d\d?[.)] |(?:\\?\w+(?:_\{?\w\}?)?(?:\([a-z]\))?|\([a-z](?:, ?[a-z])+\)) ?="
    r"|(?:(?<=and )|(?<=\n- )|(?<=\n- \*\*))"
    r"(?i:(?:the )?(?:m(?:ax|in)imum|largest|smallest|greatest|least|other))"
    r"(?: [a-z]+){0,2}?(?: is\b:?|\**:))*+"
)
_UNDECIDED = re.compile(
    r"\b(?:(?:answer|result|it) (?:is|must be) (?:either|one of)|maybe|perhaps|possibly"
    r"|(?:could|might) also be)[\s:$\\(\[]*$",
    re.IGNORECASE,
)
_FULL_STOP = re.compile(r"(?:[.!?。$*%°]|\\[)\]]|[.!][)\"']|<[^<>]{1,30}>)$")
_VALUE_THEN_LABEL = re.compile(r"(?:\d|π|\\pi)[)}]*(?:[ /][a-zA-Z']+){0,6}$")
_DANGLING = re.compile(
    r"\b(?:an?|the|and|or|but|so|if|then|we|I|is|are|of|to|in|on|by|for|from|with|plus|minus|which)$"
)
_LONE_RESULT = re.compile(r"(?:=|\n|^) ?\S{1,30}(?: [a-z]+)?$")
_MOST_BOXES = 30  # in one list
_TAIL = 300  # characters that make up the end of a response
_SHORT = 1000  # characters that hardly any token budget would cut off


def extract_answer(
    response: str, *, prompt: str = "", cut_off: bool | None = None, think_end: str | None = None
) -> str | None:
    """The final answer of a response, as written, or None if it gives none.

    `prompt` shows a thinking block that the chat template opened. `cut_off` is True if the model hit its
    budget, so that only a box counts, False if it is known to have finished, and None to judge by the text.
    `think_end` is a marker that ends thinking, besides the usual ones.
    """
    text = after_thinking(response, prompt, think_end)
    if text is None:
        return None
    # With no marker, a response that thinks aloud may be an R1 trace that never reached its conclusion.
    musing = cut_off is not False and len(text) == len(response) and thinks_aloud(text)
    if musing and cut_off:
        return None
    text = text.rstrip()
    found = boxes(text)
    filled = [box for box in found if not _EMPTY.fullmatch(box.content) or box.content == r"\{\}"]
    rest = text[found[-1].end :] if found else text
    if filled:
        if musing and not _concludes(rest):
            return None
        boxed = _from_boxes(text, filled)
        return boxed if cut_off else _revised(boxed, rest)
    if cut_off or r"\boxed" in rest:  # a box that never closes
        return None
    if musing:
        ending = text[-_TAIL:].rpartition("\n\n")[2]
        stated = prose.last_statement(ending) if _FULL_STOP.search(ending) else None
        return stated.firm if stated else None
    if stated := prose.last_statement(rest):
        return stated.firm
    return prose.closing_value(text) if not found and _looks_finished(text, cut_off is False) else None


def _concludes(rest: str) -> bool:
    """Whether what follows a box only rounds the response off."""
    return len(rest) < _TAIL and not thinks_aloud(rest) and (len(rest) < 10 or bool(_FULL_STOP.search(rest)))


def _looks_finished(text: str, within_budget: bool) -> bool:
    """Whether a response ends on purpose. Small models often leave out the last full stop."""
    ending = text[-_TAIL:]
    if _FULL_STOP.search(ending):
        return True
    if _DANGLING.search(ending):
        return False
    if within_budget or _LONE_RESULT.search(ending):
        return ending[-1:].isalnum() or ending.endswith((")", "}"))
    return len(text) < _SHORT and "\n\n" not in text and bool(_VALUE_THEN_LABEL.search(ending))


def _from_boxes(text: str, found: list[Box]) -> str | None:
    """The last box, with those listed just before it."""

    def before(box: Box) -> str:
        return text[max(0, box.start - 50) : box.start]

    found = [box for box in found[-_MOST_BOXES:] if not prose.NEGATION.search(before(box))]
    if not found:
        return None
    first = len(found) - 1
    while first and _BETWEEN.fullmatch(text, found[first - 1].end, found[first].start):
        first -= 1
    if _UNDECIDED.search(before(found[first])):
        return None
    listed = [box.content for box in found[first:]]
    return ", ".join({_identity(item): item for item in listed}.values()) if listed[1:] else listed[0]


def _identity(content: str) -> object:
    """The same for a box and its repetition."""
    text = normalize(content[:MAX_LENGTH])
    return squeeze(text) if (value := rational(text)) is None else value


def _revised(boxed: str | None, rest: str) -> str | None:
    """A choice letter or a "final answer" that follows the last box overrides it."""
    stated = prose.last_statement(rest)
    if stated is None or stated.firm is None or not (stated.final or stated.letter):
        return boxed
    if stated.letter and boxed and re.search(r"\d", boxed) and not re.search("[A-H]", boxed):
        return f"({stated.answer}) {boxed}"  # the gold may be the option or its value
    return stated.answer
