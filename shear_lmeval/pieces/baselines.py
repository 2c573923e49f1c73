"""The paper's baselines that need only a prompt or a ban."""

import os
import re
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from shear_lmeval.editing.steps import THINK_END
from shear_lmeval.engine.request import Ban
from shear_lmeval.errors import ShearError
from shear_lmeval.generation.question import Question
from shear_lmeval.generation.text import Codec
from shear_lmeval.grading.thinking import after_thinking, thinking_markers
from shear_lmeval.pieces.registry import rewrite

DRAFT = "Think step by step, but keep each thinking step to a draft of five words at most."
FINISHED = "Okay, I think I have finished thinking."
SECOND_THOUGHT = re.compile(
    r"[\W_]*(?:wait|alternatively|hmm|but|however|alternative|another|check|double-check|oh|maybe|verify"
    r"|other|again|now|ah|any)",
    re.IGNORECASE,
)


@rewrite("cod")
def chain_of_draft(question: Question) -> Question:
    return instruct(question, DRAFT)


@rewrite("nothinking", "thinking")
def no_thinking(question: Question) -> Question:
    closer, is_open = _thinking(question, "nothinking")
    opener = question.codec.markers[closer]
    start = "" if is_open or opener == closer else f"{opener}\n"
    return question.opened(f"{start}{FINISHED}\n{closer}\n\n")


@rewrite("nowait", "thinking")
def no_wait(question: Question) -> Question:
    closer, _ = _thinking(question, "nowait")
    return replace(question, ban=Ban(_second_thoughts(question.codec), Written(question.codec, closer)))


def instruct(question: Question, instruction: str) -> Question:
    """Adds it at the end of the last user turn, or ahead of a prompt that has no chat template."""
    text, turn_end = question.text, _turn_end(question.codec)
    if turn_end.strip() and (at := text.rfind(turn_end)) >= 0:
        return question.reworded(f"{text[:at]}\n\n{instruction}{text[at:]}")
    rest = text.removeprefix(question.codec.tokenizer.bos_token or "")
    return question.reworded(f"{text[: len(text) - len(rest)]}{instruction}\n\n{rest}")


def thinking_end(tokenizer: Any, think_end: str, name: str) -> str:
    """`think_end` if it is not the default, else the marker that the chat template knows.

    A vocabulary is weaker evidence, since a family's models share one whether they think or not.
    """
    if think_end != THINK_END:
        return think_end
    known = str(tokenizer.chat_template) if tokenizer.chat_template else tokenizer.get_vocab()
    found = (
        closer for closer, opener in thinking_markers(None).items() if closer in known or opener in known
    )
    if marker := next(found, None):
        return marker
    raise ShearError(
        f"{name} needs a thinking model, and {tokenizer.name_or_path} shows no thinking marker: "
        "if it has one, give it as think_end_token"
    )


@dataclass(frozen=True)
class Written:
    """Whether the last token completed a marker."""

    codec: Codec
    marker: str

    def __call__(self, tokens: list[int]) -> bool:
        last = self.codec.piece(tokens[-1])
        if self.marker[-1] not in last and "\ufffd" not in last:
            return False
        tail = tokens[-len(self.marker.encode()) :]
        return self.codec.decode(tail).count(self.marker) > self.codec.decode(tail[:-1]).count(self.marker)


def _thinking(question: Question, name: str) -> tuple[str, bool]:
    """The marker that ends the thinking, and whether the prompt has already opened it."""
    closer = _closer(question.codec, name)
    if question.text.rstrip().endswith(closer):
        raise ShearError(f"{name} has no effect on a prompt that has already closed the thinking")
    return closer, after_thinking("", question.text, closer) is None


@lru_cache(4)
def _closer(codec: Codec, name: str) -> str:
    return codec.think_end if codec.always_thinks else thinking_end(codec.tokenizer, codec.think_end, name)


@lru_cache(4)
def _second_thoughts(codec: Codec) -> tuple[int, ...]:
    return tuple(token for token, text in enumerate(codec.texts) if SECOND_THOUGHT.fullmatch(text))


@lru_cache(4)
def _turn_end(codec: Codec) -> str:
    """What the chat template writes after a user's words, however the assistant's turn then begins."""
    if not codec.tokenizer.chat_template:
        return ""
    turns = [{"role": "user", "content": "\ue000"}, {"role": "assistant", "content": "\ue001"}]
    asked = codec.tokenizer.apply_chat_template(turns[:1], tokenize=False, add_generation_prompt=True)
    answered = codec.tokenizer.apply_chat_template(turns, tokenize=False)
    return os.path.commonprefix([asked, answered]).partition("\ue000")[2]
