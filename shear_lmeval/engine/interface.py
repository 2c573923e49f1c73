"""What every engine offers, and what it does with a new token."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from shear_lmeval.engine.request import Job, Request, Tap


@dataclass
class Counts:
    passes: int = 0
    fed: int = 0  # tokens through the model: prompts, drafts and re-runs included
    kept: int = 0  # tokens generated or scored
    evictions: int = 0
    peak_blocks: int = 0


class Stepper(Protocol):
    """An engine. `Engine` says what each part does.

    A fork's parent, and a job to release, may be a restored one that the engine never ran.
    """

    counts: Counts

    @property
    def busy(self) -> bool: ...
    @property
    def idle_rows(self) -> int: ...
    @property
    def unfinished(self) -> list[Job]: ...
    def session(self, tap: Tap | None = None) -> AbstractContextManager[None]: ...
    def submit(self, request: Request) -> Job: ...
    def release(self, job: Job) -> None: ...
    def step(self) -> list[Job]: ...

    def complete(self, requests: Iterable[Request], tap: Tap | None = None) -> list[Job]:
        with self.session(tap):
            jobs = [self.submit(request) for request in requests]
            while self.busy:
                self.step()
        return jobs


def accept(job: Job, token: int) -> bool:
    """Adds a generated token, which may finish the job. Returns whether it lifts the job's ban."""
    request = job.request
    job.tokens.append(token)
    if token in request.end_tokens:
        job.finish = "eos"
    elif request.stop and request.stop(job.tokens):
        job.finish = "stop"
    elif job.generated == request.max_tokens:
        job.finish = "length"
    if lifted := bool(job.ban and job.ban.until(job.tokens)):
        job.ban = None
    return lifted
