"""Each benchmark as a list of problems, in its source's order."""

import hashlib
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from shear_lmeval.data.hub import load_split
from shear_lmeval.data.problems import Problem, read_problems

MATH_SUBJECTS = (
    "algebra",
    "counting_and_probability",
    "geometry",
    "intermediate_algebra",
    "number_theory",
    "prealgebra",
    "precalculus",
)
LETTERS = "ABCD"


@dataclass(frozen=True)
class OlympiadProblem(Problem):
    unit: str | None
    tolerance: float | None  # absolute


def aime24() -> list[Problem]:
    rows = load_split("Maxwell-Jia/AIME_2024", None, "train")
    return [Problem(row["Problem"], str(row["Answer"])) for row in rows]


def aime25() -> list[Problem]:
    return [Problem(row["problem"], str(row["answer"])) for row in load_split("math-ai/aime25", None, "test")]


def amc23() -> list[Problem]:
    rows = load_split("zwhe99/amc23", None, "test")
    return [Problem(row["question"], str(row["answer"]).removesuffix(".0")) for row in rows]


def gsm8k(split: str = "test") -> list[Problem]:
    rows = load_split("openai/gsm8k", "main", split)
    return [
        Problem(row["question"], row["answer"].split("####")[-1].strip().replace(",", "")) for row in rows
    ]


def math500() -> list[Problem]:
    return [
        Problem(row["problem"], row["answer"]) for row in load_split("HuggingFaceH4/MATH-500", None, "test")
    ]


def math_train() -> list[Problem]:
    """MATH's training split, less the rows whose solution boxes nothing. Disjoint from MATH-500."""
    from shear_lmeval.grading import last_boxed

    return [
        Problem(row["problem"], answer)
        for subject in MATH_SUBJECTS
        for row in load_split("EleutherAI/hendrycks_math", subject, "train")
        if (answer := (last_boxed(row["solution"]) or "").strip())
    ]


def olympiad() -> list[OlympiadProblem]:
    rows = load_split("Hothan/OlympiadBench", "OE_TO_maths_en_COMP", "train")
    return [
        OlympiadProblem(
            row["question"],
            row["final_answer"][0],
            row["unit"],
            float(row["error"]) if row["error"] else None,
        )
        for row in rows.select_columns(
            ["question", "final_answer", "unit", "error"]
        )  # images would need Pillow
    ]


def gpqa_diamond() -> list[Problem]:
    """The right letters are dealt in turn down the questions' hash order, so each is right equally often."""
    rows = list(load_split("Idavidrein/gpqa", "gpqa_diamond", "train"))
    seeds = [hashlib.sha256(row["Question"].strip().encode()).digest() for row in rows]
    turns = {seed: turn for turn, seed in enumerate(sorted(seeds))}
    problems = []
    for row, seed in zip(rows, seeds, strict=True):
        choices = [row[f"Incorrect Answer {number}"] for number in (1, 2, 3)]
        random.Random(seed).shuffle(choices)
        right = turns[seed] % len(LETTERS)
        choices.insert(right, row["Correct Answer"])
        listed = "\n".join(
            f"{letter}. {str(text).strip()}" for letter, text in zip(LETTERS, choices, strict=True)
        )
        question = f"{row['Question'].strip()}\n\n{listed}\n\nAnswer with the letter of the correct choice."
        problems.append(Problem(question, LETTERS[right]))
    return problems


def demo() -> list[Problem]:
    return read_problems(Path(__file__).with_name("demo.jsonl"))


BENCHMARKS: dict[str, Callable[[], Sequence[Problem]]] = {
    load.__name__: load for load in (aime24, aime25, amc23, gsm8k, math500, olympiad, gpqa_diamond, demo)
}
