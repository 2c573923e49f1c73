import pytest
import torch

from shear_lmeval.data import benchmarks
from shear_lmeval.data.problems import user_turn
from shear_lmeval.errors import ShearError
from shear_lmeval.harness.model import ShearLM
from tests import tiny
from tests.tasks.scripted import run, scores
from tests.tiny import asks


def test_decided_picks_what_all_picks_on_a_real_model():
    """At a low temperature, since so small a model would otherwise never agree with itself."""
    chats = [[{"role": "user", "content": user_turn(demo.problem)}] for demo in benchmarks.demo()[:4]]
    votes = {}
    for stop in ("all", "decided"):
        torch.manual_seed(0)
        lm = ShearLM(
            tiny.SMOL,
            dtype="float32",
            resume=False,
            method="vote",
            split="paragraph",
            vote_stop=stop,
            vote_temperature=0.2,
        )
        votes[stop] = lm.generate_until(
            asks([lm.apply_chat_template(chat) for chat in chats], max_gen_toks=200)
        )
    assert votes["decided"] == votes["all"]
    spent = {stop: sum(r.record.vote.total_tokens for r in responses) for stop, responses in votes.items()}
    assert spent["decided"] < spent["all"]


def test_a_vote_does_not_depend_on_batching_or_memory(shear):
    def vote(**settings):
        torch.manual_seed(0)
        lm = shear(method="shear+vote", beta=20, vote_temperature=1.5, vote_stop="all", **settings)
        return [
            (r, r.record.vote.total_tokens, r.record.vote.answers)
            for r in lm.generate_until(asks(max_gen_toks=70))
        ]

    assert vote() == vote(max_batch_size=2, kv_tokens=256)


def test_spare_forks_fill_idle_rows_and_change_nothing(shear):
    busy, idle = (shear(method="vote", max_batch_size=rows) for rows in (1, 64))
    serial, parallel = (lm.generate_until(asks(max_gen_toks=70)) for lm in (busy, idle))
    assert [r.record for r in serial] == [r.record for r in parallel]
    info = busy.get_model_info()["shear"]
    assert info["tokens"] == info["tokens_computed"] <= idle.get_model_info()["shear"]["tokens_computed"]


def test_the_control_drops_its_votes_trace_and_spare_forks(shear, monkeypatch):
    monkeypatch.setattr("shear_lmeval.voting.procedures.extract_answer", lambda *_, **__: "1")  # all agree
    serial = shear(method="consistency", max_batch_size=1).generate_until(asks(max_gen_toks=70))
    lm = shear(method="consistency", max_batch_size=64)
    submit, release, held, dropped = lm.engine.submit, lm.engine.release, set(), []

    def submitted(request):
        if not (request.keep or request.parent):
            assert not [
                j for j in held if j.request.prompt == request.prompt and (j.request.keep or not j.finish)
            ]
            return submit(request)
        held.add(job := submit(request))
        return job

    monkeypatch.setattr(lm.engine, "submit", submitted)
    monkeypatch.setattr(
        lm.engine, "release", lambda job: (held.discard(job), dropped.append(job), release(job))
    )
    assert [r.record for r in lm.generate_until(asks(max_gen_toks=70))] == [r.record for r in serial]
    assert any(job.request.spare and not job.finish for job in dropped)


def test_weighing_by_the_probe_edits_nothing(shear):
    weighed = shear(method="vote", vote_weight="probe").generate_until(asks())
    assert [r.record.vote.first.text for r in weighed] == shear(method="vanilla").generate_until(asks())
    assert all(0 < r.record.vote.weights[-1] < 1 for r in weighed)


def test_one_run_reports_the_last_answer_the_mode_and_the_tokens():
    def evaluate(method):
        lm = ShearLM(
            tiny.SMOL, method=method, **{"split": "paragraph", "max_forks": 3} if method == "vote" else {}
        )
        return run(lm, "shear_demo", limit=3, apply_chat_template=True, gen_kwargs={"max_gen_toks": 200})

    voted, plain = (scores(evaluate(method), "shear_demo") for method in ("vote", "vanilla"))
    assert voted["last_answer"] == plain["math_equal"]
    assert voted["total_tokens"] > plain["tokens"]
    assert 1 < voted["completions"] <= 3
    assert "last_answer" not in plain


def test_traces_with_no_markers_show_in_the_results_and_the_log(shear, caplog):
    lm = shear(method="vote", markers="Never|Nowhere")
    assert lm.generate_until(asks()) == shear(method="vanilla").generate_until(asks())
    assert lm.get_model_info()["shear"]["traces_without_cuts"] == 3
    assert "split=paragraph" in caplog.text


def test_code_is_refused_before_generating(shear, shared_data, monkeypatch):
    monkeypatch.setenv("SHEAR_DATA_DIR", str(shared_data / "hub"))
    lm = shear(method="vote")
    with pytest.raises(ShearError, match="shear_livecodebench asks for code"):
        run(lm, "shear_livecodebench", limit=1, metadata={"sandbox": "off"})
    assert lm.engine.counts.passes == 0
