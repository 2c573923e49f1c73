"""Find values in running text: the answer that a sentence states, or the last thing it computes."""

import re
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

from .latex import split
from .notation import FUNCTIONS, normalize
from .numerals import NUMBER_WORDS, THOUSANDS, rational
from .units import SCALES

# Mathematics without delimiters: pieces that touch, or that have an operator between them.
_PIECE = (
    rf"(?:(?:\\?\$)?(?:{THOUSANDS}(?!\d)|\d{{1,3}}(?: \d\d0)++(?!\d)|\d++)(?:\.\d++)?|(?<![\w.])\.\d++"
    r"|\\text\{[^{}]{0,60}\}"
    rf"|\\[a-zA-Z]++|\\%|(?<![a-zA-Z'’])(?:sqrt|pi|{FUNCTIONS}|[a-zA-Z])(?![a-zA-Z'’])"
    r"|[(){}^_√π∞°%²³¼-¾]|!(?=[ ]?[-+*/=)])|(?<=\d):(?=\d))"
)
_OPERATOR = (
    r"(?: ?(?:[<>]=?|[-−+/×·÷=≈±≤≥]|\*(?!\*)|\\(?:times|cdot|div|pm)\b) ?[-−]?"
    r"|(?<=\d) (?=\d+/\d|sqrt|pi\b|[√π]|\\[a-z]))"
)
_VALUE = re.compile(
    r"\$\$(?P<a>[^$]{1,600}+)\$\$"
    r"|\\\[(?P<b>(?:[^\\]|\\[^\[\]]){1,600}+)\\\]"
    r"|\\\((?P<c>(?:[^\\]|\\[^()]){1,600}+)\\\)"
    # A price's dollar sign opens no formula: words follow it, or a digit follows the next one.
    r"|(?<!\\)\$(?![\d.,]++ +[a-zA-Z]{2})(?P<d>(?:[^$\\\n]|\\.){1,300}+)\$(?!\d)"
    r"|(?P<tuple>(?<!\w)[(\[][-−\d./√π∞ ]{1,20}+(?:,(?!\d{3}\b)[-−+\d./√π∞ ]{1,20}+){1,8}[)\]])"
    rf"|(?P<bare>(?:(?<![\w)])[-−±])?(?<![a-zA-Z]){_PIECE}(?:{_OPERATOR}?{_PIECE})*+"
    rf"(?: (?:{'|'.join(SCALES)})\b)?)",
)
_HAS_NUMBER = re.compile(r"\d|π|\\pi|∞|\\infty|[¼-¾]")
_CUE = re.compile(
    r"(?P<final>\b(?:final|correct(?:ed)?) )?\b(?:answers?|option|choice)\b[*_]*+"
    r"(?: (?:to|for) (?:the|this|your|part) [^.\n:]{1,50}?)?"
    r"(?: ?[:=]| (?:is|are|(?:should|must|would|will) be)\b:?|(?<=\*) *\n)"
    r"|^#+ (?:final )?answer *$|^####(?= *[-$]?[\d,.]+ *$)|答案(?:是|为|[:：])[:：]?",
    re.IGNORECASE | re.MULTILINE,
)
_FILLER = re.compile(
    r"(?:[\s*_:]|(?:therefore|thus|then|indeed|simply|just|clearly|exactly|option|choice)\b,?)*+",
    re.IGNORECASE,
)
_LETTER = re.compile(
    r"(?:\$|\\\(|\\text(?:bf)?\{)*+(?:\(([A-Ja-e])\)"
    r"|([B-H]|A(?! (?!is|because|since|and|or|as)[a-z]))(?![\w'’^]| ?[-+=/] ?[\d\\]))"
)
_OTHER_LETTER = re.compile(
    r"[*$)}]*+ ?(?:,|/|,? ?(?:or|and)(?: \w+)?) ?[*$(]*[A-J]\b(?! ?\)? ?(?:is|are|would)\b)"
)
_SENTENCE_END = re.compile(r"[.!?][*)]*+(?=\s|$)|[。\n]")
_AND = re.compile(r"[ *]*(?:,|,? ?(?:and|or))[ *]*")
_REFUSAL = re.compile(
    r"\b(?:unsure|unable|not sure|(?:can|could|do|did)(?: ?not|n?['’]t)"
    r" (?:know|solve|find|tell|determine|work|be (?:determined|solved|found))"
    r"|(?:not (?:have )?enough|insufficient) information to"
    r"|(?:not |im)possible to (?:know|solve|find|tell|determine))\b",
    re.IGNORECASE,
)
_HEDGE = re.compile(
    rf"{_REFUSAL.pattern}|\?\W{{0,3}}$"
    r"|\b(?:maybe|perhaps|possibly|might|(?:I|would|my|best) guess|somewhere|either|could be"
    r"|is one of|(?:is|lies|be) between)\b",
    re.IGNORECASE,
)
_REMARK = re.compile(
    r"(?i)(?:\w+ )?(?:(?:in)?correct|right|wrong|consistent|valid|same|below|follows|reasonable)\b"
)
_CHOSEN = re.compile(
    r"^\W*([A-H])\W*$|\b(?i:option|choice) \W*([A-H])\W* is (?:the )?correct"
    r"|\b(?:choose|select|pick|go with|is|to) (?:option |choice )?\**\(([A-H])\)\W*$"
)
NEGATION = re.compile(
    r"(?:\b(?:can)?not|n['’]t|\bnever|\brather than|\binstead of)(?: be| equal(?: to)?)?[\s*$\\(\[]*$"
)
_BOUND = re.compile(r"(?:(?:^|\bis |\bbe )(?:\w+ than|at least|at most)|between)[\s*]*$")
# "She earns $18 in 3 days": a number after these only qualifies another.
_ASIDE = re.compile(
    r"\b(?:(?<!results )(?<!resulting )in|after|for|over|per|each|every|with|from|at|on|among|across"
    r"|during|when|all|the|his|their|out of|to (?!be |about |get )[a-z]+) $"
)
# "There are 50 numbers whose digits add up to 16", "12 is the least multiple of 4": the answer leads.
_OPENING = r"\W*(?:(?:so|thus|therefore|hence|in total|this means(?: that)?),? )?"
_THERE_ARE = re.compile(
    rf"{_OPENING}there (?:is|are|were|will be) (?:exactly |only |a total of )?", re.IGNORECASE
)
_NEW_CLAUSE = re.compile(r"[,;] |\b(?:so|total|altogether|making|giving|leaving)\b")
_NAMES = "|".join(NUMBER_WORDS)
_IN_WORDS = re.compile(rf"{_OPENING}there are ({_NAMES}) |.* is ({_NAMES})\.$", re.IGNORECASE)
_LOOK_BACK = 3  # sentences from the end in which a closing statement may stand
_WINDOW = 2000  # characters in which to look for them


