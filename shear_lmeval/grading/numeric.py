"""Evaluate school formulas to 100 digits, in bounded time.

This settles most pairs without sympy, and settles them by their values, where math-verify rounds
to a fixed number of decimal places. What it cannot read or tell apart is left to math-verify.
"""

import contextlib
import random
import re
import threading
from dataclasses import dataclass
from fractions import Fraction
from functools import cache, lru_cache
from typing import Any

from .limits import MAX_BITS, Runaway
from .notation import FUNCTIONS

_BITS = 340  # working precision
_NOISE_BITS = 240  # a difference this far below the largest value met may be rounding error
_SAFE_BITS = 64  # if every value met is within 2**±this, so small a difference means equality
_MAX_ARGUMENT = 10**9  # of a power, a factorial or a function other than a logarithm
_POINTS, _SMALL_POINTS = 32, 24  # values tried for the variables
_ENOUGH_POINTS = 8  # at which two formulas must agree, with none against

_GREEK = "alpha|beta|gamma|delta|theta|lambda|mu|rho|sigma|tau|phi|varphi|omega|epsilon|ell"
_VARIABLE = re.compile(rf"(?:[a-zA-Z]|\\(?:{_GREEK})(?![a-zA-Z]))(?: ?_\{{[^{{}}]*\}})?'*")
_TOKEN = re.compile(rf"\d+\.?\d*|\.\d+|{_VARIABLE.pattern}|\^\\circ|\\[a-zA-Z]+|!!|\S", re.ASCII)
_FUNCTION = re.compile(rf"\\(?:{FUNCTIONS})")
_GROUPS = {"(": ")", "{": "}", "[": "]", r"\lfloor": r"\rfloor", r"\lceil": r"\rceil"}
_ENDS_A_PRODUCT = {"", "+", "-", "*", "/", r"\cdot", *_GROUPS.values()}
_lock = threading.Lock()  # mpmath's functions change their context's precision while they run


class _Unreadable(Exception):
    pass


@dataclass(frozen=True)
class Value:
    number: Any  # mpmath's mpf or mpc
    largest: int  # binary exponents of the values met on the way
    smallest: int
    variables: frozenset[str]
    in_domain: bool  # it met no root or logarithm of a negative number


@cache
def _context() -> Any:
    import mpmath

    context = mpmath.MPContext()
    context.prec = _BITS
    return context


@lru_cache(maxsize=4096)
def _sample(name: str, point: int) -> Any:
    """A variable's value: whole for the letters that count things, and at times negative for the rest."""
    draw = random.Random(f"{name} {point}")
    # Small values keep powers exact; large ones show where floors and absolute values part ways.
    size = 7 + point if point < _SMALL_POINTS else 41 * (point - _SMALL_POINTS + 1) ** 2
    if name == "n":
        return _context().mpf(size)
    if name[0] in "kmnKMN":
        return _context().mpf(draw.randint(2, size))  # below n, so that (n - k)! is defined
    sign = draw.choice((-1, 1)) if point % 2 else 1
    return _context().mpf(sign * draw.uniform(0.1, size - 6))


