"""Runs a tap in a vLLM worker, on copies of the jobs that follow what the scheduler does with them."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from torch import Tensor

from shear_lmeval.engine import Job, Span, Tap
from shear_lmeval.vllm_engine.messages import Mail, Start


class Shadow:
    """One job. It begins a new life whenever vLLM feeds it from somewhere else than where it left off.

    A life is a fork of an earlier one, or of the job's parent, so the tap takes over the notes on what the
    prefix cache skips. Earlier lives are kept because the job may end while it is being fed again.
    """

    def __init__(self, start: Start, parent: "Shadow | None") -> None:
        self._start = start
        self.job = self._life(start.tokens, start.confidences.copy(), None)
        self._earlier = [parent.covering(len(parent.job.tokens) - 1)] if parent else []

    def covering(self, length: int) -> Job:
        """The latest life that has seen the first `length` tokens. Inside the prompt, any will do."""
        return next((job for job in (self.job, *self._earlier) if job.computed >= length), self.job)

    def span(self, start: int, count: int) -> Span:
        if start != (job := self.job).computed:
            notes = self.covering(start).notes
            self._earlier.insert(0, job)
            job = self.job = self._life(job.tokens, job.confidences, notes)
        job.computed = start + count
        return Span(job, start, job.tokens[start : job.computed])

    def cut(self, length: int) -> None:
        """Forgets what vLLM generated after the engine had seen enough."""
        del self.job.tokens[length:]
        del self.job.confidences[self.job.generated :]

    def _life(self, tokens: list[int], confidences: list[float], notes: Any) -> Job:
        request = self._start.request
        parent = Job(request, [], confidences=self._start.inherited, notes=notes)
        return Job(replace(request, parent=parent), tokens, confidences=confidences)


class Follower:
    def __init__(self, tap: Tap) -> None:
        self._tap = tap
        self._shadows: dict[int, Shadow] = {}
        self._due: set[int] = set()  # the layers that this pass has yet to reach
        self._rows = 0

    def read(self, mail: Mail) -> dict[int, Any]:
        """Returns the notes of the jobs that ended."""
        shadows, notes = self._shadows, {}
        for key, length in mail.ends.items():
            shadows[key].cut(length)
            self._tap.finish(job := shadows[key].covering(length - 1))
            notes[key] = job.notes
        for start in mail.starts:
            if start.key in shadows:
                shadows[start.key].cut(len(start.tokens))
            else:
                shadows[start.key] = Shadow(start, None if start.parent is None else shadows[start.parent])
        for key in mail.drops:
            del shadows[key]
        return notes

    def prepare(self, rows: Iterable[tuple[int, int, int]]) -> None:
        """Each job's key, first position and number of tokens, in the order of the batch."""
        spans = [self._shadows[key].span(start, count) for key, start, count in rows]
        self._rows, self._due = sum(len(span.tokens) for span in spans), set(self._tap.layers)
        self._tap.prepare(spans)

    def __call__(self, layer: int, hidden: Tensor) -> None:
        """In place, since a captured graph reads from a fixed address. The last rows may be padding."""
        if layer in self._due:
            self._due.remove(layer)
            rows = hidden[: self._rows]
            if (changed := self._tap(layer, rows)) is not rows:
                rows.copy_(changed)

    def collect(self, sampled: Iterable[tuple[int, int, float]]) -> None:
        """Each new token, between its job's key and the highest log-probability at its place."""
        if self._due:
            raise RuntimeError(f"vLLM ran a pass without the tap at layer {min(self._due)}")
        self._tap.collect()
        for key, token, best in sampled:
            job = self._shadows[key].job
            job.tokens.append(token)
            if job.request.confidences:
                job.confidences.append(math.exp(best))
