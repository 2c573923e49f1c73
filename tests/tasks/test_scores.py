"""Repeats, columns and thinking, on the demo task. Its first golds are 84, 53 and 36."""

import itertools
import json
import statistics

import pytest
import torch
from lm_eval.loggers import EvaluationTracker

from shear_lmeval.errors import ShearError
from shear_lmeval.harness.tasks.scoring import pass_at
from shear_lmeval.response import Record, Response
from tests.tasks.scripted import ScriptedLM, box, run, scores, verdicts

DEMO = "shear_demo"
SAMPLED = {"temperature": 0.7}
SHRUG = "I cannot tell."


def test_repeats_give_avg_maj_and_pass_with_errors_over_problems():
    script = [
        *(box(1), box(84), box("84.0"), box(r"\frac{168}{2}")),  # three spellings vote together
        *(SHRUG, SHRUG, SHRUG, box(53)),  # no answer casts no vote
        *(box(2), box(36), box(36), box(2)),  # the earliest wins a tie
    ]
    results = run(ScriptedLM(script), DEMO, limit=3, metadata={"repeats": 4}, gen_kwargs=SAMPLED)
    got = scores(results, DEMO)
    assert got["math_equal"] == 0.5
    assert got["math_equal_stderr"] == pytest.approx(statistics.stdev([0.75, 0.25, 0.5]) / 3**0.5)
    assert got["maj@4"] == pytest.approx(2 / 3)
    assert got["maj@4_stderr"] == pytest.approx(1 / 3)
    assert got["pass@2"] == pytest.approx((1 + 1 / 2 + 5 / 6) / 3)
    assert (got["pass@4"], got["no_answer"], got["timeouts"]) == (1, 0.25, 0)
    assert "tokens" not in got
    assert results["configs"][DEMO]["repeats"] == 4
    assert results["higher_is_better"][DEMO]["maj@4"] is True
    assert results["higher_is_better"][DEMO]["no_answer"] is False


@pytest.mark.parametrize(("right", "k"), list(itertools.product(range(7), (1, 2, 4, 6))))
def test_pass_at_k_is_the_mean_over_all_subsets(right, k):
    correct = [index < right for index in range(6)]
    assert pass_at(k, correct) == pytest.approx(
        statistics.fmean(map(any, itertools.combinations(correct, k)))
    )


class ShortRank(ScriptedLM):
    """The first of two processes. It hears that the other has one more problem, so the harness pads."""

    world_size = 2
    device = "cpu"

    def all_gather(self, count):
        return torch.stack([count, count + 1])

    def gather_object(self, value, dst=0):
        return [value]


def test_padding_between_processes_is_not_scored():
    lm = ShortRank([box(84), box(1), box(1), box(1)])
    results = run(lm, DEMO, limit=2, metadata={"repeats": 2}, gen_kwargs=SAMPLED)
    assert len(lm.requests) == 4
    assert scores(results, DEMO)["math_equal"] == 0.5
    assert results["samples"][DEMO][0]["resps"] == [[box(84), box(1)]]


def test_records_give_tokens_and_cut_off_and_their_whole_text_is_graded():
    script = [
        Response.of(box(84), Record("Maybe 3.</think>" + box(84), 100, "eos")),
        Response.of("The answer is 53", Record("The answer is 53", 300, "length")),
    ]
    lm = ScriptedLM(script, opening="<think>\n")
    results = run(lm, DEMO, limit=2, apply_chat_template=True, metadata={"think_end_token": "</think>"})
    got = scores(results, DEMO)
    assert (got["math_equal"], got["no_answer"], got["tokens"], got["cut_off"]) == (0.5, 0.5, 200, 0.5)


@pytest.mark.parametrize(("until", "score"), [([], 1), (["Question:"], 0)])
def test_second_thoughts_cost_nothing_once_the_model_has_ended_by_itself(until, score):
    text = "It carries 80. Wait, 4 more are on the roof. So it carries 84."
    lm = ScriptedLM([Response.of(text, Record(text, 30, "eos"))])
    assert scores(run(lm, DEMO, limit=1, gen_kwargs={"until": until}), DEMO)["math_equal"] == score