class Value(NamedTuple):
    start: int
    end: int
    text: str
    delimited: bool


class Statement(NamedTuple):
    answer: str | None  # None if it rules a value out or offers several
    hedged: bool = False
    final: bool = False  # it says "final answer", then the answer, and no more
    letter: bool = False

    @property
    def firm(self) -> str | None:
        return None if self.hedged else self.answer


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
    """Cut at the brackets that belong to the sentence, as in "(she has 5)"."""
    pieces, start, unclosed = [], 0, []
    for bracket in re.finditer("[(){}]", formula):
        if bracket[0] in "({":
            unclosed.append(bracket.start())
        elif unclosed:
            unclosed.pop()
        else:
            pieces.append(formula[start : bracket.start()])
            start = bracket.end()
    for end in (*unclosed, len(formula)):
        pieces.append(formula[start:end])
        start = end + 1
    return next(filter(_HAS_NUMBER.search, pieces)).rstrip(" -+*/^=")


def result(formula: str) -> str:
    """What a calculation comes to: its last right-hand side."""
    formula = re.sub(r"\\(?:begin|end)\{(?:align|equation|gather)\w*\*?\}|&(?= ?=)", "", formula)
    exact = split(split(formula, "(?<![<>])=")[-1], r"≈|\\approx")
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
    hedged = bool(_HEDGE.search(lead + re.split(r", (?!or\b)", sentence)[0]))
    if letter := _LETTER.match(rest):
        alone = not _OTHER_LETTER.match(rest, letter.end())
        return Statement((letter[1] or letter[2]).upper() if alone else None, hedged, letter=True)
    if re.search("(?i)option|choice", cue[0]) or _REMARK.match(sentence):
        return None
    found = list(values(sentence))
    if not found:
        word = re.fullmatch(r"((?!not\b)[^\W\d]+(?: [^\W\d]+)?)[\s.*]*", sentence)
        return Statement(NUMBER_WORDS.get(word[1].lower(), word[1]), hedged) if word else None
    if found[0].start > 0:  # a sentence of its own
        return Statement(_main_value(sentence, found), hedged)
    final = bool(cue["final"]) and len(found) == 1 and len(sentence[found[0].end :].split()) <= 1
    return Statement(_with_companions(sentence, found, 0), hedged, final)


