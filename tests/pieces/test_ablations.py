import pickle
from dataclasses import replace

import pytest
import torch
from lm_eval.api.instance import Instance
from transformers import AutoModelForCausalLM, AutoTokenizer

from shear_lmeval.editing.artifact import TokenFit
from shear_lmeval.engine import Engine, Sampling
from shear_lmeval.errors import ShearError, validated
from shear_lmeval.generation.driver import drive
from shear_lmeval.generation.question import Question
from shear_lmeval.generation.text import Codec
from shear_lmeval.harness.model import ShearLM
from shear_lmeval.method import Method, edit_scale, make_edit
from shear_lmeval.settings import Settings
from tests import reference, tiny

MIXED = torch.eye(tiny.WIDTH)[3]
TOKEN = TokenFit(tau_low=0.8, tau_high=0.85, edit_size=0.1, direction=MIXED.tolist())
ARTIFACT = tiny.artifact(edit_size=0.5, fixed_edit_size=0.25, token=TOKEN)


@pytest.fixture(scope="module")
def model(talker_folder):
    return AutoModelForCausalLM.from_pretrained(talker_folder)


@pytest.fixture(scope="module")
def codec(talker_folder, model):
    return Codec(AutoTokenizer.from_pretrained(talker_folder), model)


def run(model, codec, settings, budget=40, **engine):
    """The records, every job that was run, and the engine."""
    method, engine, jobs = (
        Method(settings, ARTIFACT, codec),
        Engine(model, draft=settings.draft, **engine),
        [],
    )
    submit = engine.submit
    engine.submit = lambda request: jobs.append(submit(request)) or jobs[-1]
    questions = [
        Question(codec, text, codec.tokenizer.encode(text), budget, 1024) for text in tiny.TEXT_PROMPTS
    ]
    tap = pickle.loads(pickle.dumps(method.tap))
    records = dict(drive(engine, tap, dict(enumerate(map(method.procedure, questions))), "", quiet=True))
    return [records[i] for i in range(len(questions))], jobs, engine


def assert_steps(job, expected):
    assert [step.token for step in job.notes.steps] == [step[0] for step in expected]
    ours = [value for step in job.notes.steps for value in (step.c, step.alpha)]
    assert ours == pytest.approx([value for step in expected for value in step[1:]], abs=5e-3, rel=1e-3)


RANDOM = make_edit(Settings(method="shear_random"), ARTIFACT).direction


@pytest.mark.parametrize(
    ("settings", "direction", "constants"),
    [
        ({"method": "shear_reverse", "beta": 20}, -ARTIFACT.direction, {"beta": 20}),
        ({"method": "shear_reverse", "strength": 2}, -ARTIFACT.direction, {"beta": 12, "lam": 0.04}),
        ({"method": "shear_random", "strength": 2}, RANDOM, {"beta": 12, "lam": 0.04}),
        ({"method": "shear_mixed", "strength": 2}, MIXED, {"beta": 12, "lam": 0.04}),
        ({"method": "shear_fixed"}, ARTIFACT.direction, {"fixed": 3}),
        ({"method": "shear_fixed+shear_random", "strength": 1}, RANDOM, {"fixed": 12}),
        ({"method": "shear_token", "strength": 0.4}, ARTIFACT.direction, {"beta": 12, "lam": 0.04}),
        ({"method": "shear_mixed+shear_token", "lam": 5}, MIXED, {"lam": 5}),
    ],
)
def test_each_ablation_equals_the_reference(model, codec, settings, direction, constants):
    records, jobs, _ = run(model, codec, Settings(**settings))
    artifact, by_token = replace(ARTIFACT, direction=direction), "token" in settings["method"]
    for job in jobs:
        tokens, steps, _ = reference.decode(
            model, codec.decode, job.request.prompt, 40, artifact, by_token=by_token, **constants
        )
        assert job.response == tokens
        assert_steps(job, steps)
    assert [r.text for r in records] != [r.text for r in run(model, codec, Settings(beta=0, lam=0))[0]]


@pytest.mark.parametrize("kv_tokens", [None, 3 * 64])
def test_token_confidence_survives_forks_and_eviction(model, codec, kv_tokens):
    settings = Settings(method="shear_token+vote", beta=12, split="paragraph", max_forks=3, vote_stop="all")
    _, jobs, engine = run(model, codec, settings, budget=70, kv_tokens=kv_tokens)
    assert bool(engine.counts.evictions) == bool(kv_tokens)
    assert sum(job.request.sampling != Sampling() for job in jobs) == 9
    for job in jobs:
        prompt, response = job.request.prompt, job.response
        _, steps, _ = reference.decode(
            model, codec.decode, prompt, len(response), ARTIFACT, forced=response, by_token=True, beta=12
        )
        assert_steps(job, steps)


