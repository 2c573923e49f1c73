"""Tasks whose response ends in one answer: the maths sets, GPQA and a user's own file."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from statistics import fmean
from typing import Any

from lm_eval.tasks.aime.utils import process_results as stock_aime_results

from shear_lmeval import grading
from shear_lmeval.data.benchmarks import BENCHMARKS
from shear_lmeval.data.hub import load_split
from shear_lmeval.data.problems import Problem, read_problems, user_turn
from shear_lmeval.errors import ShearError
from shear_lmeval.harness.tasks.base import Doc, ShearTask
from shear_lmeval.harness.tasks.scoring import Grade, Sample, majority_is_correct
from shear_lmeval.response import Response, Vote


class AnswerTask(ShearTask):
    """Asks the benchmark that `dataset_name` names, as the papers do."""

    headline = "math_equal"
    votable = True

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__({"doc_to_text": user_turn("{{problem}}"), "doc_to_target": "answer", **config})

    def problems(self) -> Sequence[Problem]:
        return BENCHMARKS[self.config.dataset_name]()

    def load_docs(self) -> list[Doc]:
        return [asdict(problem) for problem in self.problems()]

    def grade(self, docs: list[Doc], samples: list[list[Sample]]) -> list[list[Grade]]:
        return [[self.grade_one(doc, one) for one in group] for doc, group in zip(docs, samples, strict=True)]

    def grade_one(self, doc: Doc, sample: Sample) -> Grade:
        before = grading.timeouts()
        answer = grading.extract_answer(
            sample.text, prompt=sample.prompt, cut_off=sample.cut_off, think_end=sample.think_end
        )
        correct = self.is_correct(doc, answer)
        return Grade(sample, answer, correct, timeouts=grading.timeouts() - before)

    def is_correct(self, doc: Doc, answer: str | None) -> bool:
        return answer is not None and grading.math_equal(
            answer, str(self.doc_to_target(doc)), tolerance=doc.get("tolerance"), unit=doc.get("unit")
        )

    def columns(self, doc: Doc, grades: list[Grade]) -> dict[str, float]:
        columns = super().columns(doc, grades)
        before = grading.timeouts()
        if len(grades) > 1:
            groups = grading.group_answers([grade.answer for grade in grades])
            columns[f"maj@{len(grades)}"] = float(majority_is_correct(grades, groups))
        if votes := [record.vote for grade in grades if (record := grade.sample.record) and record.vote]:
            columns |= self._vote_columns(doc, grades[0].sample, votes)
        columns["timeouts"] += grading.timeouts() - before
        return columns

    def _vote_columns(self, doc: Doc, like: Sample, votes: list[Vote]) -> dict[str, float]:
        """The headline is the mode's accuracy. `last_answer` is the score without the vote."""
        firsts = [
            replace(like, response=Response.of(v.first.text, v.first), cut_off=v.first.cut_off) for v in votes
        ]
        return {
            "last_answer": fmean(self.grade_one(doc, first).correct for first in firsts),
            "total_tokens": fmean(vote.total_tokens for vote in votes),
            "completions": fmean(len(vote.answers) for vote in votes),
        }


class CustomTask(AnswerTask):
    def problems(self) -> Sequence[Problem]:
        path = self.config.metadata.get("data")
        if not path:
            raise ShearError(f"{self.config.task} needs a JSONL or CSV file: add --metadata data=FILE.")
        return read_problems(str(path))


class StockAimeTask(AnswerTask):
    """The harness's own AIME task, with its rows, requests and `exact_match`, plus our columns."""

    stock_protocol = True

    def load_docs(self) -> list[Doc]:
        return load_split(self.config.dataset_path, None, self.config.test_split).to_list()

    def columns(self, doc: Doc, grades: list[Grade]) -> dict[str, float]:
        matches = [stock_aime_results(doc, [grade.sample.response])["exact_match"] for grade in grades]
        return {"exact_match": fmean(matches), **super().columns(doc, grades)}
