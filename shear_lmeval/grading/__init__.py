"""Find a response's answer and compare it with the gold. Imports no torch, lm_eval or sympy."""

from .equality import group_answers, math_equal
from .extraction import extract_answer
from .latex import last_boxed
from .limits import timeouts
from .steps import label_steps, running_answer

__all__ = [
    "extract_answer",
    "group_answers",
    "label_steps",
    "last_boxed",
    "math_equal",
    "running_answer",
    "timeouts",
]
