"""Runs many procedures in one batch, with a progress bar."""

import time
from collections.abc import Generator, Iterator, Mapping
from itertools import islice
from typing import Any, TypeVar

from tqdm import tqdm

from shear_lmeval.engine import Job, Request, Stepper, Tap
from shear_lmeval.generation.question import Instead

Key = TypeVar("Key")
Result = TypeVar("Result")


def drive(
    engine: Stepper,
    tap: Tap | None,
    procedures: Mapping[Key, Generator[list[Request], Job, Result]],
    label: str,
    quiet: bool = False,
) -> Iterator[tuple[Key, Result]]:
    """Yields each procedure's result as it ends, and drops whatever jobs it leaves behind.

    A procedure that comes to need a spare request clears the flag and yields the request again.
    """
    owners: dict[Job, Key] = {}
    held: dict[Key, dict[Request, Job]] = {key: {} for key in procedures}  # unfinished or kept
    spares: dict[Request, Key] = {}

    def start(key: Key, request: Request) -> None:
        if request not in held[key]:
            job = held[key][request] = engine.submit(request)
            owners[job] = key

    def drop(key: Key) -> None:
        for left in held[key].values():
            owners.pop(left, None)
            engine.release(left)
        held[key].clear()
        for request in [request for request, owner in spares.items() if owner == key]:
            del spares[request]

    def resume(key: Key, job: Any) -> Iterator[tuple[Key, Result]]:
        try:
            requests = procedures[key].send(job)
        except StopIteration as end:
            drop(key)
            progress.bar.update()
            yield key, end.value
            return
        if isinstance(requests, Instead):
            drop(key)
        for request in requests:
            if request.spare:
                spares[request] = key
            else:
                spares.pop(request, None)
                start(key, request)

    progress = Progress(engine, len(procedures), label, quiet)
    with progress.bar, engine.session(tap):
        for key in procedures:
            yield from resume(key, None)
        while engine.busy:
            for request in list(islice(spares, engine.idle_rows)):
                start(spares.pop(request), request)
            kept = engine.counts.kept
            for job in engine.step():
                progress.finished += engine.counts.kept > kept  # a restored job tells nothing of the pace
                if job in owners:
                    key = owners.pop(job)
                    if not job.request.keep:
                        del held[key][job.request]
                    yield from resume(key, job)
            progress.refresh()
        progress.refresh(force=True)


class Progress:
    """Time left comes from tokens, not samples, since the short samples all finish first."""

    def __init__(self, engine: Stepper, total: int, label: str, quiet: bool) -> None:
        layout = "{desc}: {n_fmt}/{total_fmt} |{bar}| {elapsed}{postfix}"
        self.bar = tqdm(total=total, desc=label, bar_format=layout, disable=quiet, mininterval=1)
        self.finished = 0
        self._engine, self._before = engine, engine.counts.kept
        self._start = self._shown = time.monotonic()

    def refresh(self, force: bool = False) -> None:
        now, tokens = time.monotonic(), self._engine.counts.kept - self._before
        if not tokens or not (force or now - self._shown >= 1):
            return
        self._shown, rate = now, tokens / max(now - self._start, 1e-9)
        usual = tokens / self.finished if self.finished else float("inf")
        left = sum(min(usual, job.tokens_left) for job in self._engine.unfinished)
        wait = f"{'about' if self.finished else 'at most'} {tqdm.format_interval(left / rate)} left"
        self.bar.set_postfix_str(f"{rate:.0f} tokens/s, {wait}")
