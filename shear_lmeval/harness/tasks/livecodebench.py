"""LiveCodeBench: write a program, which must pass every test."""

import logging
from statistics import fmean
from typing import Any

from tqdm import tqdm

from shear_lmeval.data.livecodebench import DEFAULT_RELEASE, load_rows
from shear_lmeval.grading.code import Outcome, Verdict, choose_sandbox, extract_code, judge_all
from shear_lmeval.grading.thinking import after_thinking, thinks_aloud
from shear_lmeval.harness.tasks.base import Doc, ShearTask
from shear_lmeval.harness.tasks.scoring import Grade, Sample

logger = logging.getLogger(f"lm_eval.{__name__}")  # the harness shows only its own loggers

# The wording is LiveCodeBench's (Jain et al., MIT licence). Scores are comparable only if it stays as it is.
SYSTEM = (
    "You are an expert Python programmer. You will be given a question (problem specification) and will "
    "generate a correct Python program that matches the specification and passes all tests."
)
WITH_STARTER = (
    "You will use the following starter code to write the solution to the problem and enclose your code "
    "within delimiters."
)
WITH_STDIN = (
    "Read the inputs from stdin solve the problem and write the answer to stdout (do not directly test on "
    "the sample inputs). Enclose your code within delimiters as follows. Ensure that when the python program "
    "runs, it reads the inputs, runs the algorithm and writes output to STDOUT."
)


def user_turn(doc: Doc) -> str:
    return (
        f"### Question:\n{doc['question_content']}\n\n"
        f"### Format: {WITH_STARTER if doc['starter_code'] else WITH_STDIN}\n"
        f"```python\n{doc['starter_code'] or '# YOUR CODE HERE'}\n```\n\n"
        "### Answer: (use the provided format with backticks)\n\n"
    )


def final_code(sample: Sample) -> str | None:
    """The code that follows the thinking. A draft within the thinking does not count."""
    text = after_thinking(sample.text, sample.prompt, sample.think_end)
    if text is None:
        return None
    # With no marker at all, only its manner shows that a response stopped in mid-thought.
    in_doubt = len(text) == len(sample.text) and sample.cut_off is not False
    if in_doubt and thinks_aloud(text if sample.cut_off else text.rpartition("```")[2]):
        return None
    return extract_code(text)


class LiveCodeBenchTask(ShearTask):
    headline = "pass@1"

    def __init__(self, config: dict[str, Any]) -> None:
        self._sandbox = choose_sandbox(config.get("metadata", {}).get("sandbox", "on"))
        super().__init__(
            {"description": SYSTEM, "doc_to_text": user_turn, "doc_to_target": "question_id", **config}
        )
        self.config.metadata["sandboxed_by"] = str(self._sandbox)

    def load_docs(self) -> list[Doc]:
        metadata = self.config.metadata
        release = metadata.setdefault("release", DEFAULT_RELEASE)
        rows = load_rows(release, metadata.get("start_date"), metadata.get("end_date"))
        self._rows = {f"{row.path.name}:{row.line}": row for row in rows}
        return [row.doc | {"source": source} for source, row in self._rows.items()]

    def fewshot_context(self, doc: Doc, num_fewshot: int, *args: Any, **kwargs: Any) -> Any:
        """With no chat template, the harness would join the system message to the question with no gap."""
        context = super().fewshot_context(doc, num_fewshot, *args, **kwargs)
        return context.replace(f"{SYSTEM}###", f"{SYSTEM}\n\n###", 1) if isinstance(context, str) else context

    def build_all_requests(self, **kwargs: Any) -> None:
        super().build_all_requests(**kwargs)
        for request in tqdm(self.instances, desc="Checking tests", delay=2):
            self._rows[request.doc["source"]].problem()  # a damaged file must not cost the generated text

    def grade(self, docs: list[Doc], samples: list[list[Sample]]) -> list[list[Grade]]:
        codes = [[final_code(sample) for sample in group] for group in samples]
        jobs = [(self._rows[doc["source"]].problem, group) for doc, group in zip(docs, codes, strict=True)]
        verdicts = judge_all(tqdm(jobs, desc="Running tests", delay=2), self._sandbox)
        if failed := [one for group in verdicts for one in group if one.outcome is Outcome.SANDBOX_ERROR]:
            logger.error(
                f"{self.config.task}: the sandbox failed on {len(failed)} samples ({failed[0].detail}). They "
                "count as not passed, so pass@1 may be too low by up to the value of sandbox_error."
            )
        return [list(map(_grade, *groups)) for groups in zip(samples, codes, verdicts, strict=True)]

    def columns(self, doc: Doc, grades: list[Grade]) -> dict[str, float]:
        shares = {
            outcome.value: fmean(grade.details["outcome"] is outcome for grade in grades)
            for outcome in (Outcome.TIME_LIMIT, Outcome.SANDBOX_ERROR)
        }
        return super().columns(doc, grades) | shares

    def higher_is_better(self) -> dict[str, bool]:
        return super().higher_is_better() | {"time_limit": False, "sandbox_error": False}


def _grade(sample: Sample, code: str | None, verdict: Verdict) -> Grade:
    details = {"outcome": verdict.outcome, "tests_passed": verdict.tests_passed, "detail": verdict.detail}
    return Grade(sample, code, verdict.passed, details=details)
