"""The grader on real golds and real traces."""

import gzip
import json

import pyarrow.parquet as pq
import pytest

from shear_lmeval.grading import extract_answer, last_boxed, math_equal

# Files under hub/, how to get a row's gold, and how many rows have one.
SETS = {
    "aime24": ("Maxwell-Jia/*/*.parquet", lambda row: str(row["Answer"]), 30),
    "aime25": ("math-ai/aime25/*.jsonl", lambda row: str(row["answer"]), 30),
    "amc23": ("zwhe99/**/*.parquet", lambda row: str(row["answer"]), 40),
    "gsm8k": ("openai/**/test*.parquet", lambda row: row["answer"].split("#### ")[1], 1319),
    "math500": ("HuggingFaceH4/*/*.jsonl", lambda row: row["answer"], 500),
    "olympiad": ("Hothan/**/*.parquet", lambda row: row["final_answer"][0], 674),
    "math_train": ("EleutherAI/**/train*.parquet", lambda row: last_boxed(row["solution"]), 7498),
}


@pytest.fixture(scope="module")
def traces(shared_data):
    found = {}
    for path in sorted(shared_data.glob("traces/*.jsonl.gz")):
        with gzip.open(path) as lines:
            rows = map(json.loads, lines)
            found |= {(row["benchmark"], number): row for number, row in enumerate(rows, 1)}
    return found


@pytest.mark.parametrize("name", SETS)
def test_every_gold_equals_itself_when_boxed(name, shared_data):
    pattern, gold_of, count = SETS[name]
    golds = []
    for path in (shared_data / "hub").glob(pattern):
        if path.suffix == ".parquet":
            golds += map(gold_of, pq.read_table(path).to_pylist())
        else:
            golds += (gold_of(json.loads(line)) for line in path.read_bytes().splitlines())
    golds = [gold for gold in golds if gold is not None]
    assert len(golds) == count
    # The thin space keeps identical strings from settling it.
    boxed = {gold: extract_answer(rf"So it is $\boxed{{\,{gold}}}$.") for gold in golds}
    assert [gold for gold, answer in boxed.items() if not math_equal(answer, gold)] == []
    assert [gold for gold in boxed if math_equal("31415926", gold)] == []


def test_no_trace_that_stops_while_thinking_has_an_answer(traces):
    unfinished = [
        row["response"]
        for row in traces.values()
        if row["benchmark"] != "olympiadbench"  # not a reasoning model
        and not any(marker in row["response"] for marker in ("</think>", "<|end_of_thought|>"))
    ]
    assert len(unfinished) == 72
    assert [response[-80:] for response in unfinished if extract_answer(response) is not None] == []


def test_verdicts_agree_with_the_sources(traces):
    disagreements = [
        key
        for key, row in traces.items()
        if row["correct"] not in (None, math_equal(extract_answer(row["response"]), row["gold"]))
    ]
    assert disagreements == [("amc23", 22)]  # its source scores the "k=3," at which it was cut off
