import random

import pytest

from shear_lmeval.grading import extract_answer, label_steps, last_boxed, math_equal, running_answer

ANSWERS = [
    # Thinking.
    ("<think>\\boxed{1}</think>The total is 2.", "2"),
    ("<think>a</think>\\boxed{1}<think>b</think>\\boxed{2}", "2"),
    ("<|begin_of_thought|>\\boxed{1}<|end_of_thought|><|begin_of_solution|>It is 2.<|end_of_solution|>", "2"),
    ("<think>no</think><answer>42</answer>", "42"),
    ("Okay, so I add. Wait, no. It is 9.\n\n**Final Answer**\n\\[\\boxed{9}\\]", "9"),
    ("Okay, so I add. Wait, no.\n\nSo the answer is 9.", "9"),
    ("Okay, let's solve it. She has 4 + 5 = 9 apples.", "9"),
    # Boxes.
    (r"\boxed{\boxed{7}}", "7"),
    (r"$\boxed 7$", "7"),
    (r"$\boxed{\left\{1, 2\right\}}$", r"\{1,2\}"),
    (r"\boxed{\emptyset}", r"\{\}"),
    (r"It is \boxed{7}. I put it in \boxed{} as asked.", "7"),
    (r"I must use \boxed{}. The answer is 7.", "7"),
    (r"\boxed{7} \boxed{7} \boxed{7} \boxed{7", "7"),
    (r"\boxed{0.5}, $\boxed{\frac12}$", "0.5"),
    (r"The roots are $\boxed{2}$ and $\boxed{-3}$.", "-3, 2"),
    (r"So $x = \boxed{2}$, $y = \boxed{5}$.", "(2, 5)"),
    (r"It is \boxed{7}, not \boxed{8}.", "7"),
    (r"So \boxed{7}. That was wrong. The final answer is 8.", "8"),
    (r"So \boxed{7}. The answer is 3 more than before.", "7"),
    (r"$\boxed{\frac12}$. The final answer is 50% of the whole, as boxed.", r"\frac12"),
    (r"We get $\boxed{12}$, so the answer is (C).", "12"),
    (r"We get $\boxed{12}$, so the answer is (C).", "C"),
    (r"\boxed{3} million", "3"),
    (r"\boxed{B}. Option A is wrong, and the other option is D.", "B"),
    ("The pairs are:\n1. $\\boxed{(1,2)}$\n2. $\\boxed{(3,4)}$", "(3,4), (1,2)"),
    ("- **Maximum value:** $\\boxed{84}$\n- **Minimum value:** $\\boxed{69}$", "69, 84"),
    (r"So $f(x) = \boxed{x}$ and $f(x) = \boxed{2-x}$.", "f(x)=x, f(x)=2-x"),
    (r"The radius is $\boxed{3}$ and the area is $\boxed{9\pi}$.", r"9\pi"),
    # Letters.
    ("The correct answer is (D) 4.5 eV.", "D"),
    ("The correct option is **C**.", "C"),
    ("**Answer:** A", "A"),
    ("**Answer**: (a)", "A"),
    ("ANSWER: $B$", "B"),
    ("Answer:\nB. The ring opens.", "B"),
    ("The answer is A because it is planar.", "A"),
    ("The answer is option D.", "D"),
    ("Hence option (B) is correct.", "B"),
    ("That leaves one.\n\n**C**", "C"),
    ("C", "C"),
    ("I would choose (B).", "B"),
    ("The answer is B, and C is wrong.", "B"),
    ("The answer is A. No: the answer is C.", "C"),
    # No box.
    ("The answer is: $-\\frac{1}{2}$", "-0.5"),
    ("The final answer is 1,250 dollars. I hope it is correct.", "1250"),
    ("The answer is 2√3.", r"2\sqrt3"),
    ("The answer is 3 sqrt(2).", r"3\sqrt2"),
    ("The answer is 2 1/2.", "2.5"),
    ("The answer is x^2 + 3x - 1.", "x^2+3x-1"),
    ("The answer is (3, -4).", "(3,-4)"),
    ("The answer is 2, 3 and 5.", "5,3,2"),
    ("The answer is x = 2 or x = 3.", "3,2"),
    ("The answer is x > 3.", r"(3,\infty)"),
    ("The answer is 5, not 6.", "5"),
    ("The answer is 12 (since 3 x 4).", "12"),
    ("The answer is approximately 4.5.", "4.5"),
    ("The answer is twelve.", "12"),
    ("The answer is Evelyn.", r"\text{Evelyn}"),
    ("The answer is 3 million.", "3000000"),
    ("The answer to the problem is 40%.", "40"),
    ("### Final Answer\n\n17", "17"),
    ("答案是 42。", "42"),
    ("#### 1. Add\nWe add 3 and 4.\n#### 2. Finish\nShe has 7.", "7"),
    ("He pays $5 for one and $12 in total.", "12"),
    ("She earns $18 in 3 days.", "18"),
    ("It takes her 5 hours to read 100 pages.", "5"),
    ("The cost of the 3 books is $45.", "45"),
    ("There are **14** left after 2 days.", "14"),
    ("She has 18 eggs.\n\nLet me know if you have other questions!", "18"),
    ("She has 18 eggs. Would you like to see another way?", "18"),
    ("The total is 16 - 3 - 4 = 9", "9"),
    ("The total is 9 eggs", "9"),
    ("The temperature is -4 degrees.", "-4"),
    ("The change is -$20.", "-20"),
    ("Thus\n\\[\nx = \\frac{6}{4} = \\frac{3}{2}\n\\]", "1.5"),
    ("So $\\frac{3}{4}$ is the value of $x$.", "0.75"),
    ("In 2020, 15 were sold.", "15"),
    ("He ends with 6 (he began with 10).", "6"),
    ("He finishes in 3 hours.", "3"),
    ("She is 12 years old on her 2nd visit.", "12"),
    ("Final answer: There are 50 integers between 300 and 500 whose digits add up to 16.", "50"),
    ("There are 12 valid 3-word sentences.", "12"),
    ("So there are 4 solutions to $x^2 + y^2 = 1$.", "4"),
    ("There are 3 boxes of 12, so she has 36.", "36"),
    ("Since there are 9 eggs she makes $18.", "18"),
    ("Therefore, 12 is the least number divisible by 3 and 4.", "12"),
    ("The sum of the roots of $x^2 - 5x = 6$ is 5.", "5"),
    ("The probability is 0.75, or 75%.", r"\frac34"),
    ("The answer is 3/4 or 0.75.", "0.75"),
    ("42", "42"),
]
NO_ANSWERS = [
    "<think>The answer is 5.",
    "<think>a</think>\\boxed{1}<think>But",
    "<think>\\boxed{5}</think>",
    "<|begin_of_thought|>So it is \\boxed{5}.",
    "Okay, so I need the sum. It might be 4. Then we have 5.",
    "Okay, so I get \\boxed{33}. Wait, the events overlap. That leaves 12.",
    "Let me think. Hmm, the answer is 5.\n\nBut the sum of the first two is",
    "First we add 3 and 4 to get 7, and then we multiply by",
    "We have 12 + 5 =",
    "The answer is \\boxed{12",
    "The answer is 12, so we write \\boxed{",
    r"\boxed{ }",
    r"\boxed{\ldots}",
    r"With 3 cases, \boxed{\text{your answer}}",
    r"\boxed{\phantom{5}}",
    r"The answer is not \boxed{5}.",
    r"It is either \boxed{5} or \boxed{6}.",
    "The answer is 5 or 6.",
    "The answer is 5, or maybe 6.",
    "The answer is either 5 or 6.",
    "The answer is between 5 and 6.",
    "The answer is greater than 5.",
    "The answer is at least 5.",
    "The answer isn't 5.",
    "The answer cannot be 5.",
    "Maybe the answer is 5.",
    "Is the answer 5?",
    "It could be 5, but I am not sure.",
    "I tried 5. I could not solve it.",
    "I am unable to determine the value for n = 5.",
    "The answer is A or B.",
    "Answer: (A)/(B)",
    "The answer is not C.",
    "Answer: A catalyst is needed.",
    "The probability is 0.75, or 7.5%.",
    "The price of the 3 items cannot be determined.",
    "Error code: 500 - {'error': {'message': 'Internal Server Error'}}",
]