def closing_value(text: str) -> str | None:
    """The value that the closing statement gives, for a response that names no answer."""
    for sentence in reversed(list(_sentences(text[-_WINDOW:]))[-_LOOK_BACK:]):
        found, letter = list(values(sentence)), _CHOSEN.search(sentence)
        if (_HEDGE if found or letter else _REFUSAL).search(sentence):
            return None
        if letter:
            return letter[letter.lastindex or 0]
        if found:
            return _main_value(sentence, found)
        if word := _IN_WORDS.match(sentence):
            return NUMBER_WORDS[(word[1] or word[2]).lower()]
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
    """The value that a sentence is about: a bold, leading or computed one, else the last that is no aside."""

    def rank(index: int) -> tuple[int, ...]:
        value = found[index]
        before, after = sentence[: value.start], sentence[value.end :]
        bold = before.count("**") % 2
        in_brackets = (
            before.count("(") > before.count(")") or sentence[value.start] == "(" and not value.delimited
        )
        adjective = re.match("st|nd|rd|th|-[a-z]{3}", after)  # "2nd", "3-digit"
        aside = adjective or _ASIDE.search(before[-30:]) or _ruled_out(sentence, value)
        posed = after.startswith((" is ", " are ", " has "))  # "the root of 2x = 6 is 3"
        computed = not posed and (before.endswith(("= ", "=")) or re.search(r"\d.*=", value.text))
        leads = index == 0 and _leads(sentence, found)
        return not value.text.isalpha(), bold, leads, not in_brackets, bool(computed), not aside, index

    return _with_companions(sentence, found, max(range(len(found)), key=rank))


def _leads(sentence: str, found: list[Value]) -> bool:
    """Whether the sentence opens with its answer, which the later values only describe."""
    before, first = sentence[: found[0].start], found[0]
    if _NEW_CLAUSE.search(sentence, first.end, found[-1].start):
        return False
    is_subject = sentence.startswith(" is the ", first.end) and re.fullmatch(_OPENING, before, re.IGNORECASE)
    return bool(is_subject or _THERE_ARE.fullmatch(before))


def _restates(a: Value, b: Value) -> bool:
    """Whether two values are one number, as in "3/4, or 75%"."""

    def number(value: Value) -> Fraction | None:
        text = normalize(result(value.text))
        amount = rational(text.removesuffix("%").strip())
        return amount / 100 if amount and text.endswith("%") else amount

    return number(a) is not None and number(a) == number(b)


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
    if " or " in listed and all(_restates(found[first], other) for other in found[first + 1 : last + 1]):
        last = first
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
    return bool(NEGATION.search(before) or _BOUND.search(before))
