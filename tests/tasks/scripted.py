"""A model that says what a test tells it to, run through the real harness."""

import json
from unittest import mock

from lm_eval import simple_evaluate
from lm_eval.api.model import LM
from lm_eval.tasks import TaskManager

from shear_lmeval.paths import shipped


class ScriptedLM(LM):
    """`script` is the responses in order, or a function from a request to its response."""

    def __init__(self, script, opening=""):
        super().__init__()
        self.script, self.opening, self.requests = script, opening, []

    def generate_until(self, requests):
        self.requests += requests
        return [self.script(request) for request in requests] if callable(self.script) else self.script

    def loglikelihood(self, requests):
        raise NotImplementedError

    loglikelihood_rolling = loglikelihood
    tokenizer_name = "scripted"

    def apply_chat_template(self, chat_history, add_generation_prompt=True):
        return f"User: {chat_history[-1]['content']}\nAssistant: {self.opening}"


def run(lm, task, *, metadata=None, folder=None, **options):
    manager = TaskManager(
        include_path=str(folder or shipped("tasks")), include_defaults=False, metadata=metadata
    )
    with mock.patch("lm_eval.evaluator.add_env_info"):  # seconds spent listing the installed packages
        return simple_evaluate(lm, tasks=[task], task_manager=manager, **options)


def scores(results, task):
    return {key.removesuffix(",none"): value for key, value in results["results"][task].items()}


def verdicts(results, task):
    """Each sample's logged grade, by problem."""
    return [
        [json.loads(str(grade)) for grade in row["filtered_resps"][0]] for row in results["samples"][task]
    ]


def box(answer):
    return f"So the answer is $\\boxed{{{answer}}}$."
