"""Whether two answers are the same: shapes are matched here, and formulas by value or by math-verify."""

import re
import time
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache

from . import limits, numeric, symbolic, units
from .notation import normalize, squeeze, words
from .numerals import THOUSANDS, decimal, rational
from .structure import Answer, Choice, Numeral, Ordered, Region, Relation, Scalar, Several, Word, read

# Digits in groups of three, unless they are all that a pair of brackets holds.
_GROUPED = re.compile(rf"([(\[]-?[1-9]\d{{0,2}}(?:,[1-9]\d\d)+[)\]])|(?<![\d.])(?<!\d,){THOUSANDS}(?!,?\d)")
_FUNCTION_OF = re.compile(r"(\w)\(([a-z])\)")
_LOG = re.compile(r"\\log(?! ?_)")
_RATIO = re.compile(r"([\d.]+) ?: ?([\d.]+)")
# Commands that the numeric evaluator leaves to math-verify. A formula with any other is not a value.
_SYMBOLIC = re.compile(
    r"\\(?:sum|prod|int|lim|gcd|lcm|max|min|det|begin|mod|bmod|arc|Gamma|cap|setminus|text\{(?:lcm|gcd))"
)
_UPPER_BOUND = re.compile(r"\\(?:sum|prod) ?_\{[^{}]*\} ?\^(\{(?!\\infty)(?:[^{}]|\{[^{}]*\})*\})")


def math_equal(
    prediction: str | None, gold: str, *, tolerance: float | None = None, unit: str | None = None
) -> bool:
    """Whether `prediction` is the answer `gold`, however either is written.

    Numbers must agree exactly unless `tolerance` allows an absolute difference. `unit` is the gold's
    unit, which the prediction may give or omit. A pair that hits a limit is unequal: see `timeouts`.
    """
    if prediction is None:
        return False
    verdict = _verdict(prediction.strip(), str(gold).strip(), tolerance or 0, unit or "")
    if isinstance(verdict, str):
        limits.record(prediction, gold, verdict)
    return verdict is True


def group_answers(answers: Sequence[str | None]) -> list[int | None]:
    """For each answer, the index of the earliest answer equal to it; None where there is no answer.

    Only the first of each group is compared, so an index always points at an answer that points at itself.
    """
    leaders: list[tuple[int, str]] = []
    group: dict[str | None, int | None] = {None: None}
    for index, answer in enumerate(answers):
        if answer is not None and answer not in group:
            group[answer] = next((i for i, leader in leaders if math_equal(answer, leader)), index)
            if group[answer] == index:
                leaders.append((index, answer))
    return [group[answer] for answer in answers]


@lru_cache(maxsize=65536)
def _verdict(prediction: str, gold: str, tolerance: float, unit: str) -> bool | str:
    """The verdict, or why there is none. Both are cached, since a looping trace repeats its runaway."""
    try:
        return _equal(prediction, gold, tolerance, unit)
    except limits.Runaway as cause:
        return str(cause)
    except RecursionError:
        return "nested too deeply"


def _equal(prediction: str, gold: str, tolerance: float, unit: str) -> bool:
    if prediction == gold:
        return bool(gold)
    allowed = Fraction(str(tolerance))
    if not unit and (x := decimal(prediction)) is not None and (y := decimal(gold)) is not None:
        return abs(x - y) <= allowed
    if max(len(prediction), len(gold)) > limits.MAX_LENGTH:
        raise limits.Runaway("an answer is too long")
    comparison = _Comparison(allowed)
    predictions, golds = _readings(prediction), _readings(gold)
    if unit:
        written = words(normalize(unit))
        name = units.unit_name(written)
        golds = tuple(Scalar(g.text, g.unit or name) if isinstance(g, Scalar) else g for g in golds)
        if prediction.endswith(written):  # here a bare "m" is known to be no variable
            predictions += _readings(prediction.removesuffix(written) + rf"\text{{{written}}}")
    return any(comparison.same(a, b) for a in predictions for b in golds)


@lru_cache(maxsize=16384)
def _readings(text: str) -> tuple[Answer, ...]:
    """What `text` may mean: `100,200` is one number or two."""
    if not (text := normalize(text)):
        return ()
    joined = _GROUPED.sub(lambda number: number[0] if number[1] else number[0].replace(",", ""), text)
    if joined == text or re.search(r"\d,0\d\d", text):
        return (read(joined),)
    return read(joined), read(text)


