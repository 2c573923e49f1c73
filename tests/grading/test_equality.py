import json
import re
from pathlib import Path

import pytest

from shear_lmeval.grading import extract_answer, group_answers, math_equal

HERE = Path(__file__).parent
CASES = [  # model-written and model-labelled
    json.loads(line)
    for name in ("grader-cases.jsonl", "more-cases.jsonl")
    for line in (HERE / name).read_text("utf-8").splitlines()
]
PAIRS = [line for line in (HERE / "pairs.txt").read_text("utf-8").splitlines() if line and line[0] != "#"]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["kind"])
def test_grader_cases(case):
    assert math_equal(extract_answer(case["response"]), case["gold"]) is case["equal"]


@pytest.mark.parametrize("pair", PAIRS)
def test_pairs_boxed_and_in_both_orders(pair):
    answer, sign, gold = re.split(" ([=!]=) ", pair)
    assert math_equal(extract_answer(rf"So we get $\boxed{{{answer}}}$."), gold) is (sign == "==")
    assert math_equal(gold, answer) is (sign == "==")  # votes compare in either order


@pytest.mark.parametrize(
    ("prediction", "gold", "columns", "equal"),
    [
        ("18.75", r"$18.8^{\circ}$", {"tolerance": 0.1}, True),
        ("18.7", "18.8", {"tolerance": 0.1}, True),
        ("18.69", "18.8", {"tolerance": 0.1}, False),
        (r"\sqrt{2}", "1.41", {"tolerance": 0.01}, True),
        (r"\sqrt{2}", "1.41", {"tolerance": 0.001}, False),
        ("0.449, 1.682", "$1.68,0.45$", {"tolerance": 0.01}, True),
        ("x + 0.001", "x", {"tolerance": 0.01}, False),
        (r"45 \text{ minutes}", "45", {"unit": "minute"}, True),
        (r"45 \text{ hours}", "45", {"unit": "minute"}, False),
        ("166 cm^2", "$166$", {"unit": "$cm^2$"}, True),
        (r"166\,\mathrm{m}^2", "$166$", {"unit": "$cm^2$"}, False),
        (r"\frac{600}{7} km/h", r"$\frac{600}{7}$", {"unit": "km/h"}, True),
        ("7 m", "7", {"unit": "m"}, True),
        ("0.042", "4.2", {"unit": "%"}, True),
        (r"4.2\%", "4.2", {"unit": "%"}, True),
        ("420", "4.2", {"unit": "%"}, False),
        (r"0.042\%", "4.2", {"unit": "%"}, False),
        (r"\frac{11\pi}{45}", "$44$", {"unit": r"$^{\circ}$"}, True),
        (r"90^\circ, 90^\circ", r"$\angle B E A_{1}=90$,$\angle A E B_{1}=90$", {"unit": r"^{\circ}"}, True),
    ],
)
def test_tolerance_and_unit(prediction, gold, columns, equal):
    assert math_equal(prediction, gold, **columns) is equal


@pytest.mark.parametrize(("prediction", "gold"), [(None, "0"), ("", ""), (" ", "0"), ("$$", r"\text{}")])
def test_nothing_equals_nothing(prediction, gold):
    assert not math_equal(prediction, gold)


def test_group_answers():
    answers = ["3", None, r"\frac12", "3.0", "x+1", "0.5", None, "1+x", "3"]
    assert group_answers(answers) == [0, None, 2, 0, 4, 2, None, 4, 0]


def test_groups_do_not_chain():
    # "5" equals both, but metres are not centimetres.
    assert group_answers([r"5 \text{ m}", "5", r"5 \text{ cm}"]) == [0, 0, 2]
