"""Finds the tokens that start reasoning steps, one token at a time and without decoding."""

from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal

from shear_lmeval.engine import Job, Span

Anchor = Literal["first_token", "delimiter"]
THINK_END = "</think>"

# Whether a step is pending, and the end of the text so far if it may grow into a delimiter or the marker.
# None once the reasoning has ended.
State = tuple[bool, str] | None
START: State = (True, "")


def token_texts(tokenizer: Any) -> list[str]:
    """What each token adds to a text. Decoded after a letter, since some decoders drop a leading space."""
    letter = tokenizer.encode("a", add_special_tokens=False)[-1]
    pairs = [[letter], *([letter, token] for token in range(max(tokenizer.get_vocab().values()) + 1))]
    lead, *texts = tokenizer.backend_tokenizer.decode_batch(pairs, skip_special_tokens=False)
    return [text[len(lead) :] for text in texts]


class StepRule:
    def __init__(self, texts: list[str], think_end: str = THINK_END, anchor: Anchor = "first_token") -> None:
        self._texts, self._think_end, self.anchor = texts, think_end, anchor
        self._openings = ("\n", *(think_end[:n] for n in range(1, len(think_end))))
        self.advance = cache(self._advance)  # the transition table, filled as tokens turn up

    def __reduce__(self) -> tuple[Any, ...]:
        return StepRule, (self._texts, self._think_end, self.anchor)

    def _advance(self, state: State, token: int) -> tuple[State, bool]:
        """The state after `token`, and whether the token is a step's anchor."""
        if state is None:
            return None, False
        pending, tail = state
        text = self._texts[token] if token < len(self._texts) else ""  # models pad their vocabularies
        if self._think_end in tail + text:
            return None, False
        starts = pending and bool(text.strip())
        in_step = starts or not pending
        delimits = "\n\n" in tail[-1:] + text
        tail = max(
            (opening for opening in self._openings if (tail + text).endswith(opening)), key=len, default=""
        )
        return (
            delimits or not in_step,
            tail,
        ), starts if self.anchor == "first_token" else delimits and in_step


@dataclass(slots=True)
class Step:
    token: int  # its anchor's index in the response
    c: float = 0.0
    alpha: float = 0.0
    size: float = 0.0  # of the edit, over that of the hidden state


@dataclass
class Trail:
    """A response's steps, with enough history to go back to any token."""

    states: list[State] = field(default_factory=lambda: [START])  # before each token, and after the last
    steps: list[Step] = field(default_factory=list)

    def rewind(self, length: int) -> None:
        del self.states[length + 1 :]
        while self.steps and self.steps[-1].token >= length:
            self.steps.pop()

    def extend(self, rule: StepRule, tokens: list[int]) -> None:
        for token in tokens:
            state, is_anchor = rule.advance(self.states[-1], token)
            if is_anchor:
                self.steps.append(Step(len(self.states) - 1))
            self.states.append(state)


@dataclass(slots=True)
class Anchored:
    """A step whose anchor is in the current pass."""

    row: int  # among the pass's tokens
    job: Job
    number: int  # among the job's steps


class StepTap:
    """The part of an engine tap that follows each job's steps, in `job.notes`."""

    def __init__(self, rule: StepRule) -> None:
        self.rule = rule
        self.anchored: list[Anchored] = []

    def prepare(self, spans: list[Span]) -> None:
        self.anchored, row = [], 0
        for span in spans:
            job = span.job
            start = span.start - len(job.request.prompt)  # negative inside the prompt
            trail = job.notes = job.notes or Trail()
            if start >= len(trail.states):  # a fork skips what its parent computed
                assert job.request.parent
                inherited = job.request.parent.notes
                trail = job.notes = Trail(inherited.states.copy(), inherited.steps.copy())
            trail.rewind(max(start, 0))
            known = len(trail.steps)
            trail.extend(self.rule, span.tokens if start >= 0 else span.tokens[-start:])
            for number in range(known, len(trail.steps)):
                self.anchored.append(Anchored(row + trail.steps[number].token - start, job, number))
            row += len(span.tokens)

    def finish(self, job: Job) -> None:
        job.notes.rewind(max(len(job.response) - 1, 0))  # the last token has no effect, fed or not
