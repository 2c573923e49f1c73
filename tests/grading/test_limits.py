"""Runaway answers end, are counted, and leave nothing behind."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from shear_lmeval.grading import extract_answer, math_equal, running_answer, symbolic, timeouts

NEEDS_SYMPY = (r"\gcd(12, 18)", "6")


def run(script, tmp_path):
    """Start a script that has no `__main__` guard."""
    path = tmp_path / "script.py"
    path.write_text("import os, sys\nfrom shear_lmeval.grading import *\n" + script)
    return subprocess.Popen([sys.executable, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


@pytest.mark.parametrize(
    "runaway",
    [
        "9^{9^{9^9}}",
        "(10^{10})!",
        "(" * 900 + "2+1" + ")" * 900,
        "7" * 10**6,
        r"\sum_{k=1}^{10^9} k^k",
        r"\gcd(9^{9^{9^9}}, 2)",
        r"\max(2^{2^{40}}, 3)",
        r"\sum_{k=1}^{10^5} k^k",
        r"\sum_{k=9}^{9} k^{k^{k^k}}",
    ],
    ids=lambda text: text[:20],
)
def test_a_runaway_is_unequal_counted_and_logged(runaway, caplog):
    before = timeouts()
    assert not math_equal(runaway, "2")
    assert not math_equal(runaway, "2")
    assert timeouts() == before + 2
    assert len(caplog.records) == 2


@pytest.mark.parametrize(
    ("runaway", "gold"),
    [(r"\gcd(7^{7^{7^7}}, 2)", "1"), ("x^{9^{9^9}} + 1 = y", "y = 2x"), (r"\prod_{k=1}^{10^9} k", "2")],
)
def test_a_plain_runaway_does_not_wait_for_math_verify(runaway, gold, monkeypatch):
    monkeypatch.setattr(symbolic, "verify", lambda *_: pytest.fail("math-verify was asked"))
    before = timeouts()
    assert not math_equal(runaway, gold)
    assert timeouts() == before + 1


def test_threads_get_their_own_verdicts_around_a_runaway():
    pairs = [(rf"\gcd({6 * n}, {9 * n})", str(3 * n + n % 2)) for n in range(1, 13)]
    pairs.insert(5, (r"\sum_{k=8}^{8} k^{k^{k^k}}", "2"))
    before = timeouts()
    with ThreadPoolExecutor(4) as pool:
        verdicts = list(pool.map(lambda pair: math_equal(*pair), pairs))
    assert not verdicts.pop(5)
    assert verdicts == [False, True] * 6
    assert timeouts() == before + 1


def test_an_unreadable_answer_is_no_timeout():
    before = timeouts()
    assert not math_equal(r"\sum_{", "2")
    assert timeouts() == before


@pytest.mark.parametrize(
    "piece",
    ["{", "(", "$", r"\[", r"\boxed{", r"\boxed{1}, ", "1,", "answer is ", "é", r"\pm 1", r"\text{a}"],
)
def test_a_looping_response_is_read(piece):
    for response in piece * 20_000, rf"\boxed{{{piece * 200}x^}}":
        assert not math_equal(extract_answer(response), "2")
        assert not math_equal(running_answer(response), "2")


def test_a_script_runs_once_and_imports_nothing_heavy(tmp_path):
    script = f"print(math_equal(*{NEEDS_SYMPY}), {{'torch', 'lm_eval', 'sympy'}} & set(sys.modules))"
    assert run(script, tmp_path).communicate()[0] == "True set()\n"


@pytest.mark.skipif(sys.platform == "win32", reason="no fork")
def test_a_forked_child_has_its_own_worker(tmp_path):
    script = (
        f"math_equal(*{NEEDS_SYMPY})\n"
        "if child := os.fork():\n"
        "    os.waitpid(child, 0)\n"
        r"print(math_equal(r'\gcd(4, 6)', '2'), timeouts())"
    )
    assert run(script, tmp_path).communicate()[0] == "True 0\nTrue 0\n"


@pytest.mark.parametrize("then", ["input()", r"math_equal(r'\sum_{k=9}^{9} k^{k^{k^k}}', '5'); input()"])
def test_the_worker_ends_when_its_parent_is_killed(then, tmp_path):
    with run(f"print(math_equal(*{NEEDS_SYMPY}), flush=True)\n{then}", tmp_path) as parent:
        assert parent.stdout.readline() == "True\n"
        (worker,) = psutil.Process(parent.pid).children()
        parent.kill()
    for _ in range(300):
        try:
            if worker.status() == psutil.STATUS_ZOMBIE:
                return
            worker.wait(0.1)
        except psutil.NoSuchProcess:
            return
        except psutil.TimeoutExpired:
            continue
    pytest.fail("the worker is still running")