@pytest.mark.parametrize(("response", "gold"), ANSWERS)
def test_answer(response, gold):
    assert math_equal(extract_answer(response), gold), extract_answer(response)


@pytest.mark.parametrize("response", NO_ANSWERS)
def test_no_answer(response):
    assert extract_answer(response) is None


def test_the_prompt_can_open_the_thinking():
    opened = "<|User|>What is 2 + 3?<|Assistant|><think>\n"
    assert extract_answer(r"It is \boxed{5}.", prompt=opened) is None
    assert extract_answer(r"So 4.</think>It is \boxed{5}.", prompt=opened) == "5"
    assert extract_answer(r"It is \boxed{5}.", prompt=opened + "\n</think>\n\n") == "5"
    assert extract_answer(r"It is \boxed{5}.", prompt=opened + "Let me reason. " * 40) is None


def test_only_a_box_counts_when_cut_off():
    assert extract_answer("The answer is 5.", cut_off=True) is None
    assert extract_answer(r"It is \boxed{5}. It is 6. It is", cut_off=True) == "5"
    assert extract_answer(r"Wait, it is \boxed{5}.", cut_off=True) is None


@pytest.mark.parametrize(
    "response",
    [
        "She has 4 + 4 = 8. Wait, one more is hidden. So she has 9 apples.",
        r"Wait, I must add one. She earns \boxed{9} dollars every day",
        "First we add.\n\nThen she has a grand total of 9 red apples",
    ],
)
def test_a_response_known_to_have_finished_is_not_taken_for_a_cut(response):
    assert extract_answer(response) is None
    assert extract_answer(response, cut_off=False) == "9"
    assert extract_answer("<think>" + response, cut_off=False) is None


