"""Decides which tokens each pass feeds, and who holds the KV blocks. Touches no tensors."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from shear_lmeval.engine.request import Job, Span
from shear_lmeval.engine.store import BLOCK, Store, blocks_for
from shear_lmeval.errors import ShearError

ADMIT_BELOW = 0.8  # of the store: the rest is room for running jobs to grow


@dataclass(frozen=True)
class Limits:
    rows: int
    tokens: int  # per pass


class Scheduler:
    def __init__(self, store: Store, limits: Limits, draft: Callable[[Job, int], list[int]] | None) -> None:
        self.store, self.limits, self._draft = store, limits, draft
        self.most_blocks = store.capacity
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []  # oldest first
        self.kept: list[Job] = []  # finished, and holding blocks for their forks
        self.evictions = 0
        self._tokens = 0  # left in this pass

    def schedule(self) -> list[Span]:
        self._tokens = self.limits.tokens
        spans: list[Span] = []
        evictions = self.evictions
        while len(spans) < len(self.running):
            span = self._span(self.running[len(spans)])
            if span.end <= len(span.job.blocks) * BLOCK or self._reserve(span):
                spans.append(span)
        while self.waiting and self._tokens > 1 and len(self.running) < self.limits.rows:
            if (spans and self.evictions > evictions) or not self._admit(spans[-1] if spans else None):
                break
            span = self._span(self.running[-1])
            span.job.blocks = self.store.extend(span.job.blocks, span.end)
            spans.append(span)
        return spans

    def retire(self, job: Job) -> None:
        """Takes a finished job out of the batch."""
        self.running.remove(job)
        job.stream, job.spelled = None, ""
        if job.request.keep:
            self.kept.append(job)
        else:
            self._drop(job)

    def remove(self, job: Job) -> None:
        for jobs in (self.running, self.kept, self.waiting):
            if job in jobs:
                jobs.remove(job)
                break
        self._drop(job)

    def evict(self, job: Job) -> None:
        """Frees its blocks. Its tokens stay, and are fed again in one go when it is next needed."""
        self.remove(job)
        self.evictions += 1
        if not job.finish:
            job.notes = None
            self.waiting.appendleft(job)

    def reset(self, capacity: int, limits: Limits) -> None:
        """Evicts every job and gives the store's memory back."""
        for job in reversed(self.kept + self.running):
            self.evict(job)
        self.store, self.limits = Store(capacity), limits

    def _span(self, job: Job) -> Span:
        tokens = job.tokens[job.computed : job.computed + max(1, self._tokens)]
        if job.computed + len(tokens) == len(job.tokens):
            if job.finish or job.scoring:
                tokens.pop()
            elif self._draft and self.store.free > len(self.running) + 1:
                tokens += self._draft(job, min(self._tokens - len(tokens), job.tokens_left - 1))
        self._tokens -= (
            len(tokens) - 1
        )  # a job's first token is free, so that prompts never starve the others
        return Span(job, job.computed, tokens)

    def _reserve(self, span: Span) -> bool:
        """Makes room for a running job's span, at the cost of the youngest job, which may be itself."""
        job = span.job
        while blocks_for(span.end) - len(job.blocks) > self.store.free:
            if len(self.running) == 1:
                self._make_room(job)
            else:
                self.evict(youngest := self.running[-1])
                if youngest is job:
                    return False
        job.blocks = self.store.extend(job.blocks, span.end)
        return True

    def _admit(self, last: Span | None) -> bool:
        job, parent = self.waiting[0], self.waiting[0].request.parent
        if parent and parent in self.running:
            return False
        if parent and parent.request.keep and parent not in self.kept:
            job = parent  # evicted: compute it again once, not once for each fork
        while True:
            donor, shared = self._donor(job, last)
            needed = blocks_for(len(job.tokens)) - shared // BLOCK
            if self.running or needed <= self.store.free:
                break
            self._make_room(job)
        # Kept blocks do not grow, and only running their forks can free them.
        kept = min(self.store.used, sum(len(j.blocks) for j in self.kept))
        if self.running and self.store.used + needed >= kept + ADMIT_BELOW * (self.store.capacity - kept):
            return False
        if donor:
            job.blocks, job.computed = self.store.share(donor.blocks, shared), shared
        if job is not parent:
            self.waiting.popleft()
        self.running.append(job)
        return True

    def _donor(self, job: Job, last: Span | None) -> tuple[Job | None, int]:
        """The job whose leading keys and values this one can use, and how many."""
        donor, limit = job.request.parent, min(job.first_logit, job.to_feed - 1)
        if donor and donor in self.kept:
            limit = min(limit, donor.computed)
        elif last:
            # Every layer writes before it reads, so tokens that this same pass feeds can be shared too.
            donor = last.job
            limit = min(limit, len(job.request.prompt), len(donor.request.prompt), last.end)
        else:
            return None, 0
        ours, theirs = job.tokens[:limit], donor.tokens[:limit]
        return donor, limit if ours == theirs else int(np.argmax(np.array(ours) != np.array(theirs)))

    def _make_room(self, job: Job) -> None:
        """For a job that runs alone."""
        if self.kept:
            self.evict(min(self.kept, key=lambda kept: kept is job.request.parent))
        elif self.store.capacity < self.most_blocks:
            self.store.capacity += 1
        else:
            raise ShearError(f"there is not enough memory for one sequence of {len(job.tokens)} tokens")

    def _drop(self, job: Job) -> None:
        self.store.release(job.blocks)
        job.blocks, job.computed = job.blocks[:0], 0