def test_token_confidence_survives_a_resumed_trace(talker_folder, tmp_path):
    replace(ARTIFACT, info=ARTIFACT.info.model_copy(update={"model": talker_folder})).save(tmp_path / "a")
    voting = {"method": "shear_token+vote", "split": "paragraph", "vote_stop": "all"}
    lm, records = ShearLM(talker_folder, method="vanilla"), []
    for settings in ({"method": "shear_token"}, voting, voting | {"resume": False}):
        lm.use(Settings(**settings, artifact=str(tmp_path / "a"), beta=12))
        before = lm.engine.counts.kept
        responses = lm.generate_until(tiny.asks())
        records.append(([r.record for r in responses], lm.engine.counts.kept - before))
    (_, traced), (resumed, forked), (unbroken, both) = records
    assert traced + forked == both
    assert [(r.text, r.vote.answers) for r in resumed] == [(r.text, r.vote.answers) for r in unbroken]
    ours, theirs = ([s["alpha"] for r in run for s in r.steps] for run in (resumed, unbroken))
    assert ours == pytest.approx(theirs, abs=5e-3)

    for method in ("shear_token", "cod"):
        lm.use(Settings(method=method, artifact=str(tmp_path / "a")))
        with pytest.raises(ShearError, match="cannot give a loglikelihood"):
            lm.loglikelihood([Instance("loglikelihood", {}, ("Hello", " So"), 0)])


def test_a_step_knows_its_place_in_the_text(model, codec):
    records, jobs, _ = run(model, codec, Settings())
    for record, job in zip(records, jobs, strict=True):
        assert len(record.steps) > 1
        for step in record.steps:
            assert record.text[: step["offset"]] == codec.decode(job.response[: step["token"]])


def test_the_random_direction_is_a_seeded_unit_vector(codec):
    first, other = (Settings(method="shear_random", direction_seed=seed) for seed in (0, 1))
    assert RANDOM.norm() == pytest.approx(1)
    assert torch.equal(make_edit(first, ARTIFACT).direction, RANDOM)
    assert abs(make_edit(other, ARTIFACT).direction @ RANDOM) < 0.5
    assert Method(first, ARTIFACT, codec).describe() != Method(other, ARTIFACT, codec).describe()


def test_a_strength_means_what_it_does_for_shear_scaled():
    for method in ("shear_random", "shear_reverse", "shear_mixed"):
        assert edit_scale(Settings(method=method), ARTIFACT) == 1
        scaled = edit_scale(Settings(method=method, strength=0.228), ARTIFACT)
        assert scaled == edit_scale(Settings(method="shear_scaled"), ARTIFACT) == 0.456


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "shear_token"}, "needs token confidence.*--refresh"),
        ({"method": "shear_mixed"}, "needs token confidence.*--refresh"),
        ({"method": "shear_fixed", "strength": 0.2}, "edit_size that this artifact lacks"),
    ],
)
def test_a_method_names_what_an_older_artifact_lacks(settings, message):
    with pytest.raises(ShearError, match=message):
        edit_scale(Settings(**settings), tiny.artifact(edit_size=0.5))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "shear_random+shear_reverse"}, "cannot be joined"),
        ({"method": "shear+shear_fixed"}, "cannot be joined"),
        ({"method": "nothinking+nowait"}, "cannot be joined"),
        ({"method": "cod+cod"}, "cannot be joined"),
        ({"method": "vanilla+cod"}, "choose vanilla"),
        ({"method": "shear_fixed", "lam": 1}, "lam has no effect"),
        ({"method": "shear_reverse", "direction_seed": 1}, "direction_seed has no effect"),
        ({"method": "cod", "strength": 1}, "strength has no effect"),
        ({"method": "shear_token", "draft": True}, "draft=true"),
        ({"method": "shear_token+vote", "completions": "greedy"}, "completions=greedy"),
        ({"method": "shear_token+vote", "vote_weight": "probe"}, "vote_weight=probe"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message):
    with pytest.raises(ShearError, match=message):
        validated(Settings, settings)