@pytest.mark.parametrize(
    ("response", "metadata", "answer"),
    [
        (box(1) + "</think>" + box(84), {}, "84"),
        (box(84) + " But wait, let me", {}, None),
        (box(84), {"think_end_token": "</think>"}, "84"),  # the model has taken the thinking out
        (box(84), {"think_end_token": 151649}, "84"),
    ],
)
def test_thinking_that_the_prompt_opened_is_not_graded(response, metadata, answer):
    lm = ScriptedLM([response], opening="<think>\n")
    results = run(lm, DEMO, limit=1, apply_chat_template=True, metadata=metadata)
    assert verdicts(results, DEMO)[0][0]["answer"] == answer


def test_saved_samples_hold_each_extracted_answer(tmp_path):
    tracker = EvaluationTracker(output_path=str(tmp_path))
    options = {"metadata": {"repeats": 2}, "gen_kwargs": SAMPLED, "evaluation_tracker": tracker}
    results = run(ScriptedLM([box(84), SHRUG]), DEMO, limit=1, **options)
    samples = results.pop("samples")
    tracker.save_results_aggregated(results, samples)
    tracker.save_results_samples(DEMO, samples[DEMO])
    row = json.loads(next(tmp_path.rglob("samples_*.jsonl")).read_text())
    assert [json.loads(grade) for grade in row["filtered_resps"][0]] == [
        {"answer": "84", "correct": True, "timeouts": 0},
        {"answer": None, "correct": False, "timeouts": 0},
    ]


def test_an_unsorted_subset_is_logged_under_the_right_ids():
    rows = run(ScriptedLM([SHRUG] * 2), DEMO, samples={DEMO: [2, 0]})["samples"][DEMO]
    assert {row["doc_id"]: row["target"] for row in rows} == {0: "84", 2: "36"}


def test_predict_only_grades_nothing():
    results = run(ScriptedLM([box(84)]), DEMO, limit=1, predict_only=True)
    assert "math_equal" not in scores(results, DEMO)
    assert results["samples"][DEMO][0]["filtered_resps"] == [box(84)]


@pytest.mark.parametrize(
    ("given", "sent"),
    [
        (None, {"do_sample": False, "temperature": 0, "max_gen_toks": 384}),
        ("temperature=0.7", {"do_sample": True, "temperature": 0.7, "max_gen_toks": 384}),
        ("max_new_tokens=50", {"do_sample": False, "temperature": 0, "max_gen_toks": 50}),
    ],
)
def test_gen_kwargs_take_effect(given, sent):
    lm = ScriptedLM([SHRUG])
    run(lm, DEMO, limit=1, gen_kwargs=given)
    assert lm.requests[0].args[1] == {"until": [], **sent}


def test_caches_do_not_replay_one_sample_or_old_settings(tmp_path, monkeypatch):
    monkeypatch.setattr("lm_eval.caching.cache.PATH", str(tmp_path))
    options = {
        "limit": 1,
        "use_cache": str(tmp_path / "cache"),
        "cache_requests": True,
        "gen_kwargs": SAMPLED,
    }
    run(ScriptedLM([box(1)]), DEMO, **options)
    results = run(ScriptedLM([box(84), box(2)]), DEMO, metadata={"repeats": 2}, **options)
    assert [grade["answer"] for grade in verdicts(results, DEMO)[0]] == ["84", "2"]


@pytest.mark.parametrize(
    ("repeats", "gen_kwargs", "message"),
    [
        (4, None, "greedy decoding.*--gen_kwargs do_sample=true,temperature"),
        (0, SAMPLED, "repeats must be a whole number"),
        (2.5, SAMPLED, "repeats must be a whole number"),
        ("many", SAMPLED, "repeats must be a whole number"),
        (1, {"do_sample": True}, "contradicts temperature"),
        (1, {"do_sample": False, "temperature": 0.7}, "contradicts temperature"),
        (1, {"temperature": -1}, "temperature must be"),
        (1, {"max_gen_toks": 0}, "max_gen_toks must be"),
        (1, {"max_gen_toks": 5, "max_tokens": 6}, "different token budgets"),
    ],
)
def test_bad_settings_stop_before_generating(repeats, gen_kwargs, message):
    lm = ScriptedLM([])
    with pytest.raises(ShearError, match=message):
        run(lm, DEMO, metadata={"repeats": repeats}, gen_kwargs=gen_kwargs)
    assert lm.requests == []


def test_grader_timeouts_are_counted_in_the_results():
    results = run(ScriptedLM([box("9^{9^{9^{9}}}"), box(53), box("(10^{9})!")]), DEMO, limit=3)
    assert [grades[0]["timeouts"] for grades in verdicts(results, DEMO)] == [1, 0, 1]
    assert scores(results, DEMO)["timeouts"] == 2
