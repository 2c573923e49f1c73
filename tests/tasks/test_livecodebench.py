"""The task, through the real harness, on problems of our own and on real solutions."""

import base64
import json
import os
import pickle
import tracemalloc
import zlib
from collections import defaultdict

import pytest

from shear_lmeval.data.livecodebench import FILES, REPO, load_rows, release_files
from shear_lmeval.errors import ShearError
from shear_lmeval.grading.code import Sandbox, choose_sandbox, extract_code, judge_all, seccomp
from shear_lmeval.harness.tasks.livecodebench import SYSTEM, WITH_STARTER, WITH_STDIN, final_code
from shear_lmeval.harness.tasks.scoring import Sample
from tests.tasks.scripted import ScriptedLM, run, scores, verdicts

TASK = "shear_livecodebench"
STARTER = "class Solution:\n    def double(self, n: int) -> int:\n        "
RIGHT = "```python\nprint(2 * int(input()))\n```"
PUBLIC_ONLY = "```python\nprint(2)\n```"
METHOD = f"```python\n{STARTER}return 2 * n\n```"


def packed(value):
    return base64.b64encode(zlib.compress(pickle.dumps(value))).decode()


def row(name, day="2024-01-01", **changes):
    return {
        "question_id": name,
        "question_title": "Double",
        "question_content": "Double {{n}}.",
        "platform": "atcoder",
        "contest_date": f"{day}T18:30:00",
        "starter_code": "",
        "difficulty": "easy",
        "public_test_cases": json.dumps([{"input": "1", "output": "2"}]),
        "private_test_cases": packed(json.dumps([{"input": "43210987", "output": "86421974"}])),
        "metadata": "{}",
    } | changes


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.setenv("SHEAR_DATA_DIR", str(tmp_path))
    (tmp_path / REPO).mkdir(parents=True)

    def write(*rows, file=FILES[0]):
        (tmp_path / REPO / file).write_text("".join(json.dumps(one) + "\n" for one in rows))

    write(row("stdin"), row("method", starter_code=STARTER, metadata='{"func_name": "double"}'))
    return write


def test_real_solutions_get_the_official_verdict(shared_data, monkeypatch):
    monkeypatch.setenv("SHEAR_DATA_DIR", str(shared_data / "hub"))
    solutions = defaultdict(list)
    for line in (shared_data / "livecodebench_solutions" / "solutions.jsonl").read_text().splitlines():
        solution = json.loads(line)
        solutions[solution["question_id"]].append(solution)
    rows = load_rows("release_latest")
    groups = [solutions[one.doc["question_id"]] for one in rows]
    jobs = [
        (one.problem, [final_code(Sample(solution["response"])) for solution in group])
        for one, group in zip(rows, groups, strict=True)
    ]
    ours = [verdict.outcome for group in judge_all(jobs, choose_sandbox()) for verdict in group]
    names = {None: "passed", -2: "wrong_answer", -4: "runtime_error"}
    assert ours == [names[solution["error_code"]] for group in groups for solution in group]
    assert (len(ours), ours.count("passed")) == (123, 57)


def test_prompts_scores_and_log(write):
    lm = ScriptedLM([PUBLIC_ONLY, METHOD])
    results = run(lm, TASK)
    question = "### Question:\nDouble {{n}}."
    ending = "\n```\n\n### Answer: (use the provided format with backticks)\n\n"
    assert [request.args[0] for request in lm.requests] == [
        f"{SYSTEM}\n\n{question}\n\n### Format: {instruction}\n```python\n{code}{ending}"
        for instruction, code in ((WITH_STDIN, "# YOUR CODE HERE"), (WITH_STARTER, STARTER))
    ]
    assert scores(results, TASK)["pass@1"] == 0.5
    assert [(one["outcome"], one["tests_passed"]) for [one] in verdicts(results, TASK)] == [
        ("wrong_answer", 1),
        ("passed", 2),
    ]
    assert [sample["doc"]["question_id"] for sample in results["samples"][TASK]] == ["stdin", "method"]
    logged = json.dumps(results, default=str)
    assert not [text for text in ("43210987", "86421974", row("")["private_test_cases"]) if text in logged]
    assert results["configs"][TASK]["metadata"]["release"] == "release_v1"


def test_chat_template_gets_a_system_message(write):
    lm = ScriptedLM([RIGHT, METHOD])
    lm.apply_chat_template = lambda chat, **_: json.dumps(chat)
    run(lm, TASK, apply_chat_template=True)
    system, user = json.loads(lm.requests[0].args[0])
    assert system == {"role": "system", "content": SYSTEM}
    assert (user["role"], user["content"][:13]) == ("user", "### Question:")


def test_repeats_give_pass_at_k_and_no_vote(write):
    lm = ScriptedLM([PUBLIC_ONLY, RIGHT, "No idea.", RIGHT])
    results = run(lm, TASK, metadata={"repeats": 4}, gen_kwargs="temperature=0.2", limit=1)
    expected = {"pass@1": 0.5, "pass@2": pytest.approx(5 / 6), "pass@4": 1, "no_answer": 0.25}
    assert {name: scores(results, TASK)[name] for name in expected} == expected
    assert "maj@4" not in scores(results, TASK)


