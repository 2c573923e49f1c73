import logging

import pytest
import torch
from lm_eval.api.instance import Instance
from lm_eval.api.model import CachingLM
from lm_eval.models.huggingface import HFLM

from shear_lmeval.editing.artifact import Artifact, built_folder
from shear_lmeval.editing.identity import weight_sample
from shear_lmeval.errors import ShearError
from shear_lmeval.harness import arguments
from shear_lmeval.harness.model import ShearLM
from tests import reference, tiny
from tests.tasks.scripted import run, verdicts
from tests.tiny import asks

SAMPLED = {"do_sample": True, "temperature": 2.0, "top_p": 0.95}


def test_edits_by_default_and_says_how(shear, talker_folder):
    lm, artifact = shear(beta=20), Artifact.load(built_folder(talker_folder))
    responses = lm.generate_until(asks())
    assert responses != shear(method="vanilla").generate_until(asks())
    for response, text in zip(responses, tiny.TEXT_PROMPTS, strict=True):
        tokens, steps, _ = reference.decode(
            lm.model, lm.tok_decode, lm.tok_encode(text), 40, artifact, beta=20
        )
        assert response == lm.tok_decode(tokens)
        assert (response.record.tokens, response.record.finish) == (40, "length")
        assert [s["alpha"] for s in response.record.steps] == pytest.approx([s[2] for s in steps], abs=5e-3)
    sizes = [step["size"] for response in responses for step in response.record.steps if step["alpha"]]
    info = lm.get_model_info()["shear"]
    assert (info["steps_edited"], info["tokens"]) == (len(sizes), 120)
    assert info["mean_edit_size"] == pytest.approx(sum(sizes) / len(sizes))
    assert info["artifact"]["sha256"] == artifact.sha256
    assert info["settings"].items() >= {"method": "shear", "beta": 20, "lam": 0.01, "k": 5}.items()


def test_shear_scaled_multiplies_alpha_by_one_constant(shear):
    scaled = shear(method="shear_scaled", strength=2.0).generate_until(asks())
    assert scaled == shear(beta=12, lam=0.04).generate_until(asks()) != shear().generate_until(asks())


def test_loglikelihood_is_edited(shear, talker_folder):
    lm, artifact = shear(beta=20, lam=9), Artifact.load(built_folder(talker_folder))
    pair = ("Hello\n\nthere.", " So 7.\n\nWait 3.\n\nSo 7")
    context, given = lm._encode_pair(*pair)
    *_, expected = reference.decode(
        lm.model, lm.tok_decode, context, len(given), artifact, forced=given, beta=20, lam=9
    )
    request = [Instance("loglikelihood", {}, pair, 0)]
    assert lm.loglikelihood(request)[0][0] == pytest.approx(expected, rel=1e-4)
    assert shear(method="vanilla").loglikelihood(request)[0][0] != pytest.approx(expected, rel=1e-4)


def test_a_samples_draws_depend_on_the_seed_prompt_and_index_alone(shear):
    def draw(seed, texts=tiny.TEXT_PROMPTS, repeats=3, **settings):
        torch.manual_seed(seed)
        return shear(**settings).generate_until(asks(texts, repeats, **SAMPLED))

    samples = draw(1)
    assert len(set(samples)) == 9
    assert draw(1, max_batch_size=1, draft=False) == samples
    assert draw(1, tiny.TEXT_PROMPTS[:0:-1], repeats=2) == samples[6:8] + samples[3:5]
    assert not set(draw(2)) & set(samples)


def test_a_model_that_is_evaluated_again_follows_the_new_seed(shear):
    lm, settings = shear(), SAMPLED | {"max_gen_toks": 12}
    first, second = (run(lm, "shear_demo", limit=2, gen_kwargs=settings, torch_random_seed=s) for s in (1, 2))
    assert first["samples"]["shear_demo"][0]["resps"] != second["samples"]["shear_demo"][0]["resps"]
    assert [(r["config"]["shear"]["seed"], r["config"]["shear"]["tokens"]) for r in (first, second)] == [
        (1, 24),
        (2, 24),
    ]


def test_a_later_run_without_use_cache_reads_no_cache(shear, tmp_path):
    lm, cached = shear(), {"use_cache": str(tmp_path / "cache")}
    runs = [run(lm, "shear_demo", limit=2, gen_kwargs={"max_gen_toks": 5}, **o) for o in (cached, cached, {})]
    assert [r["config"]["shear"]["samples_from_cache"] for r in runs] == [0, 2, 0]


def test_the_artifacts_marker_reaches_the_grader(shear, talker_folder, monkeypatch):
    tiny.artifact(talker_folder, think_end="</reason>").save(built_folder(talker_folder))
    lm = shear()
    monkeypatch.setattr(lm.codec, "decode", lambda _: r"<reason>It could be \boxed{84}. Checking")
    [[verdict]] = verdicts(run(lm, "shear_demo", limit=1, gen_kwargs={"max_gen_toks": 2}), "shear_demo")
    assert verdict["answer"] is None


def test_parallelize(shear):
    assert shear(parallelize=True, max_cpu_memory="1GiB").generate_until(asks()) == shear().generate_until(
        asks()
    )


def test_the_default_batch_size_is_not_serial(shear):
    lm = shear(batch_size=1, device="cuda:0")
    lm.generate_until(asks())
    assert lm.engine.counts.passes <= 40


