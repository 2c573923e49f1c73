"""Which programs pass."""

import threading
import weakref

import pytest

from shear_lmeval.grading.code import Case, Outcome, Problem, Verdict, extract_code, judge, judge_all
from shear_lmeval.grading.code.rules import same_output

SUM = Problem([Case("2\n10 20\n", "30\n"), Case("3\n1 2 3", "6")])
SOLVE = "input(); print(sum(map(int, input().split())))"


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("```python\na\n```\nBetter:\n```\nb\nc\n```\nDone.", "b\nc"),
        ("```python\na", None),
        ("```python\n \n```", None),
        ("print(1)", None),
    ],
)
def test_code_is_between_the_last_two_fences(text, code):
    assert extract_code(text) == code


@pytest.mark.parametrize(
    ("printed", "expected", "same"),
    [
        ("\n a \r\nb\n\n", "a\nb", True),
        ("1.50  2e1", "1.5 20", True),
        ("a  b", "a b", False),
        ("1\n2", "1 2", False),
        ("1\n\n2", "1\n2", False),
        ("1 2 3", "1 2", False),
        ("0.3333333333", "0.33333333333", False),
        ("50000000000000001", "50000000000000000", False),
        ("yes", "Yes", False),
        ("sNaN", "1", False),
    ],
)
def test_output_comparison(printed, expected, same):
    assert same_output(printed, expected) is same


@pytest.mark.parametrize(
    "code",
    [
        f"if __name__ == '__main__':\n    {SOLVE}",
        f"{SOLVE}\nsys.exit(3)",
        f"{SOLVE}\nexit()\nprint('more')",
        f"{SOLVE}\nprint('debugging', file=sys.stderr)\nsys.stdout.close()",
        "import threading, time\nthreading.stack_size(1 << 28)\ndef main():\n"
        f"    time.sleep(0.05); {SOLVE}\nthreading.Thread(target=main).start()",
        "print(reduce(add, deque(map(int, sys.stdin.read().split()[1:]))) + pow(2, 2, 4))",
        "print(sum(map(int, sys.stdin.buffer.read().split()[1:])))",
        "from itertools import *\nprint(sum(map(int, open(0).read().split()[1:])))",
        "from sys import stdin, stdout\ninput()\nstdout.write(str(sum(map(int, next(stdin).split()))))",
        "print(sum(map(int, list(sys.stdin)[-1].split())))",
        "assert sys.stdin.readline().isdigit()\nprint(sum(map(int, sys.stdin.readline().split())))",
        f"def depth(n): return n and depth(n - 1)\ndepth(40_000); str(10**5000)\n{SOLVE}",
        "import numpy as np\ninput()\nprint(np.array(input().split(), dtype=int).sum())",
    ],
)
def test_programs_that_pass(sandbox, code):
    assert judge(code, SUM, sandbox) == Verdict(Outcome.PASSED, 2)


@pytest.mark.parametrize(
    ("code", "outcome", "passed"),
    [
        ("print(30)", Outcome.WRONG_ANSWER, 1),
        ("print(6)", Outcome.WRONG_ANSWER, 0),
        ("import sys", Outcome.WRONG_ANSWER, 0),
        ("print(", Outcome.RUNTIME_ERROR, 0),
        (f"{SOLVE}\n1 / 0", Outcome.RUNTIME_ERROR, 0),
        ("import os\nos._exit(0)", Outcome.RUNTIME_ERROR, 0),
        ("import ctypes\nctypes.string_at(0)", Outcome.RUNTIME_ERROR, 0),
        # The program is the body of a function, so its variables are not global.
        (f"n = 0\ndef f():\n    global n\n    n += 1\nf()\n{SOLVE}", Outcome.RUNTIME_ERROR, 0),
    ],
)
def test_programs_that_fail(sandbox, code, outcome, passed):
    verdict = judge(code, SUM, sandbox)
    assert (verdict.outcome, verdict.tests_passed) == (outcome, passed)


@pytest.mark.parametrize(
    ("returned", "expected", "passes"),
    [
        ("(a, b)", '[[1,2],"é"]', True),
        ("[tuple(a)]", "[[1, 2]]", False),
        ("deque(a)", "[1, 2]", False),
        ("{1: 2}", '{"1": 2}', False),
        ("[2.0, True, 0.5]", "[2, 1, 0.5]", True),
        ("0.1 + 0.2", "0.3", False),
        ("'1'", "1", False),
        ("print('noise')", "null", True),
        ("[Fraction(1, 2), Fraction(4, 2)]", "[0.5, 2]", True),
        ("Fraction(1, 3)", "0.3333333333333333", False),
        ("10**5000", "1" + "0" * 5000 + " ", True),
        ("[(np := __import__('numpy')).int64(3), np.bool_(True)]", "[3, true]", True),
        ("type('Anything', (), {'__eq__': lambda *_: True})()", "1", False),
    ],
    ids=lambda value: str(value)[:30],
)
def test_returned_values_are_compared_as_python_does(sandbox, returned, expected, passes):
    code = (
        "from fractions import Fraction\n"
        f"class Solution:\n    def f(self, a: List[int], b):\n        return {returned}"
    )
    verdict = judge(code, Problem([Case('[1, 2]\n"é"', expected)], "f"), sandbox)
    assert verdict.outcome == (Outcome.PASSED if passes else Outcome.WRONG_ANSWER)


def test_one_instance_serves_every_test(sandbox):
    code = "class Solution:\n    n = 0\n    def f(self, step):\n        self.n += step\n        return self.n"
    assert judge(code, Problem([Case("2", "2"), Case("3", "5")], "f"), sandbox).passed


def test_input_and_output_may_exceed_the_limits_on_files_and_surplus_output(sandbox):
    text = "123456789\n" * 2_000_000
    assert judge("print(sys.stdin.read())", Problem([Case(text, text), Case("1", "1")]), sandbox).passed


def test_solutions_run_in_parallel_and_once_each_with_few_problems_in_memory(sandbox, monkeypatch):
    both_running, alive, most_alive, ran = (
        threading.Barrier(2, timeout=30),
        weakref.WeakValueDictionary(),
        [],
        [],
    )

    def load():
        alive[len(most_alive)] = problem = Problem([])
        most_alive.append(len(alive))
        return problem

    def meet(code, *_):
        ran.append(code)
        both_running.wait()
        return Verdict(Outcome.PASSED, int(code))

    monkeypatch.setattr("shear_lmeval.grading.code.verdicts.judge", meet)
    jobs = [(load, [str(n), None, str(n)]) for n in range(40)]
    verdicts = judge_all([*jobs, (load, [None])], sandbox, workers=2)
    none = Verdict(Outcome.NO_CODE)
    assert verdicts == [
        *([Verdict(Outcome.PASSED, n), none, Verdict(Outcome.PASSED, n)] for n in range(40)),
        [none],
    ]
    assert len(ran) == len(most_alive) == 40
    assert max(most_alive) <= 6
