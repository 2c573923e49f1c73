"""One solution's process, seen from outside: start it, feed it, hold it to its limits, end it."""

import os
import selectors
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from enum import StrEnum, auto
from pathlib import Path

import psutil

from shear_lmeval.grading.code.sandbox import Sandbox

MIB = 1 << 20
TICK = 0.05  # seconds between looks at a running solution
START_SECONDS = 60
STARVED = 20  # a test has waited this many times its limit for a processor: the machine's fault


@dataclass(frozen=True)
class Limits:
    seconds: float = 6  # for each test
    memory: int = 4096 * MIB  # of address space
    output: int = 16 * MIB  # for each test, beyond twice the expected output
    scratch: int = 16 * MIB
    threads: int = 64


class Outcome(StrEnum):
    PASSED = auto()
    NO_CODE = auto()
    WRONG_ANSWER = auto()
    RUNTIME_ERROR = auto()
    TIME_LIMIT = auto()
    MEMORY_LIMIT = auto()
    OUTPUT_LIMIT = auto()
    THREAD_LIMIT = auto()
    SANDBOX_ERROR = auto()  # says nothing about the solution


REPORTED_BY_WORKER = (Outcome.WRONG_ANSWER, Outcome.RUNTIME_ERROR, Outcome.MEMORY_LIMIT)


class Failure(Exception):
    def __init__(self, outcome: Outcome, detail: str = "") -> None:
        super().__init__(detail)
        self.outcome = outcome


@dataclass(frozen=True)
class Reply:
    stdout: str
    returned: str  # as JSON


@contextmanager
def solution_process(sandbox: Sandbox, limits: Limits, function: str | None) -> Iterator["SolutionProcess"]:
    """A confined worker that awaits its code. Afterwards, the process and its files are gone."""
    try:
        with ExitStack() as cleanup:
            yield SolutionProcess(sandbox, limits, function, cleanup)
    except (OSError, psutil.Error) as error:
        raise Failure(Outcome.SANDBOX_ERROR, str(error)) from error