def test_a_budget_shrinks_and_a_prompt_is_never_cut(shear, caplog):
    lm = shear(max_length=20)
    [response] = lm.generate_until(asks(["Hello"], max_gen_toks=32768))
    assert (response.record.tokens, response.record.finish) == (19, "context")
    assert lm.get_model_info()["shear"]["budgets_shrunk"] == 1
    assert "shrank to fit the context of 20" in caplog.text
    with pytest.raises(ShearError, match="never cut"):
        lm.generate_until(asks(["Hello " * 20]))
    with pytest.raises(ShearError, match="never cut"):
        lm.loglikelihood([Instance("loglikelihood", {}, ("Hello " * 21, "there"), 0)])


def test_the_checkpoint_gives_its_end_tokens_and_nothing_else(shear, caplog):
    [plain], lm = shear().generate_until(asks(["Hello"])), shear()
    lm.model.generation_config.update(repetition_penalty=1.3, max_new_tokens=2)
    assert lm.generate_until(asks(["Hello"])) == [plain]
    assert "hf would use repetition_penalty=1.3, max_new_tokens=2" in caplog.text
    lm.model.generation_config.eos_token_id = [2, *lm.tok_encode("\n\n")]
    [ended] = ShearLM(lm.model, tokenizer=lm.tokenizer).generate_until(asks(["Hello"]))
    assert (ended, ended.record.finish) == (plain.split("\n\n")[0], "eos")


def test_use_cache_serves_only_its_own_settings(shear, talker_folder, tmp_path):
    def cached(lm, requests):
        return CachingLM(lm, str(tmp_path / "cache.db")).generate_until(requests)

    hf = cached(HFLM(talker_folder, device="cpu"), asks())
    strong = cached(shear(beta=20), asks())
    assert strong != hf
    assert cached(shear(beta=5), asks()) == shear(beta=5).generate_until(asks()) != strong
    assert cached(HFLM(talker_folder, device="cpu"), asks()) == hf

    again = shear(beta=20, draft=False, kv_tokens=999, max_batch_size=2)
    assert [r.record for r in cached(again, asks())] == [r.record for r in strong]
    assert again.engine.counts.passes == 0
    assert again.get_model_info()["shear"]["samples_from_cache"] == 3
    tiny.artifact(talker_folder, layer=2).save(built_folder(talker_folder))
    assert cached(shear(beta=20), asks()) != strong

    # A temperature alone samples too, and the harness's own cache would replay one sample for every repeat.
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        repeats = asks(repeats=2, temperature=8.0)
        assert cached(shear(), repeats) == shear().generate_until(repeats)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"betta": 1}, "unknown model argument 'betta': did you mean beta?"),
        ({"beta": -1.0}, "beta=-1.0: .*greater than or equal to 0"),
        ({"lam": "nan"}, "lam='nan'"),
        ({"k": 2.5}, "k=2.5"),
        ({"method": "sheer"}, "method=sheer: choose vanilla"),
        ({"method": "vote+consistency"}, "choose vanilla"),
        ({"strength": 0.3}, "use method=shear_scaled"),
        ({"method": "vote", "beta": 2}, "beta has no effect with method=vote"),
        ({"artifact": "nowhere"}, "artifact=nowhere is neither"),
        ({"max_batch_size": 0}, "max_batch_size"),
        ({"truncation": True}, "never cut"),
        ({"pretrained": tiny.SMOL}, f"Build one with: shear build --model {tiny.SMOL}$"),
        ({"pretrained": "google/flan-t5-small"}, "t5 architecture is not supported"),
        ({"pretrained": "./missing/model"}, "cannot load ./missing/model"),
    ],
)
def test_bad_arguments_stop_before_the_weights_load(shear, monkeypatch, settings, message):
    monkeypatch.delattr(HFLM, "_create_model")
    with pytest.raises(ShearError, match=message) as error:
        shear(**settings)
    assert "\n" not in str(error.value)


def test_arguments_are_read_as_either_of_the_harnesss_parsers_gives_them(shear):
    assert (
        shear(k=3.0, beta="2", kv_tokens="none", artifact=None).settings.resolved()
        == shear(k=3, beta=2).settings.resolved()
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"repetition_penalty": 1.1}, "repetition_penalty=1.1 is not implemented"),
        ({"seed": 3}, "seed=3 is not implemented"),
        ({"do_sample": True}, "needs a temperature"),
        ({"temperature": 1, "top_p": 0}, "top_p=0"),
        ({"max_gen_toks": 0}, "max_gen_toks=0"),
    ],
)
def test_a_generation_setting_is_never_ignored(shear, settings, message):
    with pytest.raises(ShearError, match=message):
        shear().generate_until(asks(num_beams=1, **settings))


def test_another_models_artifact_is_refused(shear, tmp_path):
    other = tiny.model(vocabulary=200, seed=5)
    tiny.artifact("some/other", weight_sample=weight_sample(other)).save(tmp_path / "other")
    with pytest.raises(ShearError, match="built for some/other"):
        shear(artifact=tmp_path / "other")


def test_with_no_model_it_takes_the_artifacts_or_the_default(shear, talker_folder, caplog):
    given = {"artifact": str(built_folder(talker_folder))}
    assert ShearLM.create_from_arg_obj(given).pretrained == given["pretrained"] == talker_folder
    assert arguments.default_model(None) == "HuggingFaceTB/SmolLM2-1.7B-Instruct"
    assert [r.levelno for r in caplog.records if "this run uses" in r.message] == [logging.WARNING] * 2
