"""Plain numbers, read exactly. This is the grader's fast path."""

import re
from fractions import Fraction

THOUSANDS = r"[1-9]\d{0,2}(?:,\d{3})+"

_DECIMAL = re.compile(rf"[-+]?(?:(?:{THOUSANDS}|\d{{1,600}})(?:\.\d{{0,600}})?|\.\d{{1,600}})", re.ASCII)
_FRACTION = re.compile(
    r"(-?) ?(?:(\d+) ?(?=[\\ ]) ?)?(?:\\frac\{(-?\d+)\}\{(\d+)\}|(\d+) ?/ ?(\d+))", re.ASCII
)
_REPEATING = re.compile(r"(-?)(\d*)\.(\d*) ?\\(?:overline|bar|dot) ?\{?(\d+)\}?", re.ASCII)
_NAMES = re.findall(
    r"\w+",
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen "
    "sixteen seventeen eighteen nineteen twenty",
)
NUMBER_WORDS = {name: str(value) for value, name in enumerate(_NAMES)}


def decimal(text: str) -> Fraction | None:
    """The value of an integer or a decimal, with or without thousands commas."""
    return Fraction(text.replace(",", "")) if len(text) < 1500 and _DECIMAL.fullmatch(text) else None


def rational(text: str) -> Fraction | None:
    """The value of a normalised decimal, fraction, mixed number or repeating decimal."""
    if (value := decimal(text)) is not None:
        return value
    if found := _FRACTION.fullmatch(text):
        sign, whole, *parts = found.groups()
        top, bottom = (int(part) for part in parts if part)
        if bottom == 0 or (whole and not 0 <= top < bottom):
            return None
        value = int(whole or 0) + Fraction(top, bottom)
    elif found := _REPEATING.fullmatch(text):
        sign, whole, fixed, period = found.groups()
        value = (int(f"0{whole}{fixed}") + Fraction(int(period), 10 ** len(period) - 1)) / 10 ** len(fixed)
    else:
        return None
    return -value if sign else value
