"""An engine that saves each sequence as it ends, and answers a request that was saved before."""

import sqlite3
from collections import Counter, deque
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, Protocol, TypeVar
from weakref import WeakSet

from pydantic import TypeAdapter, with_config

from shear_lmeval.editing.steps import Step, Trail
from shear_lmeval.engine import Job, Request, Stepper, Tap
from shear_lmeval.generation.question import digest
from shear_lmeval.generation.text import Stops

Result = TypeVar("Result")


class Table(Protocol):
    def get(self, key: str, /) -> bytes | None: ...
    def __setitem__(self, key: str, value: bytes, /) -> None: ...


@with_config({"ser_json_inf_nan": "constants"})  # a score may be -inf
@dataclass
class Ending:
    """What a finished job adds to its request."""

    generated: list[int]
    finish: Literal["eos", "stop", "length"] | None
    logprob: float
    is_greedy: bool
    confidences: list[float]
    steps: list[Step] | None

    def apply(self, job: Job) -> None:
        job.tokens = [*job.request.prompt, *job.request.given, *self.generated]
        job.finish, job.confidences = self.finish, self.confidences
        job.logprob, job.is_greedy = self.logprob, self.is_greedy
        if self.steps is not None:
            job.notes = Trail(steps=self.steps)


ENDING = TypeAdapter(Ending)


class Resuming(Stepper):
    """Stands in for `engine` during one `drive`.

    `scope` is a digest of all that shapes the text but is not in a request: the model, and a tap that edits.
    `reader` names a tap that only reads. Its sequences serve runs without it, and theirs serve it, at the
    cost of feeding them once.

    A restored job holds no memory. The engine computes it again, once, if a fork names it as its parent.
    """

    def __init__(
        self, engine: Stepper, table: Table, scope: str, reader: str | None, warn: Callable[[Exception], None]
    ) -> None:
        self._engine, self._table, self._scope, self._reader, self._warn = engine, table, scope, reader, warn
        self.counts = engine.counts
        self.totals: Counter[str] = Counter()
        self._ready: list[Job] = []
        self._parents: deque[Job] = deque()  # restored too, and let out one by one
        self._forks: list[Job] = []  # that have yet to start
        self._reading: dict[Job, tuple[Request, Ending]] = {}
        self._reused: WeakSet[Job] = WeakSet()

    @property
    def busy(self) -> bool:
        return bool(self._ready or self._parents) or self._engine.busy

    @property
    def idle_rows(self) -> int:
        return 0 if self._ready or self._parents else self._engine.idle_rows

    @property
    def unfinished(self) -> list[Job]:
        return self._engine.unfinished

    def session(self, tap: Tap | None = None) -> AbstractContextManager[None]:
        return self._engine.session(tap)

    def submit(self, request: Request) -> Job:
        if ending := self._load(request, self._reader):
            ending.apply(job := Job(request, []))
            (self._parents if request.keep else self._ready).append(job)
        elif self._reader and request.max_tokens and (ending := self._load(request, None)):
            given = [*request.given, *ending.generated[:-1]]
            job = self._engine.submit(replace(request, given=given, max_tokens=1))
            self._reading[job] = request, ending
        else:
            job = self._engine.submit(request)
        if ending:
            self._reused.add(job)
        if request.parent and not job.finish:
            self._forks.append(job)
        return job

    def release(self, job: Job) -> None:
        for jobs in (self._ready, self._parents, self._forks):
            if job in jobs:
                jobs.remove(job)
        self._reading.pop(job, None)
        self._engine.release(job)

    def step(self) -> list[Job]:
        if self._ready:
            ready, self._ready = self._ready, []
            return ready
        # Let out all at once, every trace would hold its memory until the last one's forks had started.
        self._forks = [fork for fork in self._forks if not fork.generated]
        if self._parents and not self._forks:
            return [self._parents.popleft()]
        finished = self._engine.step()
        for job in finished:
            if job in self._reading:
                job.request, ending = self._reading.pop(job)
                ending.apply(job)
            elif self._reader:
                self._save(job, None, None)
            self._save(job, self._reader, job.notes.steps if job.notes else None)
        return finished

    def counted(
        self, procedure: Generator[list[Request], Job, Result]
    ) -> Generator[list[Request], Job, Result]:
        """The same procedure. `totals` has what it reused."""
        job: Any = None
        sequences = reused = 0
        while True:
            try:
                requests = procedure.send(job)
            except StopIteration as end:
                self.totals.update(cached=0 < reused == sequences, reused=reused)
                return end.value
            job = yield requests
            sequences, reused = sequences + 1, reused + (job in self._reused)

    def _key(self, request: Request, reader: str | None) -> str:
        assert request.stop is None or isinstance(request.stop, Stops)
        return digest(
            [self._scope, reader, list(request.prompt), list(request.given), request.max_tokens],
            [asdict(request.sampling), request.seed] if request.sampling.temperature else None,
            sorted(request.end_tokens),
            [request.stop.strings, request.stop.prompt] if request.stop else None,
            request.ban.tokens if request.ban else None,  # when it is lifted follows from the scope
            request.confidences,
        )

    def _load(self, request: Request, reader: str | None) -> Ending | None:
        saved = self._table.get(self._key(request, reader))
        return ENDING.validate_json(saved) if saved else None

    def _save(self, job: Job, reader: str | None, steps: list[Step] | None) -> None:
        generated = job.tokens[len(job.tokens) - job.generated :]
        ending = Ending(generated, job.finish, job.logprob, job.is_greedy, job.confidences, steps)
        try:
            self._table[self._key(job.request, reader)] = ENDING.dump_json(ending)
        except (OSError, sqlite3.Error) as error:
            if "unsaved" not in self.totals:
                self._warn(error)
            self.totals["unsaved"] += reader == self._reader  # once for each job
