"""The procedures, answered by a script in place of the engine, so that each rule can be seen alone."""

import pytest
from transformers import AutoTokenizer

from shear_lmeval.editing.steps import Step, Trail
from shear_lmeval.engine import Job, Sampling
from shear_lmeval.generation.question import Question
from shear_lmeval.generation.text import Codec
from shear_lmeval.settings import Settings
from shear_lmeval.voting.procedures import consistency, vote
from tests import tiny

PROMPT = "Solve.\n<think>\n"
THOUGHTS = ["a.\n", "So b. ", "Wait c.\n", "Thus d.\n", "Now e.\n"]
TRACE = "".join(THOUGHTS) + r"</think>\boxed{1}"


@pytest.fixture(scope="module")
def codec():
    return Codec(AutoTokenizer.from_pretrained(tiny.SMOL), tiny.model())


@pytest.fixture
def run(codec):
    def run(answers, trace=TRACE, cut_off=False, scores=None, context=999, **settings):
        """Completion i ends in `answers[i]`. Returns the record, and each request after the trace."""
        settings = Settings(**{"method": "vote"} | settings)
        question = Question(codec, PROMPT, codec.tokenizer.encode(PROMPT), 50, context)
        procedure = (vote if settings.vote == "vote" else consistency)(question, settings)
        queue, seen = [r for r in next(procedure) if not r.spare], []
        streams = [question.stream("sample", i) for i in range(len(answers))]
        while True:
            request = queue.pop()  # the reverse of the order asked for
            text, finish, place = trace, "length" if cut_off else "eos", None
            if not request.keep:
                seen.append(request)
                given = codec.decode(request.given)
                place = (
                    sum(thought[:2] in given for thought in THOUGHTS) - 1
                    if given
                    else streams.index(request.seed)
                )
                text = rf"#{place}</think>\boxed{{{answers[place]}}}" if answers[place] else "lost"
                finish = "eos" if answers[place] else "length"
            tokens = [
                *request.prompt,
                *request.given,
                *codec.tokenizer.encode(text),
                *[2] * (finish == "eos"),
            ]
            steps = [Step(0, c) for c in scores[place]] if scores and place is not None else []
            try:
                asked = procedure.send(Job(request, tokens, finish, notes=Trail(steps=steps)))
                queue += [r for r in asked if not r.spare]
            except StopIteration as end:
                return end.value, seen

    return run


def test_each_prefix_goes_on_inside_the_thinking_with_a_fresh_budget(run, codec):
    record, forks = run("22312", vote_stop="all")
    prefixes = sorted(codec.decode(fork.given) for fork in forks)
    assert prefixes == ["".join(THOUGHTS[:n]).rstrip(" ") for n in range(1, 6)]
    assert {(fork.max_tokens, fork.sampling) for fork in forks} == {(50, Sampling(1.0, top_p=0.95))}
    assert len({fork.seed for fork in forks}) == 5
    assert all(fork.parent.request.sampling == Sampling() for fork in forks)
    assert record.text == "".join(THOUGHTS) + r"#4</think>\boxed{2}"
    assert (record.vote.answers, record.vote.cuts) == (list("22312"), [3, 9, 17, 25, 32])
    assert record.vote.first.text == TRACE
    assert record.vote.entropy == pytest.approx(1.371, abs=1e-3)
    each = len(codec.tokenizer.encode(r"#4</think>\boxed{2}")) + 1
    assert (record.vote.tokens, record.vote.total_tokens) == ([each] * 5, record.vote.first.tokens + 5 * each)


@pytest.mark.parametrize("answers", [["1.0", "2", "1", "3", "01"], [None] * 5])
def test_the_trace_stands_when_it_agrees_or_nobody_votes(run, answers):
    assert run(answers)[0].text == TRACE


def test_a_tie_goes_to_the_earliest_cut(run):
    assert run([None, "3", "3", "2", "2"])[0].text.endswith("{3}")


def test_decided_runs_late_forks_first_and_no_more_than_it_needs(run):
    record, forks = run("99222")
    assert (len(forks), record.vote.answers, record.vote.entropy) == (3, [None, None, "2", "2", "2"], None)
    assert record.vote.weights == [None, None, 1, 1, 1]


def test_greedy_completions_are_free_where_the_tokens_are_the_traces(run, codec):
    record, forks = run("22222", completions="greedy", vote_stop="all")
    assert [(codec.decode(fork.given), fork.sampling) for fork in forks] == [("a.\nSo b. ", Sampling())]
    assert record.vote.answers == list("12111")
    assert run("22222", completions="greedy")[1] == []


def test_a_cut_off_trace_gives_no_free_completions(run):
    record, forks = run("22222", "".join(THOUGHTS), cut_off=True, completions="greedy", vote_stop="all")
    assert len(forks) == 5
    assert (record.finish, record.vote.first.finish) == ("eos", "length")


def test_a_trace_with_no_markers_is_the_whole_vote(run):
    record, forks = run([], r"a.</think>\boxed{1}")
    assert (forks, record.vote.cuts, record.vote.answers) == ([], [], ["1"])


def test_max_forks(run):
    record, forks = run("12345", max_forks=2, vote_stop="all")
    assert (len(forks), record.vote.answers) == (2, ["2", "4"])


def test_a_fork_shrinks_to_the_context(run):
    _, forks = run("22222", context=40, vote_stop="all")
    assert {len(fork.prompt) + len(fork.given) + fork.max_tokens for fork in forks} == {40}


def test_probe_weights_are_the_mean_of_the_last_steps(run):
    scores = [[0.0, 1.0, 0.8], [0.1], [0.2], [0.3], []]
    record, _ = run("32222", scores=scores, vote_weight="probe", k=2)
    assert record.vote.weights == pytest.approx([0.9, 0.1, 0.2, 0.3, 0])
    assert record.text.endswith("{3}")


def test_consistency_tallies_independent_samples(run):
    record, samples = run("34455", method="consistency", samples=5)
    assert all(not sample.given and sample.sampling.temperature == 1 for sample in samples)
    assert (record.text, record.vote.first.text) == (r"#1</think>\boxed{4}", r"#0</think>\boxed{3}")


def test_consistency_spends_the_tokens_of_the_vote(run):
    budget = run("22222")[0].vote.total_tokens
    record, _ = run("2" * 9, method="consistency", vote_stop="decided")
    assert budget <= record.vote.total_tokens < budget + record.tokens
    assert len(record.vote.answers) == record.vote.total_tokens / record.tokens
