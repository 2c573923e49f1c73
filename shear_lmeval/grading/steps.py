"""The answer that a reasoning step holds so far, and whether it is right."""

from collections import deque
from collections.abc import Sequence

from . import prose
from .equality import math_equal
from .latex import boxes


def running_answer(step: str) -> str | None:
    """The last answer that the step states, else its last number or formula, else None."""
    box = next((box for box in reversed(boxes(step)) if box.content), None)
    stated = prose.last_statement(step[box.end :] if box else step)
    if stated and stated.answer:
        return stated.answer
    if box:
        return box.content
    # A lone name, as in "so $n$ is odd", is neither a number nor a formula.
    last = deque((value.text for value in prose.values(step) if not value.text.isalpha()), maxlen=1)
    return prose.result(last[0]) if last else None


def label_steps(steps: Sequence[str], gold: str) -> list[bool]:
    """For each step, whether its running answer is `gold`."""
    return [math_equal(running_answer(step), gold) for step in steps]
