"""Keeps the jobs, and decides when each has finished. vLLM schedules, runs and samples."""

import math
import pickle
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import chain, count
from pathlib import Path
from typing import Any

import torch

from shear_lmeval.engine import Counts, Job, Request, Stepper, Tap, device
from shear_lmeval.engine.interface import accept
from shear_lmeval.errors import ShearError
from shear_lmeval.vllm_engine.arguments import check_arguments, check_request
from shear_lmeval.vllm_engine.links import Link, connect
from shear_lmeval.vllm_engine.messages import Mail, News, Start
from shear_lmeval.vllm_engine.proof import prove


@dataclass
class Seat:
    """Where a job runs."""

    key: int
    link: Link
    salt: str | None
    parent: int | None


class VllmEngine(Stepper):
    """vLLM starts with the first session, and again if a later tap needs other layers.

    `model` gives only the checkpoint's name and the dtype. `arguments` are vLLM's own.
    """

    def __init__(
        self,
        model: Any,
        arguments: dict[str, Any],
        context: int,
        max_rows: int | None = None,
        revision: str | None = None,
    ) -> None:
        check_arguments(arguments)
        self.counts = Counts()
        self.layers: set[int] = set()  # where the next start leaves room for a tap
        self._tapped: set[int] = set()
        name, dtype = model.name_or_path, str(model.dtype).removeprefix("torch.")
        folder = Path(name)  # a replica may start in another working directory
        self._arguments = {"max_num_seqs": max_rows, "max_model_len": context} | arguments
        self._arguments |= {
            "model": str(folder.resolve()) if folder.is_dir() else name,
            "revision": revision,
            "dtype": dtype,
        }
        self._links: list[Link] = []
        self._seats: dict[Job, Seat] = {}  # of the running jobs and the kept ones
        self._running: dict[int, Job] = {}
        self._held: dict[Job | None, list[Job]] = {}  # each job that is fed again, and its waiting forks
        self._keys = count()
        self._salt: int | None = None  # of this session, if it has a tap

    @property
    def busy(self) -> bool:
        return bool(self._running)

    @property
    def idle_rows(self) -> int:
        return 0 if self._held else max(0, self._cheap_rows * len(self._links) - len(self._running))

    @property
    def unfinished(self) -> list[Job]:
        return [job for job in chain(self._running.values(), *self._held.values()) if not job.finish]

    def submit(self, request: Request) -> Job:
        check_request(request, self._context)
        job = Job(request, [*request.prompt, *request.given], ban=request.ban)
        self._place(job)
        return job

    def release(self, job: Job) -> None:
        job.request.keep = False
        if seat := self._seats.pop(job, None):
            seat.link.mail.drops.append(seat.key)
            if self._running.pop(seat.key, None):
                seat.link.load -= 1
        if job in (forks := self._held.get(job.request.parent, [])):
            forks.remove(job)
        self._place_forks(job)

    @contextmanager
    def session(self, tap: Tap | None = None) -> Iterator[None]:
        self._launch(tap.layers if tap else ())
        self._salt = next(self._keys) if tap else None
        self._call("attach", pickle.dumps(tap))
        try:
            yield
        except BaseException as error:
            if not isinstance(error, ShearError):  # after Ctrl-C or a crash, vLLM may never answer again
                with suppress(Exception):
                    self.close()
            raise
        finally:
            self._seats.clear()
            self._running.clear()
            self._held.clear()
            for link in self._links:
                link.clear()
            for counts in self._call("attach", pickle.dumps(None)):
                for name, value in counts.items():
                    setattr(self.counts, name, getattr(self.counts, name) + value)

    def step(self) -> list[Job]:
        """One pass of at least one replica. A job is handed back with its notes, a step after its end."""
        for link in self._links:
            if not link.exchange and (link.load or link.mail):
                mail, link.mail = link.mail, Mail()
                link.exchange = link.call("exchange", mail)
        wait([link.exchange for link in self._links if link.exchange], return_when=FIRST_COMPLETED)
        finished = []
        for link in self._links:
            if link.exchange and link.exchange.done():
                (notes, all_news), link.exchange = link.exchange.result(), None
                for key in filter(self._running.get, notes):
                    finished += self._hand_back(key, notes[key])
                for news in all_news:
                    if job := self._running.get(news.key):
                        self._record(job, news)
        return finished

    def close(self) -> None:
        """Frees the devices."""
        try:
            self._call("close")
        finally:
            self._links = []

    def _launch(self, layers: Sequence[int]) -> None:
        if self._links and self._tapped.issuperset(layers):
            return
        self.close()
        self._tapped = {*self._tapped, *self.layers, *layers}
        self._links = connect(self._arguments, sorted(self._tapped))
        kind, rows, self._context = self._call("limits")[0]
        self._cheap_rows = min(rows, device.profile(torch.device(kind)).cheap_rows)
        counts, self.counts = self.counts, Counts()
        try:
            prove(self.complete, sorted(self._tapped), len(self._links))
        except ShearError:
            self.close()
            raise
        finally:
            self.counts = counts

    def _call(self, method: str, *args: Any) -> list[Any]:
        return [future.result() for future in [link.call(method, *args) for link in self._links]]

    def _place(self, job: Job) -> None:
        parent = job.request.parent
        if self._salt is not None and parent and parent.request.keep and parent not in self._seats:
            self._held[parent] = []  # it comes from an earlier run: feed it once, not once for each fork
            self._place(parent)
        if parent in self._held:
            self._held[parent].append(job)
            return
        seat = self._seats[job] = self._seat(job)
        self._running[seat.key] = job
        seat.link.load += 1
        self._start(job)

    def _place_forks(self, job: Job) -> None:
        for fork in self._held.pop(job, []):
            self._place(fork)

    def _seat(self, job: Job) -> Seat:
        """A tapped job shares KV blocks only where they hold its own edits, and their notes are at hand."""
        request, key = job.request, next(self._keys)
        parent = request.parent
        if parent and parent.finish and (theirs := self._seats.get(parent)):
            shared = len(job.tokens) - 1  # the last token is always fed
            same_prompt = len(request.prompt) == len(parent.request.prompt)
            if same_prompt and shared < len(parent.tokens) and job.tokens[:shared] == parent.tokens[:shared]:
                return Seat(key, theirs.link, theirs.salt, theirs.key)
        salt = f"{self._salt} {len(request.prompt)} {key if job.response else ''}"
        link = min(self._links, key=lambda link: link.load)
        return Seat(key, link, None if self._salt is None else salt, None)

    def _start(self, job: Job) -> None:
        seat, request = self._seats[job], replace(job.request, stop=None, ban=None, parent=None)
        generated, parent = job.response[len(request.given) :], job.request.parent
        if job.finish:
            generated, request.max_tokens = generated[:-1], len(generated)
        own = job.confidences[: len(generated)]
        inherited = parent.confidences[: len(request.given)] if parent else []
        banned = job.ban.tokens if job.ban else ()
        seat.link.mail.starts.append(
            Start(seat.key, request, generated, own, inherited, banned, seat.parent, seat.salt)
        )

    def _record(self, job: Job, news: News) -> None:
        lifted = False
        if job.scoring:
            job.logprob, job.is_greedy, job.scored = sum(news.given), news.given == news.best, len(news.given)
            job.finish = "length"
            self.counts.kept += job.scored
        for i, token in enumerate(() if job.finish else news.tokens):
            lifted = accept(job, token)
            job.confidences += map(math.exp, news.best[i : i + 1])
            self.counts.kept += 1
            if job.finish or lifted:
                break
        if job.finish:
            self._seats[job].link.mail.ends[news.key] = len(job.tokens)
        elif lifted:  # vLLM cannot change a running request, so a new one goes on from the prefix cache
            self._start(job)
        elif news.last:
            raise ShearError(f"vLLM gave up on a sequence of {len(job.tokens)} tokens")

    def _hand_back(self, key: int, notes: Any) -> list[Job]:
        job = self._running.pop(key)
        self._seats[job].link.load -= 1
        if job in self._held:
            self._place_forks(job)
            return []
        job.notes = notes
        if not job.request.keep:
            self.release(job)
        return [job]
