"""The loop: schedule, run, record."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import astuple
from typing import Any

import torch

from shear_lmeval.engine import device
from shear_lmeval.engine.drafter import Drafter
from shear_lmeval.engine.interface import Counts, Stepper, accept
from shear_lmeval.engine.request import Job, Request, Span, Tap
from shear_lmeval.engine.runner import Runner
from shear_lmeval.engine.scheduler import Limits, Scheduler
from shear_lmeval.engine.store import BLOCK, Store, blocks_for
from shear_lmeval.errors import ShearError

KV_SHARE = 0.7  # of free memory; the rest is for a pass's own tensors


class Engine(Stepper):
    """Requests may be submitted and released between any two steps."""

    def __init__(
        self,
        model: Any,
        *,
        max_rows: int | None = None,
        kv_tokens: int | None = None,
        draft: bool = True,
        graphs: bool = False,
        autocast: torch.dtype | None = None,
    ) -> None:
        self.counts = Counts()
        self._tap: Tap | None = None
        self._runner = Runner(model, autocast, graphs)
        self._profile = profile = device.profile(model.device)
        block_bytes = self._runner.block_bytes()
        capacity = min(int(device.free_bytes(d) * KV_SHARE) // size for d, size in block_bytes.items())
        self._limits = Limits(min(max_rows or profile.rows, profile.rows), profile.tokens)
        store = Store(blocks_for(kv_tokens) if kv_tokens else capacity)
        self._scheduler = Scheduler(store, self._limits, self._draft if draft else None)
        self._drafter = Drafter() if draft else None
        weight_bytes = sum(p.nbytes for p in model.parameters())
        self._read_cost = profile.read_cost * block_bytes.total() / BLOCK / weight_bytes  # per cached token

    @property
    def busy(self) -> bool:
        return bool(self._scheduler.running or self._scheduler.waiting)

    @property
    def idle_rows(self) -> int:
        """How many more jobs would hardly slow a pass."""
        cheap = min(self._profile.cheap_rows, self._scheduler.limits.rows)
        return 0 if self._scheduler.waiting else max(0, cheap - len(self._scheduler.running))

    @property
    def unfinished(self) -> list[Job]:
        return [job for job in (*self._scheduler.running, *self._scheduler.waiting) if not job.finish]

    def submit(self, request: Request) -> Job:
        job = Job(request, [*request.prompt, *request.given], ban=request.ban)
        if request.parent:  # ahead of new work, since its parent holds memory until it is done
            waiting = self._scheduler.waiting
            waiting.insert(
                next((i for i, j in enumerate(waiting) if not j.request.parent), len(waiting)), job
            )
        else:
            self._scheduler.waiting.append(job)
        return job

    def release(self, job: Job) -> None:
        """Drops a job that is no longer wanted, finished or not, and frees its memory."""
        job.request.keep = False
        self._scheduler.remove(job)

    @contextmanager
    def session(self, tap: Tap | None = None) -> Iterator[None]:
        """`step` works inside. Afterwards the model is as it was, and no job or KV memory is left."""
        scheduler, self._tap = self._scheduler, tap
        try:
            with self._runner.attached(tap):
                yield
        finally:
            scheduler.reset(scheduler.most_blocks, self._limits)
            scheduler.waiting.clear()

    def step(self) -> list[Job]:
        """One forward pass. Returns the jobs that it finished."""
        with suppress(torch.OutOfMemoryError):
            return self._step(self._tap)
        self._shrink()
        return []

    def _step(self, tap: Tap | None) -> list[Job]:
        evictions = self._scheduler.evictions
        spans = self._scheduler.schedule()
        self.counts.evictions += self._scheduler.evictions - evictions
        if tap:
            tap.prepare(spans)
        tokens, logprobs = self._runner.run(spans, self._scheduler.store)
        if tap:
            tap.collect()
        counts = self.counts
        counts.passes += 1
        counts.fed += sum(len(span.tokens) for span in spans)
        counts.peak_blocks = max(counts.peak_blocks, self._scheduler.store.used)

        finished, row = [], 0
        for span in spans:
            job, first, row = span.job, row, row + span.logits
            replayed = job.finish is not None
            if job.scoring:
                self._score(span, tokens[first:row], logprobs[first:row])
            elif span.logits:
                self._extend(span, tokens[first:row], logprobs[first:row])
            job.computed = min(span.end, len(job.tokens) - 1)
            if job.finish and job.computed == job.to_feed:
                self._scheduler.retire(job)
                if tap:
                    tap.finish(job)
                if not replayed:
                    finished.append(job)
        return finished

    def _extend(self, span: Span, chosen: list[int], logprobs: list[float]) -> None:
        """Keeps the chosen tokens for as long as the draft foresaw them."""
        job, request, before = span.job, span.job.request, len(span.job.tokens)
        for token, drafted in zip(chosen, [*span.tokens[before - span.start :], None], strict=True):
            if accept(job, token) or job.finish or token != drafted:
                break
        if request.confidences:
            job.confidences += map(math.exp, logprobs[: len(job.tokens) - before])
        self.counts.kept += len(job.tokens) - before
        if self._drafter:
            self._drafter.learn(job, job.tokens[before:])

    def _score(self, span: Span, chosen: list[int], logprobs: list[float]) -> None:
        job = span.job
        job.is_greedy &= chosen == job.tokens[span.end + 1 - len(chosen) : span.end + 1]
        job.logprob += sum(logprobs)
        job.scored += len(chosen)
        self.counts.kept += len(chosen)
        if span.end == job.to_feed:
            job.finish = "length"

    def _draft(self, job: Job, limit: int) -> list[int]:
        assert self._drafter
        # A drafted token costs its products and a little attention. A kept one saves the job a whole pass.
        read, rows = self._read_cost * len(job.tokens), len(self._scheduler.running)
        # Most of an empty pass is the reading of the weights, which the rows' arithmetic hides.
        shared = max(self._profile.pass_cost - rows, self._profile.pass_cost / 3)
        break_even = (1 + read / 4) / (1 + read + shared / rows)
        return self._drafter.propose(job, limit, max(break_even, 0.1))

    def _shrink(self) -> None:
        """The device ran out of memory mid-pass: evict everything, and go on with a quarter less."""
        scheduler = self._scheduler
        if scheduler.limits == Limits(1, 2):
            raise ShearError("there is not enough memory to run even one sequence")
        self.counts.evictions += len(scheduler.running)
        self._runner.free_memory()
        rows, tokens = (limit * 3 // 4 for limit in astuple(scheduler.limits))
        scheduler.reset(scheduler.store.capacity * 3 // 4, Limits(max(rows, 1), max(tokens, 2)))
