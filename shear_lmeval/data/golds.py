"""Recovers the answer that a user meant from the cell that holds it, or says why it cannot be known."""

import re
import unicodedata
from decimal import Decimal

from shear_lmeval.errors import ShearError

_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
_THOUSANDS = r"[1-9]\d{0,2},\d{3}(,\d{3})*"
_SEPARATORS = "has a separator that can be read two ways. Write it like 1234.5, or a list like 1, 2"

# What spreadsheets make of an answer. JSON does none of this, so its strings are taken at their word.
_DAMAGED = {
    rf"\d+[-/. ]+{_MONTH}([-/. ]\d+)?|{_MONTH}-\d+|\d+(?P<by>[-/.])\d\d?(?P=by)\d+( [\d:]+)?": (
        "is a date, which is what spreadsheets turn fractions into. Type it again in a cell formatted as text"
    ),
    r"#(div/0!|name\?|value!|ref!|num!|n/a|#+)|n/a|nan|null|=.*": "is not a value. Type the answer itself",
    r"-?\d(\.\d{1,5})?e\+(1[1-9]|[2-9]\d)": "may have been rounded by a spreadsheet. Write all its digits",
    r"\(\d[\d.]*\)|\([\d,]+\.\d+\)|\d[\d.,]*-": "looks like an accountant's negative. Put a minus sign first",
    rf"-?(?!{_THOUSANDS}$)\d+(\.\d{{3}})*,\d+%?|-?\d+(\.\d{{3}}){{2,}}": _SEPARATORS,
}
# Semicolons part the cells where the comma is the decimal mark, so 1,234 and 1.234 are both in doubt.
_IN_DOUBT = {r"-?[1-9]\d{0,2}[.,]\d{3}": _SEPARATORS}


def gold_answer(cell: str, delimiter: str | None, where: str) -> str:
    """`delimiter` is the CSV file's, or None for JSON."""
    if "\\boxed" in cell:
        from shear_lmeval.grading import last_boxed

        cell = last_boxed(cell) or ""
    elif worked := re.fullmatch(r"(.*\s)?#### *([^#\s].*)", cell, re.DOTALL):  # GSM8K's layout
        cell = worked[2]
    if not (cell := cell.strip()):
        raise ShearError(f"{where}: the answer's box is empty. Fill it in or remove the row.")

    # Only decimal digits are folded: NFKC would also turn 2² into 22.
    plain = re.sub(r"\d", lambda digit: str(unicodedata.digit(digit[0])), cell).replace("\N{MINUS SIGN}", "-")
    if re.fullmatch(r"-?[1-9]\d{0,2}([ '’]\d{3})+([.,]\d+)?", plain):
        plain = re.sub("[ '’]", "", plain)
    doubts = {} if delimiter is None else _DAMAGED | (_IN_DOUBT if delimiter == ";" else {})
    for pattern, trouble in doubts.items():
        if re.fullmatch(pattern, plain, re.IGNORECASE):
            raise ShearError(
                f"{where}: the answer {cell!r} {trouble}; or put it in $...$ to keep it as it is."
            )
    if re.fullmatch(r"-?\d+(\.\d+)?(E[-+]?\d{1,3}|e[-+]\d{2,3})", plain):  # not 2e+1, which may be Euler's e
        return f"{Decimal(plain).normalize():f}"
    return plain
