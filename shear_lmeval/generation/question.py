"""One sample to generate, and the plainest way to do so."""

import hashlib
import json
from collections.abc import Generator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from shear_lmeval.engine import Job, Request, Sampling
from shear_lmeval.errors import ShearError
from shear_lmeval.generation.text import Codec, Stops
from shear_lmeval.response import Record

# A procedure yields requests to submit (maybe none), is sent one of its jobs as each finishes, and returns.
Procedure = Generator[list[Request], Job, Record]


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

    def __post_init__(self) -> None:
        if len(self.prompt) >= self.context:
            raise ShearError(
                f"a prompt of {len(self.prompt)} tokens leaves no room in the context of {self.context}, "
                "and prompts are never cut"
            )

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
        }
        return Request(self.prompt, self.room(len(given)), given, **fields | changes)

    def record(self, job: Job) -> Record:
        assert job.finish
        text = self.codec.decode(job.response[:-1] if job.finish == "eos" else job.response)
        cut = self._stops().cut(text, finished=job.finish == "eos")
        shrunk = job.finish == "length" and job.request.max_tokens < self.budget
        steps = [asdict(step) for step in job.notes.steps] if job.notes else []
        return Record(text[:cut], len(job.response), "context" if shrunk else job.finish, steps)

    def _stops(self) -> Stops:
        return Stops(self.codec, self.until, self.text, len(self.prompt))


def single(question: Question) -> Procedure:
    return question.record((yield [question.request()]))
