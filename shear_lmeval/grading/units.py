"""Separate a quantity from its unit."""

import re

from .notation import words

DEGREE, PERCENT = "degree", "%"

# Units that contradict each other: `5 cm` is not `5 m`. Any other word is only a label.
_SPELLINGS = {
    DEGREE: r"deg|degrees?",
    PERCENT: r"%|per ?cent",
    "radian": r"rad|radians?",
    "mm": r"mm|millimet(?:er|re)s?",
    "cm": r"cm|centimet(?:er|re)s?",
    "m": r"(?<![ap]\.)m|met(?:er|re)s?",
    "km": r"km|kilomet(?:er|re)s?",
    "inch": r"in|inch(?:es)?",
    "foot": r"ft|f[oe]{2}t",
    "yard": r"yds?|yards?",
    "mile": r"mi|miles?",
    "mile hour": r"mph",
    "km hour": r"kph|kmh",
    "second": r"s|secs?|seconds?",
    "minute": r"mins?|minutes?",
    "hour": r"h|hrs?|hours?",
    "day": r"days?",
    "week": r"weeks?",
    "month": r"months?",
    "year": r"yrs?|years?",
    "mg": r"mg|milligrams?",
    "g": r"g|grams?",
    "kg": r"kg|kilograms?",
    "pound": r"lbs?|pounds?",
    "ounce": r"oz|ounces?",
    "ml": r"ml|millilit(?:er|re)s?",
    "litre": r"l|lit(?:er|re)s?",
    "cent": r"cents?",
    "dollar": r"usd|dollars?",
    "am": r"a\.?m\.?",
    "pm": r"p\.?m\.?",
}
_UNITS = {name: re.compile(rf"(?<![a-z])(?:{forms})(?![a-z])") for name, forms in _SPELLINGS.items()}
SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}

# Without \text, a lone letter is a variable, so only longer units and real words count.
_KNOWN = "|".join(_SPELLINGS.values())
_BARE = rf"(?:(?=[a-z][a-z./])(?:{_KNOWN})|sq|(?=[a-z]*[aeiou])[a-z]{{4,}})(?![a-z])"
_SIGN = r"[¢Ω\u3040-\u9fff]"  # and Chinese or Japanese words
_SUFFIX = re.compile(
    rf"(?:\^\\circ(?: ?[CF]\b)?|%|\\text\{{[^{{}}\d]*\}}|(?<![a-zA-Z\\]){_BARE}|(?<!{_SIGN}){_SIGN})"
    r"(?:\\text\{[^{}\d]*\}|\^\{-?[123]\}|\\cdot|[a-zA-Z ./]|[^\x00-\x7f])*+$"
)
_CHANGES_THE_VALUE = re.compile(
    r"\b(?:or|not|no|least|most|more|less|plus|minus|maybe|factorial|half|halves|thirds?|dozen|root"
    r"|tenths?|hundredths?|thousandths?|if|unless|impossible|and (?:above|below|up|over|beyond)"
    r"|times +[b-z])\b|^(?:squared|cubed)|[万亿]"
)


def split_unit(text: str) -> tuple[str, str]:
    r"""`3 \text{ million km}` gives `(3)\cdot 10^{6}` and `km`. An unknown unit comes back empty."""
    suffix = _SUFFIX.search(text)
    if suffix is None or not (value := text[: suffix.start()].strip()) or value[-1] in "+-/_^{(":
        return text, ""
    label = words(suffix[0]).lower()
    if _CHANGES_THE_VALUE.search(label) or re.search(r"\\(?:sin|cos|tan|cot|sec|csc)[^a-z]*$", value):
        return text, ""
    if zeros := sum(SCALES.get(word, 0) for word in label.split()):
        value = rf"({value})\cdot 10^{{{zeros}}}"
    return value, unit_name(label)


def unit_name(label: str) -> str:
    """The known units in `label`, in one spelling. Powers are ignored, since people drop them."""
    label = re.sub(r"\bin (?=[a-z])", "", label.lower()).replace(r"^\circ", " degree ")
    return " ".join(sorted({n for name, form in _UNITS.items() if form.search(label) for n in name.split()}))


def compatible(a: str, b: str) -> bool:
    """Whether one unit is the other or a shortening of it: `km` may stand for `km/h`."""
    mine, theirs = set(a.split()), set(b.split())
    return mine <= theirs or theirs <= mine
