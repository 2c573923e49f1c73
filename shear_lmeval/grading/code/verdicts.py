"""Give solutions their verdicts, in parallel."""

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

import psutil

from shear_lmeval.grading.code.process import Failure, Limits, Outcome, solution_process
from shear_lmeval.grading.code.rules import same_output, same_value
from shear_lmeval.grading.code.sandbox import Sandbox

ATTEMPTS = 3  # when the sandbox fails; a solution's own failure is final
MOST_WORKERS = 32
DEFAULT_LIMITS = Limits()


@dataclass(frozen=True)
class Case:
    input: str
    output: str


@dataclass(frozen=True)
class Problem:
    cases: Sequence[Case]
    function: str | None = None  # the method to call; None for a program that reads stdin


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    tests_passed: int = 0
    detail: str = ""

    @property
    def passed(self) -> bool:
        return self.outcome is Outcome.PASSED


def judge(code: str, problem: Problem, sandbox: Sandbox, limits: Limits = DEFAULT_LIMITS) -> Verdict:
    """Run the tests in order, in one process as the official runner does, until one fails."""
    for _ in range(ATTEMPTS):
        verdict = _attempt(code, problem, sandbox, limits)
        if verdict.outcome is not Outcome.SANDBOX_ERROR:
            break
    return verdict


def _attempt(code: str, problem: Problem, sandbox: Sandbox, limits: Limits) -> Verdict:
    passed = 0
    try:
        with solution_process(sandbox, limits, problem.function) as process:
            process.ask(code)
            for case in problem.cases:
                reply = process.ask(case.input, len(case.output))
                if not (
                    same_value(reply.returned, case.output)
                    if problem.function
                    else same_output(reply.stdout, case.output)
                ):
                    raise Failure(Outcome.WRONG_ANSWER)
                passed += 1
    except Failure as failure:
        return Verdict(failure.outcome, passed, str(failure))
    return Verdict(Outcome.PASSED, passed)


def judge_all(
    jobs: Iterable[tuple[Callable[[], Problem], Sequence[str | None]]],
    sandbox: Sandbox,
    limits: Limits = DEFAULT_LIMITS,
    workers: int | None = None,
) -> list[list[Verdict]]:
    """Each job is a problem's loader and its solutions, with None for a response that has no code.

    A problem is loaded when its turn comes and dropped after its last solution. Identical solutions run once.
    """
    workers = workers or _worker_count(limits)
    submitted: list[list[Future[Verdict] | None]] = []
    pending: set[Future[Verdict]] = set()
    with ThreadPoolExecutor(workers) as pool:
        for load, codes in jobs:
            futures: dict[str | None, Future[Verdict]] = {}
            if distinct := [code for code in dict.fromkeys(codes) if code is not None]:
                problem = load()
                for code in distinct:
                    if len(pending) > workers:
                        pending = wait(pending, return_when=FIRST_COMPLETED).not_done
                    futures[code] = pool.submit(judge, code, problem, sandbox, limits)
                    pending.add(futures[code])
            submitted.append([futures.get(code) for code in codes])
    return [[future.result() if future else Verdict(Outcome.NO_CODE) for future in row] for row in submitted]


def _worker_count(limits: Limits) -> int:
    """This process's share of the cores, or fewer if that many solutions could exhaust the memory."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    fitting = psutil.virtual_memory().available // limits.memory
    return max(1, min(cores, fitting, MOST_WORKERS) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