@pytest.mark.parametrize(
    ("sample", "counts"),
    [
        (Sample(f"<think>\n{PUBLIC_ONLY}\n</think>\n{RIGHT}"), True),
        (Sample(f"Hmm.\n</think>\n{RIGHT}\nThis works by", cut_off=True), True),
        (Sample(f"Wait, it is simple.\n{RIGHT}\nThat is all."), True),
        (Sample(f"{RIGHT}\n</think>\nThat is the program."), False),
        (Sample(f"<think>\n{RIGHT}"), False),
        (Sample(RIGHT, prompt="Assistant: <think>\n"), False),
        (Sample(f"Okay, so I double it.\n{RIGHT}\nNow the", cut_off=True), False),
        (Sample(f"I double it.\n{RIGHT}\nWait, what if"), False),
    ],
)
def test_only_code_after_the_thinking_counts(sample, counts):
    assert final_code(sample) == (extract_code(RIGHT) if counts else None)


def test_sandbox_failure_is_reported_and_keeps_the_run(write, monkeypatch, caplog):
    def break_the_sandbox(request):
        monkeypatch.setattr(Sandbox, "start", lambda *_: os.close(-1))
        return RIGHT if request.doc_id == 0 else "No idea."

    results = run(ScriptedLM(break_the_sandbox), TASK)
    assert scores(results, TASK)["sandbox_error"] == 0.5
    assert results["higher_is_better"][TASK]["sandbox_error"] is False
    assert "the sandbox failed on 1 samples" in caplog.text


def test_no_sandbox_stops_the_run_before_it_generates(write, monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "vax")
    monkeypatch.setattr("shear_lmeval.grading.code.seccomp.program", seccomp.program.__wrapped__)
    lm = ScriptedLM([RIGHT, METHOD])
    with pytest.raises(ShearError, match="--metadata sandbox=off"):
        run(lm, TASK)
    assert not lm.requests
    results = run(lm, TASK, metadata={"sandbox": "off"})
    assert scores(results, TASK)["pass@1"] == 1
    assert results["configs"][TASK]["metadata"]["sandboxed_by"] == "no sandbox"


@pytest.mark.parametrize(
    ("release", "files"),
    [
        ("release_v1", FILES[:1]),
        ("release_v3", FILES[:3]),
        ("release_latest", FILES),
        ("v5", FILES[4:5]),
        ("v2_v4", FILES[1:4]),
    ],
)
def test_releases(release, files):
    assert release_files(release) == files


def test_release_and_inclusive_dates_choose_the_problems(write):
    write(row("a", "2024-01-01"), row("b", "2024-01-02"))
    write(row("c", "2024-01-04"), row("d", "2024-01-03", private_test_cases="[]"), file=FILES[1])
    lm = ScriptedLM(lambda _: "")
    run(lm, TASK, metadata={"release": "release_v2", "start_date": "2024-01-02", "end_date": "2024-01-03"})
    assert [request.doc["question_id"] for request in lm.requests] == ["b", "d"]


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        ({"release": "v7"}, "no release 'v7'"),
        ({"release": "v3_v2"}, "no release"),
        ({"release": "v2"}, "test2.jsonl"),
        ({"start_date": "1/2/2024"}, "start_date must be a date"),
        ({"start_date": "2024-02-01", "end_date": "2024-01-01"}, "is after end_date"),
        ({"start_date": "2025-01-01"}, "runs from 2024-01-01 to 2024-01-01"),
        ({"sandbox": "maybe"}, "on or off"),
    ],
)
def test_bad_settings_name_their_cause(write, metadata, cause):
    with pytest.raises(ShearError, match=cause):
        run(ScriptedLM([]), TASK, metadata=metadata)


@pytest.mark.parametrize(
    ("damaged", "cause"),
    [
        ({"question_id": "x"}, "no 'question_title'"),
        (row("x", private_test_cases="AAAA"), "decompressing"),
        (row("x", public_test_cases="[]", private_test_cases="[]"), "needs tests"),
    ],
)
def test_damaged_file_is_found_before_generating(write, damaged, cause):
    write(row("fine"), damaged)
    lm = ScriptedLM([])
    with pytest.raises(ShearError, match=f"line 2.*{cause}"):
        run(lm, TASK)
    assert not lm.requests


def test_a_pickles_code_is_not_run(write, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    write(row("x", private_test_cases=packed(MakesFolder())))
    with pytest.raises(ShearError, match="would run posix.mkdir"):
        load_rows()[0].problem()
    assert not (tmp_path / "made").exists()


def test_tests_are_not_held_in_memory(write):
    tests = json.dumps([{"input": "1" * 500_000, "output": ""}])
    write(*(row(str(n), private_test_cases=tests) for n in range(60)))
    load_rows()  # imports are not the subject
    tracemalloc.start()
    rows = load_rows()
    sizes = [len(one.problem().cases[1].input) for one in rows]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sum(sizes) == 30_000_000
    assert peak < sum(sizes) / 5
