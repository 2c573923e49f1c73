"""Time the grader beside math-verify: python benchmarks/grading.py ../shared/data/traces

Every figure comes from a new process, so caches are cold. Importing the grader is timed apart;
starting our math-verify worker, where a job needs it, is inside our time.
"""

import argparse
import gzip
import json
import logging
import multiprocessing
import random
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

Job = list[tuple[str, str]]  # texts and their golds
Grader = Callable[[str, str], bool]


def ours(steps: bool) -> Grader:
    from shear_lmeval.grading import extract_answer, label_steps, math_equal

    if steps:
        return lambda step, gold: label_steps([step], gold)[0]
    return lambda response, gold: math_equal(extract_answer(response), gold)


def math_verify(steps: bool) -> Grader:
    from math_verify import parse, verify

    return lambda text, gold: verify(parse(f"${gold}$"), parse(text))


def measure(load: Callable[[bool], Grader], job: Job, steps: bool) -> tuple[float, float]:
    """Seconds to import, and seconds to grade."""
    logging.disable(logging.WARNING)
    start = time.perf_counter()
    grade = load(steps)
    loaded = time.perf_counter()
    for text, gold in job:
        grade(text, gold)
    return loaded - start, time.perf_counter() - loaded


def report(name: str, job: Job, steps: bool = False, peer: bool = True) -> None:
    times = []
    for load in (ours, math_verify) if peer else (ours,):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            times.append(pool.submit(measure, load, job, steps).result())
    cells = [f"{grading:.4f} s (+{importing:.2f} s)" for importing, grading in times]
    cells += [f"{times[1][1] / times[0][1]:.1f}x"] if peer else ["not run", ""]
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path, help="folder of .jsonl.gz files with `response` and `gold`")
    parser.add_argument("--peer-steps", type=int, default=2000, help="steps to give both graders")
    args = parser.parse_args()
    files = sorted(args.traces.glob("*.jsonl.gz"))
    if not files:
        parser.error(f"no .jsonl.gz files in {args.traces}")
    rows = [json.loads(line) for path in files for line in gzip.decompress(path.read_bytes()).splitlines()]
    traces = [(row["response"], row["gold"]) for row in rows]
    steps = [(step, gold) for text, gold in traces for step in text.split("\n\n") if step.strip()]
    steps = random.Random(0).sample(steps, min(50_000, len(steps)))

    print("| Job | Ours (+ import) | math-verify (+ import) | Speed-up |\n|---|---|---|---|")
    report(f"Grade {len(traces)} traces", traces)
    report(f"Label {len(steps):,} steps", steps, steps=True, peer=False)
    report(f"Label the first {args.peer_steps:,} of them", steps[: args.peer_steps], steps=True)
    # With its thinking left open the longest trace is dismissed at once, so make all of it count.
    text, gold = max(traces, key=lambda trace: len(trace[0]))
    text = text.replace("<|begin_of_thought|>", "").replace("<think>", "")
    for copies in 1, 10:
        response = rf"</think>\boxed{{0}} {text * copies} So the answer is \boxed{{{gold}}}."
        report(f"One response of {len(response):,} characters", [(response, gold)])
    for name, answer in [
        ("A runaway that the evaluator stops", "9^{9^{9^9}}"),
        ("The first pair that needs the worker", r"\gcd(12, 18)"),
        ("The same, when it is a runaway", r"\gcd(9^{9^{9^9}}, 18)"),
    ]:
        report(name, [(rf"\boxed{{{answer}}}", "6")], peer=False)


if __name__ == "__main__":
    main()
