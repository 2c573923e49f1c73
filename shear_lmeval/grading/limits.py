"""The limits on one comparison, and the count of comparisons that hit one."""

import logging
import threading

MAX_LENGTH = 2000  # characters in an answer
MAX_BITS = 200_000  # size of any value on the way to an answer; 10000! fits
MAX_TERMS = 10**6  # of a finite sum or product
SECONDS = 0.6  # then sympy is interrupted
GRACE = 0.2  # and this much later its process is ended
MEMORY = 1 << 30  # bytes for that process

_logger = logging.getLogger("shear_lmeval.grading")
_lock = threading.Lock()
_count = 0


class Runaway(Exception):
    """A comparison needs more time or memory than it may have."""


def record(prediction: str, gold: str, cause: str) -> None:
    global _count
    with _lock:
        _count += 1
    _logger.warning("Gave up comparing %.80r with %.80r (%s); counted as unequal.", prediction, gold, cause)


def timeouts() -> int:
    """How many comparisons in this process have hit a limit on time or memory. Each is also logged."""
    return _count