class SolutionProcess:
    def __init__(self, sandbox: Sandbox, limits: Limits, function: str | None, cleanup: ExitStack) -> None:
        self._limits = limits
        self._folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="shear-"))).resolve()
        self._input = cleanup.enter_context((self._folder / "input").open("wb"))
        self._worker: psutil.Process | None = None
        with ExitStack() as handed_over:
            control, self._control = _pipe(handed_over, cleanup)
            self._replies, replies = _pipe(cleanup, handed_over)
            stdin = handed_over.enter_context((self._folder / "input").open("rb"))
            settings = {"control": control, "replies": replies, "function": function}
            settings |= {"memory": limits.memory, "scratch": limits.scratch}
            self._started = sandbox.start(self._folder, settings, stdin, [control, replies])
        cleanup.enter_context(self._started)
        cleanup.callback(self._end)
        assert self._started.stdout
        self._stdout = self._started.stdout.fileno()
        self._selector = cleanup.enter_context(selectors.DefaultSelector())
        for descriptor in (self._stdout, self._replies):
            self._selector.register(descriptor, selectors.EVENT_READ)
        self._next_look = 0.0
        self._receive(MIB)
        self._worker = psutil.Process(sandbox.worker_pid(self._folder, self._started))

    def ask(self, text: str, expected_size: int = 0) -> Reply:
        """Send the code, or after that a test's input."""
        self._input.seek(0)
        self._input.write(text.encode(errors="replace"))
        self._input.truncate()
        with suppress(BrokenPipeError):  # `_receive` says how it died
            os.write(self._control, b".")
        return self._receive(self._limits.output + 2 * expected_size)

    def _receive(self, most: int) -> Reply:
        stdout, reply = bytearray(), bytearray()
        received = {self._stdout: stdout, self._replies: reply}
        clock = _Clock(self._worker, self._limits.seconds)
        while True:
            replied = reply.endswith(b"\n")
            ready = self._selector.select(0 if replied else TICK)
            for key, _ in ready:
                if chunk := os.read(key.fd, 1 << 16):
                    received[key.fd] += chunk
                else:
                    self._selector.unregister(key.fd)
            if len(stdout) + len(reply) > most:
                raise Failure(Outcome.OUTPUT_LIMIT)
            if not ready and replied:  # the worker flushes before it replies, so stdout is complete
                break
            if not self._selector.get_map() and not reply.endswith(b"\n"):
                with suppress(subprocess.TimeoutExpired):  # it may have closed its pipes and carried on
                    raise self._death(self._started.wait(TICK), stdout)
            if time.monotonic() >= self._next_look:
                self._next_look = time.monotonic() + TICK
                with suppress(psutil.NoSuchProcess):  # the pipes are about to say so
                    self._check_usage()
                    clock.check()
        status, _, rest = reply.decode(errors="replace").rstrip("\n").partition(" ")
        if status != "ok":
            raise Failure(
                Outcome(status) if status in REPORTED_BY_WORKER else Outcome.RUNTIME_ERROR, rest[:200]
            )
        return Reply(stdout.decode(errors="replace"), rest)

    def _death(self, status: int, stdout: bytearray) -> Failure:
        if not self._worker:
            last_line = stdout.decode(errors="replace").strip().rpartition("\n")[2]
            return Failure(Outcome.SANDBOX_ERROR, last_line or f"the worker exited with status {status}")
        if status in (-signal.SIGKILL, 128 + signal.SIGKILL):  # a solution can send no signal
            return Failure(Outcome.SANDBOX_ERROR, "killed from outside, perhaps for lack of memory")
        return Failure(Outcome.RUNTIME_ERROR, f"exited with status {status}")

    def _check_usage(self) -> None:
        """The limits that no rlimit can set for every user."""
        if self._worker and self._worker.num_threads() > self._limits.threads:
            raise Failure(Outcome.THREAD_LIMIT)
        used = 0
        for path in (self._folder / "scratch").iterdir():  # flat, as a solution cannot make folders
            with suppress(FileNotFoundError):
                used += max(path.lstat().st_size, 4096)
        if used > self._limits.scratch:
            raise Failure(Outcome.OUTPUT_LIMIT, "filled its scratch folder")

    def _end(self) -> None:
        if self._worker and self._worker.pid != self._started.pid:
            with suppress(psutil.NoSuchProcess, subprocess.TimeoutExpired):
                self._worker.kill()  # first, so that bubblewrap is there to reap it
                self._started.wait(START_SECONDS)
        with suppress(ProcessLookupError, PermissionError):  # macOS says the latter of a group of zombies
            os.killpg(self._started.pid, signal.SIGKILL)


class _Clock:
    """Counts the time that a solution computes or sleeps, but not its wait for a busy machine's processor."""

    def __init__(self, worker: psutil.Process | None, limit: float) -> None:
        self._worker, self._limit = worker, limit
        self._began = self._looked = time.monotonic()
        self._processor = self._processor_time()
        self._used = 0.0

    def _processor_time(self) -> float:
        with suppress(psutil.NoSuchProcess):
            return sum(self._worker.cpu_times()[:2]) if self._worker else 0
        return 0

    def check(self) -> None:
        now, processor = time.monotonic(), self._processor_time()
        if now - self._began > (STARVED * self._limit if self._worker else START_SECONDS):
            raise Failure(Outcome.SANDBOX_ERROR, "the machine is too busy to run it")
        if processor > self._processor:
            self._used += processor - self._processor
        elif self._worker and self._worker.status() != psutil.STATUS_RUNNING:
            self._used += min(now - self._looked, 2 * TICK)  # any longer, and it was waiting for us
        self._looked, self._processor = now, processor
        if self._used > self._limit:
            raise Failure(Outcome.TIME_LIMIT)


def _pipe(closes_reader: ExitStack, closes_writer: ExitStack) -> tuple[int, int]:
    reader, writer = os.pipe()
    closes_reader.callback(os.close, reader)
    closes_writer.callback(os.close, writer)
    return reader, writer