class _Evaluator:
    """Recursive descent over the tokens of one formula, from sums down to atoms."""

    def __init__(self, text: str, point: int) -> None:
        self.tokens = _TOKEN.findall(text)[::-1]
        self.point = point
        self.mp = _context()
        self.sizes = [0]
        self.variables: set[str] = set()
        self.has_i = "i" in self.tokens
        self.in_domain = True
        self.open_bars = 0

    def run(self) -> Value:
        number = self.sum()
        if self.tokens:
            raise _Unreadable
        return Value(number, max(self.sizes), min(self.sizes), frozenset(self.variables), self.in_domain)

    def peek(self) -> str:
        return self.tokens[-1] if self.tokens else ""

    def take(self, *options: str) -> str:
        return self.tokens.pop() if self.peek() in options else ""

    def expect(self, token: str) -> None:
        if not self.take(token):
            raise _Unreadable

    def met(self, number: Any) -> Any:
        if not self.mp.isfinite(number):
            raise _Unreadable
        if number.imag and not self.has_i:
            self.in_domain = False
        if number:
            self.sizes.append(self.mp.mag(number))
            if abs(self.sizes[-1]) > MAX_BITS:
                raise Runaway("a value is too large to hold")
        return number

    def modest(self, number: Any) -> Any:
        if abs(number) > _MAX_ARGUMENT:
            raise Runaway("a value is too large to hold")
        return number

    def sum(self) -> Any:
        total = self.product()
        while self.peek() in ("+", "-"):
            total += self.product()
        return total

    def product(self) -> Any:
        total = self.signed()
        while operator := self.take("*", "/", r"\cdot"):
            total = self.met(total / self.signed(alone=True) if operator == "/" else total * self.signed())
            total = self.adjacent(total)
        return total

    def signed(self, alone: bool = False) -> Any:
        if sign := self.take("+", "-"):
            return self.signed(alone) * (-1 if sign == "-" else 1)
        return self.power() if alone else self.adjacent(self.power())

    def adjacent(self, total: Any, in_function: bool = False) -> Any:
        """Multiply by what follows with no sign between, as in `2 x y`."""
        while (token := self.peek()) not in _ENDS_A_PRODUCT:
            if (token == "|" and self.open_bars) or (in_function and _FUNCTION.fullmatch(token)):
                break
            total = self.met(total * self.power())
        return total

    def power(self) -> Any:
        base = self.atom()
        while suffix := self.take("^", "!", "!!", r"^\circ"):
            if suffix == "^":
                base = self.met(base ** self.modest(self.atom()))
            elif suffix == "!":
                base = self.met(self.mp.factorial(self.modest(base)))
            elif suffix == "!!":
                base = self.met(self.mp.fac2(self.modest(base)))
            else:
                base *= self.mp.pi / 180
        return base

    def atom(self) -> Any:
        token = self.tokens.pop() if self.tokens else ""
        if token.isascii() and token.replace(".", "").isdecimal():
            return self.literal(token)
        if token in _GROUPS:
            return self.group(token)
        if token == "|":
            self.open_bars += 1
            inside = self.sum()
            self.expect("|")
            self.open_bars -= 1
            return abs(inside)
        if token == r"\frac":
            return self.met(self.atom() / self.atom())
        if token == r"\binom":
            return self.met(self.mp.binomial(self.modest(self.atom()), self.modest(self.atom())))
        if token == r"\sqrt":
            index = self.atom() if self.peek() == "[" else self.mp.mpf(2)
            radicand, exponent = self.atom(), self.modest(1 / index)
            odd_root_of_negative = radicand.imag == 0 and radicand.real < 0 and index.real % 2 == 1
            return self.met(-((-radicand) ** exponent) if odd_root_of_negative else radicand**exponent)
        if token in (r"\pi", "e", "i"):
            return +{r"\pi": self.mp.pi, "e": self.mp.e, "i": self.mp.j}[token]
        if _FUNCTION.fullmatch(token):
            return self.function(token[1:])
        if _VARIABLE.fullmatch(token):
            self.variables.add(name := token.replace(" ", ""))
            return _sample(name, self.point)
        raise _Unreadable

    def literal(self, token: str) -> Any:
        if self.peek()[:1].isdigit() or self.peek()[:1] == ".":
            raise _Unreadable
        self.sizes.append(-3 * len(token.partition(".")[2]))
        number = self.met(self.mp.mpf(token))
        ahead = re.fullmatch(r"\\frac\{(\d+)\}\{(\d+)\}", "".join(self.tokens[:-8:-1]))
        if ahead and token.isdigit() and int(ahead[1]) < int(ahead[2]):
            number += self.atom()  # a mixed number
        return number

    def group(self, opener: str) -> Any:
        inside = self.sum()
        self.expect(_GROUPS[opener])
        if opener not in (r"\lfloor", r"\lceil"):
            return inside
        if abs(inside - self.mp.nint(inside)) < self.mp.ldexp(1, -_NOISE_BITS):
            return self.mp.nint(inside)
        return self.mp.floor(inside) if opener == r"\lfloor" else self.mp.ceil(inside)

    def function(self, name: str) -> Any:
        base = self.atom() if name == "log" and self.take("_") else None
        exponent = self.modest(self.atom()) if self.take("^") else 1
        if exponent == -1:
            name, exponent = "arc" + name, 1
        argument = self.atom() if self.peek() == "(" else self.adjacent(self.power(), in_function=True)
        if name in ("log", "ln"):
            result = self.mp.log(argument, base)
        elif _FUNCTION.fullmatch("\\" + name):
            result = getattr(self.mp, name.replace("arc", "a"))(self.modest(argument))
        else:
            raise _Unreadable
        return self.met(self.met(self.mp.chop(result, self.mp.ldexp(1, -_NOISE_BITS))) ** exponent)


@lru_cache(maxsize=16384)
def evaluate(text: str, point: int = 0) -> Value | None:
    """The value of a normalised formula at one choice of its variables; None if unreadable or undefined."""
    with _lock:
        try:
            return _Evaluator(text, point).run()
        except (_Unreadable, ArithmeticError, ValueError):
            return None


def real_value(text: str) -> float | None:
    """A real constant, roughly, for putting in order."""
    if text in (r"\infty", r"-\infty"):
        return float(text.replace(r"\infty", "inf"))
    value = evaluate(text)
    return None if value is None or value.variables or value.number.imag else float(value.number.real)


def same_value(a: str, b: str, tolerance: Fraction) -> bool | None:
    """Whether two formulas agree wherever they were tried; None if that cannot be told."""
    x, y = evaluate(a), evaluate(b)
    if x is None or y is None:
        return None
    if not (x.variables or y.variables):
        return _agree(x, y, tolerance)
    agreements = 0
    for point in range(_POINTS):
        with contextlib.suppress(Runaway):  # at this point only, as 2^{2^n} is
            x, y = evaluate(a, point), evaluate(b, point)
            if x is None or y is None or (x.variables and y.variables and not (x.in_domain and y.in_domain)):
                continue
            if (verdict := _agree(x, y, Fraction(0))) is False:
                return False
            agreements += bool(verdict)
    return agreements >= _ENOUGH_POINTS or None


def _agree(x: Value, y: Value, tolerance: Fraction) -> bool | None:
    largest, smallest = max(x.largest, y.largest), min(x.smallest, y.smallest)
    with _lock:
        gap = abs(x.number - y.number)
        if gap * tolerance.denominator < tolerance.numerator:
            return True
        if gap > _context().ldexp(1, largest - _NOISE_BITS):
            return False
    return max(largest, -smallest) <= _SAFE_BITS or None
