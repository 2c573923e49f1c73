"""Tokens to text, and where a response stops."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from typing import Any

from shear_lmeval.editing.steps import THINK_END, token_texts
from shear_lmeval.grading.thinking import after_thinking, thinking_markers

TODAY = re.compile(r"""strftime_now\(\s*(["'])([^"'\\]*)\1\s*\)""")


def fix_date(tokenizer: Any) -> None:
    """Some chat templates print the date, which would make tomorrow's prompts new ones.

    The calls are replaced in the template's text, since a template can be given only plain data.
    """

    def fixed(template: Any) -> Any:
        if isinstance(template, dict):
            return {name: fixed(text) for name, text in template.items()}
        return template and TODAY.sub(lambda call: repr(date(2025, 1, 1).strftime(call[2])), template)

    tokenizer.chat_template = fixed(tokenizer.chat_template)


class Codec:
    """A tokenizer, with the model's end tokens and think-end marker."""

    def __init__(
        self, tokenizer: Any, model: Any, think_end: str | None = None, always_thinks: bool = False
    ) -> None:
        self.tokenizer = tokenizer
        self.think_end = think_end or THINK_END
        self.always_thinks = always_thinks  # even when neither prompt nor response opens a thinking block
        self.markers = thinking_markers(self.think_end)
        ends = model.generation_config.eos_token_id
        self.end_tokens = frozenset(
            {tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])} - {None}
        )
        self.special = {t.content: i for i, t in tokenizer.added_tokens_decoder.items() if t.special}
        keep = {*self.markers, *self.markers.values()}
        self._hidden = {token for text, token in self.special.items() if text not in keep}

    @cached_property
    def texts(self) -> list[str]:
        return token_texts(self.tokenizer)

    def decode(self, tokens: Sequence[int]) -> str:
        """Without special tokens, except those that mark the thinking."""
        return self.tokenizer.decode([token for token in tokens if token not in self._hidden])

    def piece(self, token: int) -> str:
        """What one token adds to a text. Part of a character shows as U+FFFD."""
        return self.texts[token] if token < len(self.texts) and token not in self._hidden else ""


@dataclass
class Stops:
    """One request's stop strings. They count only once the thinking is over."""

    codec: Codec
    strings: Sequence[str]
    prompt: str
    prompt_length: int  # in tokens
    _thinking: bool = False  # seen to be, so only a marker is worth another look

    def cut(self, text: str, finished: bool = False) -> int | None:
        """Where the first stop string after the thinking begins."""
        answer = after_thinking(text, self.prompt, self.codec.think_end)
        unmarked = answer == text and self.codec.think_end not in self.prompt
        self._thinking = answer is None or (unmarked and self.codec.always_thinks and not finished)
        if answer is None or self._thinking:
            return None
        start = len(text) - len(answer.lstrip()) if answer != text else 0
        return min((at for stop in self.strings if (at := text.find(stop, start)) >= 0), default=None)

    def __call__(self, tokens: list[int]) -> bool:
        """The engine's check after each token. It decodes the whole response only on a likely hit."""
        wanted = list(self.codec.markers) if self._thinking else self.strings
        last = self.codec.piece(tokens[-1])
        if "\ufffd" not in last and not any(text[-1] in last for text in wanted):
            return False
        span = max(len(text.encode()) for text in wanted) + 2
        tail = self.codec.decode(tokens[max(self.prompt_length, len(tokens) - span) :])
        if not any(text in tail for text in wanted):
            return False
        return self.cut(self.codec.decode(tokens[self.prompt_length :])) is not None
