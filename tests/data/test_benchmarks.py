import csv
import re
from collections import Counter

import pytest

from shear_lmeval.data import benchmarks
from shear_lmeval.data.hub import dataset_file, load_split
from shear_lmeval.errors import ShearError


@pytest.fixture
def hub(shared_data, monkeypatch):
    monkeypatch.setenv("SHEAR_DATA_DIR", str(shared_data / "hub"))


def write_gpqa(root, numbers):
    """Made-up questions in GPQA's schema."""
    folder = root / "Idavidrein" / "gpqa"
    folder.mkdir(parents=True)
    card = "---\nconfigs:\n- config_name: gpqa_diamond\n  data_files: gpqa_diamond.csv\n---\n"
    (folder / "README.md").write_text(card)
    with (folder / "gpqa_diamond.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["Question", "Correct Answer", *(f"Incorrect Answer {n}" for n in (1, 2, 3))])
        writer.writerows([f"Riddle {n}?", f"right [{n}]\n", "first", "second", " third"] for n in numbers)


@pytest.mark.parametrize(
    ("name", "rows", "gold"),
    [
        ("aime24", 30, r"\d{1,3}"),
        ("aime25", 30, r"\d{1,3}"),
        ("amc23", 40, r"-?\d+"),
        ("gsm8k", 1319, r"-?\d+"),
        ("math500", 500, r".+"),
        ("olympiad", 674, r".+"),
    ],
)
def test_benchmark_has_its_rows_and_clean_golds(hub, name, rows, gold):
    problems = benchmarks.BENCHMARKS[name]()
    assert len(problems) == rows
    assert all(problem.problem and re.fullmatch(gold, problem.answer, re.DOTALL) for problem in problems)


def test_olympiad_keeps_units_and_tolerance(hub):
    problems = benchmarks.olympiad()
    assert [problem.tolerance for problem in problems if problem.tolerance] == [0.1]
    assert sum(bool(problem.unit) for problem in problems) == 9


def test_math_train_drops_only_the_empty_boxes_and_holds_no_test_problem(hub):
    train = benchmarks.math_train()
    assert len(train) == 7498
    assert not {problem.problem for problem in train} & {problem.problem for problem in benchmarks.math500()}


def test_gpqa_letters_are_right_uniform_and_independent_of_row_order(tmp_path, monkeypatch):
    loaded = []
    for name, numbers in (("forward", range(198)), ("backward", reversed(range(198)))):
        write_gpqa(tmp_path / name, numbers)
        monkeypatch.setenv("SHEAR_DATA_DIR", str(tmp_path / name))
        loaded.append(benchmarks.gpqa_diamond())
    forward, backward = loaded
    assert forward == backward[::-1]
    assert sorted(Counter(problem.answer for problem in forward).values()) == [49, 49, 50, 50]
    assert all(f"\n{problem.answer}. right [{n}]\n" in problem.problem for n, problem in enumerate(forward))
    assert len({tuple(re.findall(r"\n[A-D]\. (\w+)", problem.problem)) for problem in forward}) == 24


def test_raw_file_comes_from_the_folder(tmp_path, monkeypatch):
    (tmp_path / "owner" / "set").mkdir(parents=True)
    (tmp_path / "owner" / "set" / "test.jsonl").write_text("rows")
    monkeypatch.setenv("SHEAR_DATA_DIR", str(tmp_path))
    assert dataset_file("owner/set", "test.jsonl").read_text() == "rows"
    with pytest.raises(ShearError, match="test2.jsonl.*unset SHEAR_DATA_DIR.*Hub"):
        dataset_file("owner/set", "test2.jsonl")


def test_a_missing_gated_set_says_how_to_get_access(tmp_path, monkeypatch):
    monkeypatch.setenv("SHEAR_DATA_DIR", str(tmp_path))
    with pytest.raises(ShearError, match="unset SHEAR_DATA_DIR.*accept the terms.*hf auth login"):
        benchmarks.gpqa_diamond()


def test_a_failed_download_names_both_ways(monkeypatch):
    monkeypatch.delenv("SHEAR_DATA_DIR", raising=False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    for fetch in (lambda: load_split("owner/set", None, "test"), lambda: dataset_file("owner/set", "x")):
        with pytest.raises(ShearError, match="Cannot download owner/set.*Hub.*set SHEAR_DATA_DIR") as raised:
            fetch()
        assert "\n" not in str(raised.value)
