"""One sample to generate, and the plainest way to do so."""

import hashlib
import json
from collections.abc import Generator, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from shear_lmeval.engine import Job, Request, Sampling
from shear_lmeval.engine.request import Ban
from shear_lmeval.errors import ShearError
from shear_lmeval.generation.text import Codec, Stops
from shear_lmeval.response import Record

# A procedure yields requests to submit (maybe none), is sent one of its jobs as each finishes, and returns.
Procedure = Generator[list[Request], Job, Record]


class Instead(list[Request]):
    """Requests that replace all of a procedure's earlier ones, which are dropped, finished or not."""


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()


@dataclass(frozen=True)
class Question:
    codec: Codec
    text: str
    prompt: list[int]
    budget: int
    context: int
    until: Sequence[str] = ()
    sampling: Sampling = Sampling()
    seed: tuple[int, int] = (0, 0)  # the run's, and the sample's index among those of this prompt
    # What a method may add:
    opening: str = ""  # the end of `text`, which stands as the start of the response
    ban: Ban | None = None
    confidences: bool = False

    def __post_init__(self) -> None:
        if len(self.prompt) >= self.context:
            raise ShearError(
                f"a prompt of {len(self.prompt)} tokens leaves no room in the context of {self.context}, "
                "and prompts are never cut"
            )

    @property
    def key(self) -> str:
        """Of what the model is asked."""
        asked = ("text", "prompt", "budget", "context", "until", "sampling", "seed")
        return digest({name: getattr(self, name) for name in asked})

    def reworded(self, text: str) -> Self:
        """With another text, between the special tokens that the harness put around this one."""
        old, new = (self.codec.tokenizer.encode(t, add_special_tokens=False) for t in (self.text, text))
        starts = range(len(self.prompt) - len(old) + 1)
        at = max(start for start in starts if self.prompt[start : start + len(old)] == old)
        return replace(self, text=text, prompt=[*self.prompt[:at], *new, *self.prompt[at + len(old) :]])

    def opened(self, opening: str) -> Self:
        """With words put in the model's mouth."""
        return replace(self.reworded(self.text + opening), opening=self.opening + opening)

    def room(self, given: int = 0) -> int:
        """The token budget, shrunk to fit the context."""
        return min(self.budget, self.context - len(self.prompt) - given)

    def stream(self, *name: Any) -> int:
        """The seed of one of this sample's random streams."""
        return int(digest(self.seed, self.prompt, name), 16)

    def request(self, given: Sequence[int] = (), **changes: Any) -> Request:
        special = {self.codec.special.get(stop) for stop in self.until}  # decoding drops these: match by id
        fields: dict[str, Any] = {
            "sampling": self.sampling,
            "seed": self.stream(),
            "end_tokens": self.codec.end_tokens | {token for token in special if token is not None},
            "stop": self._stops() if self.until else None,
            "ban": self.ban,
            "confidences": self.confidences,
        }
        return Request(self.prompt, self.room(len(given)), given, **fields | changes)

    def record(self, job: Job) -> Record:
        assert job.finish
        text = self.codec.decode(job.response[:-1] if job.finish == "eos" else job.response)
        text = text[: self._stops().cut(text, finished=job.finish == "eos")]
        shrunk = job.finish == "length" and job.request.max_tokens < self.budget
        steps = [asdict(step) for step in job.notes.steps] if job.notes else []
        for step, offset in zip(steps, self._offsets(job.response, [s["token"] for s in steps]), strict=True):
            step["offset"] = min(offset, len(text))
        return Record(text, len(job.response), "context" if shrunk else job.finish, steps)

    def _offsets(self, response: list[int], anchors: list[int]) -> Iterator[int]:
        """Where each anchor begins in the text. A stretch is decoded after the one before, for its spaces."""
        decode, offset = self.codec.decode, 0
        for before, start, end in zip([0, 0, *anchors], [0, *anchors], anchors, strict=False):
            offset += len(decode(response[before:end])) - len(decode(response[before:start]))
            yield offset

    def _stops(self) -> Stops:
        return Stops(self.codec, self.until, self.text, len(self.prompt))


def single(question: Question) -> Procedure:
    return question.record((yield [question.request()]))
