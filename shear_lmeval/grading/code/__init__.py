"""Run untrusted programs against tests, by LiveCodeBench's rules."""

from shear_lmeval.grading.code.process import Limits, Outcome
from shear_lmeval.grading.code.rules import extract_code
from shear_lmeval.grading.code.sandbox import Sandbox
from shear_lmeval.grading.code.selection import choose_sandbox
from shear_lmeval.grading.code.verdicts import Case, Problem, Verdict, judge, judge_all

__all__ = [
    "Case",
    "Limits",
    "Outcome",
    "Problem",
    "Sandbox",
    "Verdict",
    "choose_sandbox",
    "extract_code",
    "judge",
    "judge_all",
]