class _Comparison:
    """One call of `math_equal`: its tolerance, and the time that it has left."""

    def __init__(self, tolerance: Fraction) -> None:
        self.tolerance = tolerance
        # This thread's own time, so that a busy machine or a wait for the worker to start costs nothing.
        self.deadline = time.thread_time() + limits.SECONDS

    def seconds_left(self) -> float:
        if (left := self.deadline - time.thread_time()) <= 0:
            raise limits.Runaway("out of time")
        return left

    def same(self, a: Answer, b: Answer) -> bool:
        if a == b:
            return True
        self.seconds_left()
        verdict = self.by_shape(a, b)
        return bool(self.by_shape(b, a) if verdict is None else verdict)

    def by_shape(self, a: Answer, b: Answer) -> bool | None:
        """None where there is no rule for this order of the two shapes."""
        match a, b:
            case Scalar(), Scalar():
                return self.quantities(a, b)
            case Relation(), Relation():
                return self.relations(a, b)
            case Several(), Several():
                return self.in_any_order(a.items, b.items)
            case Ordered(), Ordered():
                same_ends = a.brackets == b.brackets or len(a.items) > 2
                transposed = {a.layout, b.layout} == {"row", "column"}
                return same_ends and not transposed and self.in_order(a.items, b.items)
            case Region(), Region():
                return self.in_order(_intervals(a), _intervals(b))
            case Choice(), Choice():
                return a.letter == b.letter
            case Choice(value=None), Scalar():
                return a.letter == b.text.upper()
            case (Choice(value=value) | Relation(value=value), _) if value is not None:
                return self.same(value, b)
            case Several(items=[only]), _:
                return self.same(only, b)
            case Several(items=[]), Word():
                return bool(re.fullmatch(r"none|empty set|no (?:real )?solutions?", b.text))
            case Several(braces=False), Ordered(brackets="()"):
                return self.in_order(_by_name(a.items), b.items)
            case Region(), Ordered():
                return self.in_order(_intervals(a), [b])
            case Region(), Several(braces=False) if all(isinstance(item, Ordered) for item in b.items):
                return self.in_any_order(_intervals(a), b.items)  # "(0, 9) or (9, 36)"
            case Numeral(), Scalar():
                return a.digits == squeeze(b.text).lstrip("0")
            case Word(), Scalar():
                return a.text == b.text.lower()
        return None

    def in_order(self, a: Sequence[Answer], b: Sequence[Answer]) -> bool:
        return len(a) == len(b) and all(map(self.same, a, b))

    def in_any_order(self, a: Sequence[Answer], b: Sequence[Answer]) -> bool:
        if len(a) != len(b):
            return False
        shared = _names(a) & _names(b)
        left = list(b)
        for item in a:
            # x = 1, y = 2 is not x = 2, y = 1.
            fits = (x for x in left if len(_names([item, x]) & shared) < 2 and self.same(item, x))
            if (partner := next(fits, None)) is None:
                return False
            left.remove(partner)
        return True

    def relations(self, a: Relation, b: Relation) -> bool:
        if squeeze(a.text) == squeeze(b.text):
            return True
        different_axes = a.name != b.name and {a.name, b.name} <= {"x", "y", "z"}
        if a.value is None or b.value is None or different_axes:
            return self.ask(a.text, b.text)
        mine, theirs = _FUNCTION_OF.fullmatch(a.name), _FUNCTION_OF.fullmatch(b.name)
        if mine and theirs and isinstance(a.value, Scalar):  # f(n) = n is f(x) = x
            renamed = re.sub(
                r"\\[a-zA-Z]+|[a-z]", lambda m: theirs[2] if m[0] == mine[2] else m[0], a.value.text
            )
            return self.same(Scalar(renamed), b.value)
        if self.same(a.value, b.value):
            return True
        return a.name != b.name and bool(re.search("[-+]", a.name + b.name)) and self.ask(a.text, b.text)

    def quantities(self, a: Scalar, b: Scalar) -> bool:
        if not units.compatible(a.unit, b.unit):
            return False
        if self.formulas(a.text, b.text):
            return True
        for one, other in (a, b), (b, a):
            if one.unit == units.PERCENT and not other.unit:
                return self.formulas(rf"\frac{{{one.text}}}{{100}}", other.text)
            if one.unit == units.DEGREE and not other.unit and r"\pi" in other.text:
                return self.formulas(rf"({one.text})^\circ", other.text)
            if (ratio := _RATIO.fullmatch(one.text)) and ":" not in other.text:
                return self.formulas(f"{ratio[1]}/{ratio[2]}", other.text)
        return False

    def formulas(self, a: str, b: str) -> bool:
        if squeeze(words(a)) == squeeze(words(b)):
            return True
        x, y = rational(a), rational(b)
        if x is not None and y is not None:
            return abs(x - y) <= self.tolerance
        a, b = (text if value is None else str(value) for text, value in ((a, x), (b, y)))
        verdict = numeric.same_value(a, b, self.tolerance)
        if verdict is False and _LOG.search(a + " " + b):  # its base may be 10 as well as e
            return self.formulas(*(_LOG.sub(r"\\log_{10}", text) for text in (a, b)))
        if verdict is not None:
            return verdict
        return all(numeric.evaluate(text) or _SYMBOLIC.search(text) for text in (a, b)) and self.ask(a, b)

    def ask(self, a: str, b: str) -> bool:
        for text in a, b:
            _refuse_runaway(text)
        verdict, seconds = symbolic.verify(a, b, self.seconds_left())
        self.deadline -= seconds
        return verdict


def _refuse_runaway(text: str) -> None:
    """Raise `Runaway` for a part that is plainly too large, without waiting for math-verify to start."""
    for part in re.split(rf"[=<>,&]|{_SYMBOLIC.pattern}", text):
        numeric.evaluate(part)
    for bound in _UPPER_BOUND.findall(text):
        if (numeric.real_value(bound) or 0) > limits.MAX_TERMS:
            raise limits.Runaway("a sum or product has too many terms")


def _intervals(region: Region) -> list[Answer]:
    return [Ordered((read(span.low), read(span.high)), span.brackets) for span in region.spans]


def _by_name(answers: Sequence[Answer]) -> Sequence[Answer]:
    """`y = 2, x = 1` in the order of a tuple."""
    named = {answer.name: answer for answer in answers if isinstance(answer, Relation)}
    return [named[name] for name in sorted(named)] if len(named) == len(answers) else answers


def _names(answers: Sequence[Answer]) -> set[str]:
    return {answer.name for answer in answers if isinstance(answer, Relation)}
