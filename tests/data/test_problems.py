import csv
import json
import subprocess
import sys

import pytest

from shear_lmeval.data.problems import Problem, read_problems, user_turn
from shear_lmeval.errors import ShearError

CLEAN = [Problem("Café: 6 × 7?", "42"), Problem('Halve "1",\nexactly.', r"\frac{1}{2}")]
CSV = 'problem,answer\nCafé: 6 × 7?,42\n"Halve ""1"",\nexactly.",\\frac{1}{2}\n'
RECORDS = [
    {"problem": CLEAN[0].problem, "answer": 42},
    {"problem": CLEAN[1].problem, "answer": CLEAN[1].answer},
]
JSONL = "".join(json.dumps(record) + "\n" for record in RECORDS)


@pytest.fixture
def read(tmp_path):
    def read(content, name="data.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_problems(tmp_path / name)

    return read


def parted_by(delimiter):
    return (
        CSV.replace(",answer", f"{delimiter}answer")
        .replace(",42", f"{delimiter}42")
        .replace(",\\", f"{delimiter}\\")
    )


SAME = {
    "clean.csv": CSV,
    "bom-crlf.csv": "\ufeff" + CSV.replace("\n", "\r\n"),
    "old-mac.csv": CSV.replace("\n", "\r"),
    "semicolons.csv": "sep=;\n" + parted_by(";"),
    "tabs.tsv": parted_by("\t"),
    "spaced.csv": parted_by(", "),
    "title.csv": "Week 3, problems\n\n" + CSV + ",\n\n",
    "other-names.csv": CSV.replace("problem,answer", " Question ,Final Answer"),
    "joined.csv": CSV.replace("42\n", "42\nproblem,answer\n"),
    "trailing-delimiter.csv": CSV.replace("42\n", "42,\n").replace("}\n", "},\n"),
    "pasted.csv": CSV.replace("é: 6", "e\u0301:\u00a06").replace("42", "\u200b42\x00"),
    "clean.jsonl": JSONL,
    "misnamed.txt": "\ufeff\n" + JSONL.replace("\n", "\r\n\r\n"),
    "array.json": json.dumps(RECORDS, indent=2),
    "indented.jsonl": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "listed.jsonl": JSONL.replace("42", '["42"]'),
}


@pytest.mark.parametrize("name", SAME)
def test_a_file_saved_another_way_gives_the_same_problems(read, name):
    assert read(SAME[name], name) == CLEAN


@pytest.mark.parametrize(
    ("cell", "gold"),
    [
        ("073", "073"),
        ("1,234,567.5", "1,234,567.5"),
        ("235\u00a0567", "235567"),
        ("\u2212４２", "-42"),
        ("1.25E-01", "0.125"),
        ("4.2E+03", "4200"),
        ("2e+1", "2e+1"),
        ("2²", "2²"),
        ("1/2", "1/2"),
        ("(1,2)", "(1,2)"),
        ("3, 5", "3, 5"),
        ("$3,5$", "$3,5$"),
        ("She has 9 * 2 = 18.\n#### 1,800", "1,800"),
        (r"So it is $\boxed{\frac{1}{2}}$.", r"\frac{1}{2}"),
    ],
)
def test_gold_is_what_the_cell_means(tmp_path, cell, gold):
    with (tmp_path / "data.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("answer", "problem"), (cell, "Q")])
    assert read_problems(tmp_path / "data.csv") == [Problem("Q", gold)]


@pytest.mark.parametrize(
    ("value", "gold"),
    [
        ("0", "0"),
        ("1e-7", "0.0000001"),
        ("0.12345678901234567890", "0.12345678901234567890"),
        ('"3,5"', "3,5"),
    ],
)
def test_json_values_lose_nothing(read, value, gold):
    assert read(f'{{"problem": "Q", "answer": {value}}}', "data.jsonl") == [Problem("Q", gold)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no problems"),
        ("problem,answer\n", "no problems"),
        (CSV.encode("utf-16"), "not UTF-8"),
        (CSV.encode("cp1252"), "not UTF-8"),
        ("What is 1+1?,2\n", "no header row"),
        ("problem,answer,Answer\nQ,1,2\n", "two columns are named 'answer'"),
        (CSV + "Q,\n", "line 5: the answer is empty"),
        ("problem,answer\nQ,1\nAdd 1, 2,3\n", "line 3: more cells"),
        ("problem,answer,note\nQ,1,\nAdd 1, 2,3,\n", "line 3: more cells"),
        ('problem,answer\n"Q,1\nR,2\n', "line 2: broken CSV"),
        ("problem,answer\nQ,02-Jan\n", "'02-Jan' is a date"),
        ("problem,answer\nQ,1/2/2026\n", "is a date"),
        ("problem,answer\nQ,#NAME?\n", "not a value"),
        ("problem,answer\nQ,1.23457E+11\n", "rounded"),
        ("problem,answer\nQ,(3)\n", "negative"),
        ('problem,answer\nQ,"0,125"\n', "two ways"),
        ("problem;answer\nQ;3,5\n", "two ways"),
        ("problem;answer\nQ;1.234\n", "two ways"),
        ("problem,answer\nQ,\\boxed{}\n", "box is empty"),
        (JSONL + '{"problem": "Q"}', "line 3: needs the keys"),
        (JSONL + '{"problem": "Q", "answer": NaN}', "line 3: the answer is empty"),
        (JSONL + '{"problem": "Q", "answer": [1, 2]}', "line 3: the answer must be one"),
        (JSONL + '{"problem": "Q", "ans', "line 3: not valid JSON"),
        (JSONL + "7", "line 3: expected an object"),
        (r'{"problem": "Q", "answer": "\sqrt{2}"}', "backslash twice"),
        (r'{"problem": "Q", "answer": "\frac{1}{2}"}', "backslash twice"),
        (r'{"problem": "2 \times 3", "answer": 6}', "backslash twice"),
    ],
)
def test_a_doubtful_file_is_refused_in_one_line(read, content, message):
    with pytest.raises(ShearError, match=message) as raised:
        read(content)
    assert "\n" not in str(raised.value)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ShearError, match="absent.csv: No such file"):
        read_problems(tmp_path / "absent.csv")


def test_user_turn_is_the_papers_prompt():
    assert user_turn("Q") == "Q\n\nPlease reason step by step, and put your final answer within \\boxed{}."


def test_data_imports_neither_the_harness_nor_torch():
    code = "import sys, shear_lmeval.data.benchmarks; print({'lm_eval', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
