"""From one problem's graded samples to its columns. The harness then averages them over problems."""

import json
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from shear_lmeval.response import Record

LOWER_IS_BETTER = ("no_answer", "timeouts", "tokens", "cut_off", "total_tokens", "completions")


@dataclass(frozen=True)
class Sample:
    """One response, with what a grader must know to find where its thinking ends."""

    response: str  # as the model returned it
    prompt: str = ""  # blank when the model has taken out the thinking that the prompt opened
    cut_off: bool | None = None  # None if only the text can tell
    think_end: str | None = None

    @property
    def record(self) -> Record | None:
        return getattr(self.response, "record", None)

    @property
    def text(self) -> str:
        """The text to grade: thinking included, wherever the model kept it."""
        return self.record.text if self.record else self.response


@dataclass
class Grade:
    """The verdict on a sample. It prints as JSON, which is how it reaches `filtered_resps` in the logs."""

    sample: Sample = field(repr=False)
    answer: str | None
    correct: bool
    timeouts: int = 0  # of the grader, not of a graded program
    details: dict[str, Any] = field(default_factory=dict)  # anything else to log

    def __str__(self) -> str:
        logged = {"answer": self.answer, "correct": self.correct, "timeouts": self.timeouts, **self.details}
        return json.dumps(logged, ensure_ascii=False)


def pass_at(k: int, correct: Sequence[bool]) -> float:
    """The chance that k of these samples, drawn without replacement, include a correct one."""
    return 1 - math.comb(len(correct) - sum(correct), k) / math.comb(len(correct), k)


def pass_columns(grades: Sequence[Grade]) -> dict[str, float]:
    """pass@2, pass@4 and so on, up to all the samples."""
    correct = [grade.correct for grade in grades]
    sizes = [k for k in range(2, len(grades) + 1) if k.bit_count() == 1 or k == len(grades)]
    return {f"pass@{k}": pass_at(k, correct) for k in sizes}


def majority_is_correct(grades: Sequence[Grade], groups: Sequence[int | None]) -> bool:
    """`groups` indexes each answer's earliest equal, or is None for no vote. The earliest wins a tie."""
    votes = Counter(group for group in groups if group is not None)
    return bool(votes) and grades[votes.most_common(1)[0][0]].correct


def explaining_columns(grades: Sequence[Grade]) -> dict[str, float]:
    columns = {
        "no_answer": fmean(grade.answer is None for grade in grades),
        "timeouts": sum(grade.timeouts for grade in grades),
    }
    records = [grade.sample.record for grade in grades if grade.sample.record]
    if len(records) == len(grades):
        columns["tokens"] = fmean(record.tokens for record in records)
        columns["cut_off"] = fmean(record.cut_off for record in records)
    return columns
