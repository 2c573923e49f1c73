"""Makes up for what the harness's own models (`hf`, `vllm`, the API clients) do to long reasoning.

They cut the prompt when the budget outgrows the context, inherit a checkpoint's decoding settings, and
return a bare string that does not say whether it was finished. The `shear` model needs none of this.
"""

import inspect
import logging
from collections.abc import Sequence
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import CachingLM

from shear_lmeval.errors import ShearError
from shear_lmeval.harness.tasks import decoding
from shear_lmeval.harness.tasks.scoring import Sample

logger = logging.getLogger(f"lm_eval.{__name__}")  # the harness shows only its own loggers

BUDGET_STEP = 64  # `hf` batches only requests with equal budgets
API_PLACEHOLDER_CONTEXT = 2047  # what an API client assumes when it is given no max_length
FULL_BUDGET = 0.99  # text that is tokenised again can come out a little shorter than it was generated
WELL_WITHIN_BUDGET = 0.5  # a response this much shorter ended by itself


def running_model() -> Any:
    lm = _evaluation().get("lm")
    return lm.lm if isinstance(lm, CachingLM) else lm


def running_uncached(lm: Any) -> bool:
    """Whether `lm` is being evaluated without `--use_cache`."""
    return _evaluation().get("lm") is lm


def running_tasks() -> dict[str, Any]:
    return _evaluation().get("eval_tasks", {})


def running_groups() -> dict[str, Any]:
    return _evaluation().get("groups", {})


def _evaluation() -> dict[str, Any]:
    """The harness shows a task no model and a model no task, so ask its `evaluate` frame, if there is one."""
    frame = inspect.currentframe()
    while frame and (frame.f_globals.get("__name__"), frame.f_code.co_name) != (
        "lm_eval.evaluator",
        "evaluate",
    ):
        frame = frame.f_back
    return dict(frame.f_locals) if frame else {}


class Backend:
    def __init__(self, lm: Any, model_args: dict[str, Any]) -> None:
        self.lm = lm
        self.model_args = model_args
        self.tokenizer = getattr(lm, "tokenizer", None) if hasattr(lm, "tok_encode") else None
        # True when the harness's code does the generating, with a tokenizer that we can count with.
        self.stock = bool(
            self.tokenizer is not None
            and lm.generate_until.__module__.startswith("lm_eval.")
            and hasattr(lm, "tok_encode")
            and getattr(lm, "tokenized_requests", True)
        )
        self.context: int | None = getattr(lm, "max_length", None) if self.stock else None
        self.checkpoint = (
            getattr(getattr(lm, "model", None), "generation_config", None) if self.stock else None
        )
        self.checkpoint_budget: int | None = None

        marker = getattr(lm, "think_end_token", model_args.get("think_end_token"))
        self.hides_think_end = marker is not None or "</think>" in self._dropped_tokens()
        if isinstance(marker, int):
            marker = self.tokenizer.decode([marker]) if self.tokenizer is not None else None
        self.think_end: str | None = lm.codec.think_end if hasattr(lm, "codec") else marker

    def _dropped_tokens(self) -> list[str]:
        added = getattr(self.tokenizer, "added_tokens_decoder", {}) if self.stock else {}
        return [token.content for token in added.values() if token.special]

    def fit_budgets(self, requests: Sequence[Instance]) -> dict[str, int] | None:
        """Shrink each budget that leaves no room for its prompt. If any shrank, returns a note of it."""
        if self.context is None:
            return None
        shrunk = []
        for request in requests:
            prompt, settings = request.args
            room = self.context - len(self.lm.tok_encode(prompt))
            if room >= decoding.budget(settings):
                continue
            if self.context == API_PLACEHOLDER_CONTEXT and "max_length" not in self.model_args:
                raise ShearError(
                    f"{request.task_name}: the API client assumes a context of 2048 tokens and would cut the "
                    "prompts. Add the server's real context to --model_args, as max_length=N."
                )
            if room < 1:
                raise ShearError(
                    f"{request.task_name}: the prompt of problem {request.doc_id} has {self.context - room} "
                    f"tokens, which leaves no room to answer in the model's context of {self.context}."
                )
            shrunk.append(room - room % BUDGET_STEP or room)
            request.arguments = (prompt, settings | {"max_gen_toks": shrunk[-1]})
        if not shrunk:
            return None
        logger.warning(
            f"{requests[0].task_name}: the model's context is {self.context} tokens, "
            f"so the token budget shrinks, to as little as {min(shrunk)}."
        )
        return {"context": self.context, "smallest_budget": min(shrunk)}

    def ignore_checkpoint_settings(self, requests: Sequence[Instance]) -> None:
        """`hf` fills in what a request leaves unsaid from the checkpoint, and samples with top_k=50."""
        if self.checkpoint is None:
            return
        for request in requests:
            prompt, settings = request.args
            neutral: dict[str, float] = {"top_k": 0, "top_p": 1.0} if decoding.samples(settings) else {}
            if self.checkpoint.repetition_penalty not in (None, 1):
                neutral["repetition_penalty"] = 1.0
            request.arguments = (prompt, neutral | settings)
        # This one beats any request, so it is lifted until `finish`.
        self.checkpoint_budget, self.checkpoint.max_new_tokens = self.checkpoint.max_new_tokens, None

    def finish(self) -> None:
        if self.checkpoint is not None and self.checkpoint_budget is not None:
            self.checkpoint.max_new_tokens = self.checkpoint_budget

    def warn_of_unused_chat_template(self, task: str) -> None:
        if getattr(self.tokenizer, "chat_template", None):
            logger.warning(f"{task}: the papers use the model's chat template. Add --apply_chat_template.")

    def sample(self, request: Instance, response: str) -> Sample:
        prompt, settings = request.args
        prompt = prompt if isinstance(prompt, str) else ""  # chat APIs get a list of messages
        finished = None if settings.get("until") else False  # a stop string can end it mid-thought too
        if record := getattr(response, "record", None):
            return Sample(response, prompt, record.cut_off or finished, self.think_end)
        response = response or ""  # an API may fail to give one
        cut_off = None
        if self.stock:
            used = len(self.lm.tok_encode(response)) / decoding.budget(settings)
            cut_off = True if used >= FULL_BUDGET else finished if used < WELL_WITHIN_BUDGET else None
        if self.hides_think_end and not cut_off:
            return Sample(response, cut_off=cut_off)  # the thinking ended, and the model left out the marker
        return Sample(response, prompt, cut_off, self.think_end)
