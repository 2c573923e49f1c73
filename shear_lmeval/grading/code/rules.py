"""LiveCodeBench's rules for finding the code in a response and for comparing outputs."""

import json
from decimal import Decimal, InvalidOperation


def extract_code(text: str) -> str | None:
    """What lies between the last two lines that hold a fence."""
    lines = text.split("\n")
    fences = [number for number, line in enumerate(lines) if "```" in line]
    code = "\n".join(lines[fences[-2] + 1 : fences[-1]]) if len(fences) >= 2 else ""
    return code if code.strip() else None


def same_output(printed: str, expected: str) -> bool:
    """Line by line, as text or as exact numbers. There is no tolerance."""
    printed, expected = printed.strip(), expected.strip()
    return printed == expected or (
        printed.count("\n") == expected.count("\n")
        and all(map(_same_line, printed.split("\n"), expected.split("\n")))
    )


def _same_line(printed: str, expected: str) -> bool:
    if printed.strip() == expected.strip():
        return True
    wanted = expected.split()
    given = printed.split(maxsplit=len(wanted))
    try:
        return len(given) == len(wanted) and all(
            Decimal(one) == Decimal(other) for one, other in zip(given, wanted, strict=True)
        )
    except InvalidOperation:
        return False


def same_value(returned: str, expected: str) -> bool:
    """Two JSON texts, by Python's `==`. Integers are read as decimals, which have no limit on digits."""
    try:
        return returned == expected or (
            json.loads(returned, parse_int=Decimal) == json.loads(expected, parse_int=Decimal)
        )
    except (ValueError, RecursionError):
        return False