@pytest.mark.parametrize("cut_off", [None, False, True])
def test_an_empty_or_broken_response_is_never_an_error(cut_off):
    for response in ("", " \n", "<think>7</think>", "<think>7</think>\n\n"):
        assert extract_answer(response, cut_off=cut_off) is None
    pieces = [*" \n.,:=$(){}\\*-1A", "\n\n", r"\boxed{", "</think>", "<think>", "The answer is", "Wait", "or"]
    rng = random.Random(0)
    for _ in range(5000):
        answer = extract_answer("".join(rng.choices(pieces, k=rng.randint(1, 6))), cut_off=cut_off)
        assert answer is None or answer.strip()


def test_own_marker():
    assert extract_answer(r"\boxed{4} [END] It is 5.", think_end="[END]") == "5"
    assert extract_answer(r"<plan>\boxed{4}", think_end="</plan>") is None
    assert extract_answer(r"\boxed{4}", think_end="</plan>") == "4"


@pytest.mark.parametrize(
    ("text", "content"),
    [
        (r"$\boxed{1}$ then $\boxed{\frac{1}{\sqrt{2}}}$.", r"\frac{1}{\sqrt{2}}"),
        (r"so $\boxed 2$.", "2"),
        (r"\boxed{\left\{ x \right.}", r"\left\{ x \right."),
        (r"\boxed{1 and then \fbox{3}", "3"),
        (r"\boxed{}", None),
        ("no box", None),
    ],
)
def test_last_boxed(text, content):
    assert last_boxed(text) == content


@pytest.mark.parametrize(
    ("step", "answer"),
    [
        (r"So \boxed{12}, which uses all 3 colours.", "12"),
        ("I think the answer is 12, as 3 of them repeat.", "12"),
        (r"I had \boxed{12}, but the answer is 13.", "13"),
        ("Maybe the answer is 12, as 3 of them repeat?", "12"),
        ("Then 3 * 4 = 12 and 12 - 5 = 7.", "7"),
        (r"Thus \( p = \frac{3}{8} \), where $p$ is the chance.", r"\frac{3}{8}"),
        ("So the area is 26 + 26√3 ≈ 71.03.", "26 + 26√3"),
        ("That costs $1,200 (not much).", "1,200"),
        ("There are 2^(n choose 2) graphs, so 64.", "64"),
        ("Wait, let me think again.", None),
    ],
)
def test_running_answer(step, answer):
    found = running_answer(step)
    assert found is None if answer is None else math_equal(found, answer), found


def test_label_steps():
    steps = ["Half of 3 is 1.5.", "Let me check.", r"So $x = \frac{3}{2}$.", "Twice that is 3."]
    assert label_steps(steps, r"\frac32") == [True, False, True, False]
