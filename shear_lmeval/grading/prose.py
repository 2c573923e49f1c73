"""Find values in running text: the answer that a sentence states, or the last thing it computes."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from .latex import depths, split
from .notation import FUNCTIONS
from .numerals import NUMBER_WORDS, THOUSANDS
from .units import SCALES

# Mathematics without delimiters: pieces that touch, or that have an operator between them.
_PIECE = (
    rf"(?:(?:\\?\$)?(?:{THOUSANDS}(?!\d)|\d++)(?:\.\d++)?|(?<![\w.])\.\d++|\\text\{{[^{{}}]{{0,60}}\}}"
    rf"|\\[a-zA-Z]++|\\%|(?<![a-zA-Z'’])(?:sqrt|pi|{FUNCTIONS}|[a-zA-Z])(?![a-zA-Z'’])"
    r"|[(){}^_√π∞°%²³¼-¾]|!(?=[ ]?[-+*/=)])|(?<=\d):(?=\d))"
)
_OPERATOR = r"(?:[ ]?(?:[-−+/×·÷=≈±]|\*(?!\*)|\\(?:times|cdot|div|pm)\b)[ ]?[-−]?|(?<=\d) (?=\d+/\d))"
_VALUE = re.compile(
    r"\$\$(?P<a>[^$]{1,600}+)\$\$"
    r"|\\\[(?P<b>(?:[^\\]|\\[^\[\]]){1,600}+)\\\]"
    r"|\\\((?P<c>(?:[^\\]|\\[^()]){1,600}+)\\\)"
    # A price's dollar sign opens no formula: words follow it, or a digit follows the next one.
    r"|(?<!\\)\$(?![\d.,]++ +[a-zA-Z]{2})(?P<d>(?:[^$\\\n]|\\.){1,300}+)\$(?!\d)"
    r"|(?P<tuple>(?<!\w)[(\[][-−\d./√π∞ ]{1,20}+(?:,(?!\d{3}\b)[-−+\d./√π∞ ]{1,20}+){1,8}[)\]])"
    rf"|(?P<bare>(?:(?<![\w)])[-−±])?(?<![a-zA-Z]){_PIECE}(?:{_OPERATOR}?{_PIECE})*+(?: (?:{'|'.join(SCALES)})\b)?)",
)
_HAS_NUMBER = re.compile(r"\d|π|\\pi|∞|\\infty|[¼-¾]")
_CUE = re.compile(
    r"(?P<final>\b(?:final|correct(?:ed)?) )?\b(?:answers?|option|choice)\b[*_]*+"
    r"(?: (?:to|for) [^.\n:]{1,50}?)?(?: ?[:=]| (?:is|are|(?:should|must|would|will) be)\b:?|(?<=\*) *\n)"
    r"|^#+ (?:final )?answer *$|^####(?= *[-$]?[\d,.]+ *$)|答案(?:是|为|[:：])[:：]?",
    re.IGNORECASE | re.MULTILINE,
)
_FILLER = re.compile(
    r"(?:[\s*_:]|(?:therefore|thus|then|indeed|simply|just|clearly|exactly|option|choice)\b,?)*+",
    re.IGNORECASE,
)
_LETTER = re.compile(
    r"(?:\$|\\\(|\\text(?:bf)?\{)*+(?:\(([A-Ja-e])\)|([B-H]|A(?! (?!is|because|since|and|or|as)[a-z]))(?![\w'’^]| ?[-+=/] ?[\d\\]))"
)
_OTHER_LETTER = re.compile(
    r"[*$)}]*+ ?(?:,|/|,? ?(?:or|and)(?: \w+)?) ?[*$(]*[A-J]\b(?! ?\)? ?(?:is|are|would)\b)"
)
_SENTENCE_END = re.compile(r"[.!?][*)]*+(?=\s|$)|[。\n]")
_AND = re.compile(r"[ *]*(?:,|,? ?(?:and|or))[ *]*")
_HEDGE = re.compile(
    r"\b(?:maybe|perhaps|possibly|might|guess|unsure|somewhere|either|cannot|unable|could be|one of"
    r"|(?:is|lies|be) between|not sure|(?:can|could|do|did)(?: not|n?['’]t) (?:know|solve|find|tell|determine|work))\b"
    r"|\?\W*$",
    re.IGNORECASE,
)
NEGATION = re.compile(
    r"(?:\bnot|n['’]t|\bnever|\brather than|\binstead of)(?: be| equal(?: to)?)?[\s*$\\(\[]*$"
)
_BOUND = re.compile(r"(?:(?:is|be) (?:\w+ than|at (?:least|most)))[\s*]*$")
# "She earns $18 in 3 days": a number after these only qualifies the one before.
_ASIDE = re.compile(
    r"(?:\b(?:in|after|for|over|per|each|every|with|from|at|on|among|across|during|when|all|the|her|his|their"
    r"|out of|to [a-z]+) |\([^()]*)$"
)
_LOOK_BACK = 3  # sentences from the end in which a closing statement may stand
_WINDOW = 2000  # characters in which to look for them


class Value(NamedTuple):
    start: int
    end: int
    text: str
    delimited: bool


class Statement(NamedTuple):
    start: int
    answer: str | None  # None for a hedge
    final: bool = False  # it says "final answer", and the answer follows at once
    letter: bool = False


def values(text: str) -> Iterator[Value]:
    """Each number or formula in `text`."""
    for found in _VALUE.finditer(text):
        content = found[found.lastgroup or 0].strip()
        if found.lastgroup != "bare":
            if content:
                yield Value(*found.span(), content, True)
        elif _HAS_NUMBER.search(content):
            yield Value(*found.span(), _balanced(content), False)


def _balanced(formula: str) -> str:
    """Drop the brackets that belong to the sentence, as in "(she has 5)"."""
    depth = 0
    for bracket, depth in depths(formula):
        if depth < 0:
            return formula[: bracket.start()] or formula.lstrip(")}")
    return formula[1:] if depth and formula[0] == "(" else formula


def result(formula: str) -> str:
    """What a calculation comes to: its last right-hand side."""
    formula = re.sub(r"\\(?:begin|end)\{(?:align|equation|gather)\w*\*?\}|&(?= ?=)", "", formula)
    exact = split(split(formula, "=")[-1], r"≈|\\approx")
    return (exact[0] if _HAS_NUMBER.search(exact[0]) else exact[-1]).rstrip(".,;\\ ") or formula


def last_statement(text: str) -> Statement | None:
    """The last "the answer is ...", "Answer: ..." or "#### ..." that names something."""
    cues = list(_CUE.finditer(text))[-20:]
    return next(filter(None, (_statement(text, cue) for cue in reversed(cues))), None)


def _statement(text: str, cue: re.Match[str]) -> Statement | None:
    rest = text[cue.end() : cue.end() + _WINDOW]
    rest = rest[filler.end() if (filler := _FILLER.match(rest)) else 0 :]
    lead = _SENTENCE_END.split(text[max(0, cue.start() - 80) : cue.start()])[-1]
    if re.search(r"(?i)\b(?:if|whether|wrong|incorrect|another|other) (?:the |my |this )?$", lead):
        return None
    sentence = next(_sentences(rest), "")
    hedge = Statement(cue.start(), None)
    if _HEDGE.search(lead + sentence.split(", ")[0]):
        return hedge
    if letter := _LETTER.match(rest):
        if _OTHER_LETTER.match(rest, letter.end()):
            return hedge
        return Statement(cue.start(), (letter[1] or letter[2]).upper(), letter=True)
    if re.search("(?i)option|choice", cue[0]):
        return None
    found = list(values(sentence))
    if not found:
        word = re.fullmatch(r"(?:an? )?([^\W\d]+(?: [^\W\d]+)?)[\s.*]*", sentence)
        if word is None or re.search(
            r"(?i)correct|right|wrong|consistent|valid|same|below|follow|\bnot\b", word[1]
        ):
            return None
        return Statement(cue.start(), NUMBER_WORDS.get(word[1].lower(), word[1]))
    if found[0].start > 0 and not _ruled_out(sentence, found[0]):  # a sentence of its own
        answer = _main_value(sentence, found)
        return Statement(cue.start(), answer) if answer else None
    return Statement(cue.start(), _with_companions(sentence, found, 0), final=bool(cue["final"]))


def closing_value(text: str) -> str | None:
    """The value that the closing statement gives, for a response that names no answer."""
    for sentence in reversed(list(_sentences(text[-_WINDOW:]))[-_LOOK_BACK:]):
        if _HEDGE.search(sentence):
            return None
        if letter := re.search(
            r"^\W*([A-H])\W*$|\b(?i:option|choice) \W*([A-H])\W* is (?:the )?correct", sentence
        ):
            return letter[1] or letter[2]
        if found := list(values(sentence)):
            return _main_value(sentence, found)
    return None


def _sentences(text: str) -> Iterator[str]:
    """Sentences and lines, with formulas kept whole."""
    masked = _VALUE.sub(lambda found: "0" * len(found[0]), text)
    start = 0
    for end in (*(mark.end() for mark in _SENTENCE_END.finditer(masked)), len(text)):
        if re.search(r"\w", sentence := text[start:end].strip()):
            yield sentence
        start = end


def _main_value(sentence: str, found: list[Value]) -> str | None:
    """The value that a sentence is about: bold if any is, else the last that is not an aside."""

    def rank(index: int) -> tuple[bool, bool, bool, int]:
        before = sentence[: found[index].start]
        aside = _ASIDE.search(before[-60:]) or (index and _ruled_out(sentence, found[index]))
        is_name = found[index].delimited and len(found[index].text) == 1 and found[index].text.isalpha()
        return not is_name, before.count("**") % 2 == 1, not aside, index

    return _with_companions(sentence, found, max(range(len(found)), key=rank))


def _with_companions(sentence: str, found: list[Value], index: int) -> str | None:
    """The value at `index` together with any listed beside it; None if the sentence rules it out."""

    def joined(left: int) -> bool:
        return 0 <= left < len(found) - 1 and bool(
            _AND.fullmatch(sentence, found[left].end, found[left + 1].start)
        )

    first = last = index
    while joined(first - 1):
        first -= 1
    while joined(last):
        last += 1
    listed = sentence[found[first].start : found[last].end]
    if _ruled_out(sentence, found[first]) or (last > first and " or " in listed and "=" not in listed):
        return None
    if (
        last > first
        and " and " not in listed
        and " or " not in listed
        and last - first == 1
        and first < index
    ):
        first = last = index  # "In 2020, 15 were sold."
    return ", ".join(
        value.text if value.delimited else result(value.text) for value in found[first : last + 1]
    )


def _ruled_out(sentence: str, value: Value) -> bool:
    before = sentence[max(0, value.start - 40) : value.start]
    return bool(
        NEGATION.search(before) or _BOUND.search(before) or re.search(r"(?:^\w+ than|between) $", before)
    )
