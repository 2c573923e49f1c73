"""The process that runs math-verify. One JSON line in, one out; it ends when its input closes.

It enforces its own limits, so it stops even if the parent was killed while it was busy.
"""

import _thread
import contextlib
import faulthandler
import json
import os
import re
import signal
import sys
import threading
import time
from functools import lru_cache
from typing import Any

from . import limits

_START_SECONDS = 120


@lru_cache(maxsize=1024)
def _parse(text: str) -> Any:
    # math-verify's `parse` would fall back on a fragment of what it cannot read, and lower-case R to r.
    from latex2sympy2_extended.latex2sympy2 import ConversionConfig, latex2sympy
    from math_verify.grader import should_treat_as_complex
    from sympy import Float, I, Rational

    parsed = latex2sympy(
        text,
        is_real=not should_treat_as_complex(text),
        normalization_config=None,
        conversion_config=ConversionConfig(lowercase_symbols=False),
    )
    exact = {number: Rational(str(number)) for number in parsed.atoms(Float)}
    if not re.search(r"\\sum|\\prod", text):
        exact |= {symbol: I for symbol in parsed.free_symbols if str(symbol) == "i"}
    return parsed.xreplace(exact)


def equivalent(prediction: str, gold: str) -> bool:
    from math_verify import verify
    from sympy import Expr

    try:
        a, b = _parse(prediction), _parse(gold)
        if isinstance(a, Expr) and isinstance(b, Expr):
            a, b = a.doit(), b.doit()
            if (zero := (a - b).is_zero) is not None:  # math-verify takes any tiny difference for none
                return zero
        return verify(b, a, timeout_seconds=None, raise_on_error=True)
    except (MemoryError, OverflowError, RecursionError):
        raise
    except Exception:  # not mathematics; the parser raises plain `Exception`
        return False


def _answer(prediction: str, gold: str, seconds: float) -> tuple[bool, float] | str:
    # An interrupt keeps this process for the next pair. One long multiplication ignores it, and
    # faulthandler's watchdog, which needs no interpreter lock, then ends the process.
    faulthandler.dump_traceback_later(seconds + limits.GRACE, exit=True)
    alarm = threading.Timer(seconds, _thread.interrupt_main)
    start = time.monotonic()
    try:
        alarm.start()
        try:
            return equivalent(prediction, gold), time.monotonic() - start
        finally:
            alarm.cancel()
            alarm.join()
    except KeyboardInterrupt:
        return "out of time"
    except (MemoryError, OverflowError, RecursionError):
        return "out of memory"
    finally:
        faulthandler.cancel_dump_traceback_later()


def _limit_memory() -> None:
    with contextlib.suppress(ImportError, ValueError, OSError):  # Windows and macOS have only the time limit
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (limits.MEMORY, limits.MEMORY))


def main() -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    sys.stdout = sys.stderr
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    faulthandler.dump_traceback_later(_START_SECONDS, exit=True)
    try:
        _parse("1")
    except Exception as error:
        print(repr(error), file=replies)
        return
    equivalent(r"2y=\frac{|x|}{2}+\sqrt{2}\sin(x)^{2}", "y=x")  # lazy imports must not use up a pair's time
    faulthandler.cancel_dump_traceback_later()
    _limit_memory()
    print("ready", file=replies)
    for line in sys.stdin:
        print(json.dumps(_answer(*json.loads(line))), file=replies)


if __name__ == "__main__":
    main()
