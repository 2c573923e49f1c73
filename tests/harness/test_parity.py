"""With no edit, `--model shear` is `--model hf`."""

import pytest
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from transformers import AutoTokenizer

from shear_lmeval.editing.artifact import built_folder
from shear_lmeval.engine.architectures import SUPPORTED
from shear_lmeval.harness.model import ShearLM
from tests import tiny
from tests.tiny import asks

NO_EDIT = [{"method": "vanilla"}, {"beta": 0, "lam": 0}]


@pytest.mark.parametrize("name", SUPPORTED)
def test_tiny_models(name, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(tiny.SMOL)
    tiny.talker(tokenizer, tiny.WORDS, name).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    tiny.artifact(str(tmp_path)).save(built_folder(str(tmp_path)))
    common = {
        "pretrained": str(tmp_path),
        "dtype": "float32",
        "device": "cpu",
        "attn_implementation": "eager",
    }
    requests = asks(max_gen_toks=80) + asks(until=["7.", "\n\n\n"])
    expected = HFLM(**common).generate_until(requests)
    for settings in NO_EDIT:
        assert ShearLM(**common, **settings).generate_until(requests) == expected


def test_a_real_model():
    tiny.artifact(tiny.SMOL, width=576, layer=15).save(built_folder(tiny.SMOL))
    common = {"pretrained": tiny.SMOL, "dtype": "float32", "device": "cpu"}
    hf = HFLM(**common, batch_size=4)
    chat = [{"role": "user", "content": "Tom has 3 bags of 4 pears. How many pears? Reason step by step."}]
    requests = asks([*tiny.TEXT_PROMPTS, hf.apply_chat_template(chat)], max_gen_toks=64, until=["Question:"])
    pairs = [
        ("The capital of France is", " Paris"),
        ("The capital of France is", " a long way off"),
        ("", "Hi"),
    ]
    choices = [Instance("loglikelihood", {}, pair, 0) for pair in pairs]
    texts, scores = hf.generate_until(requests), hf.loglikelihood(choices)
    for settings in NO_EDIT:
        ours = ShearLM(**common, **settings)
        assert ours.apply_chat_template(chat) == requests[-1].args[0]
        assert ours.generate_until(requests) == texts
        assert ours.loglikelihood(choices) == [(pytest.approx(p, abs=1e-3), greedy) for p, greedy in scores]


def test_rolling_loglikelihood(shear, talker_folder):
    requests = [
        Instance("loglikelihood_rolling", {}, (text,), 0) for text in ("So it is 7.\n\n" * 20, "Wait")
    ]
    expected = HFLM(talker_folder, device="cpu", max_length=32).loglikelihood_rolling(requests)
    assert shear(method="vanilla", max_length=32).loglikelihood_rolling(requests) == pytest.approx(
        expected, rel=1e-4
    )


@pytest.mark.parametrize("marker", ["3", " Wait"])
def test_think_end_token_hides_the_thinking_from_tasks_but_not_from_the_record(shear, talker_folder, marker):
    expected = HFLM(talker_folder, device="cpu", think_end_token=marker).generate_until(asks())
    responses = shear(method="vanilla", think_end_token=marker).generate_until(asks())
    assert responses == expected
    assert [r.record.text for r in responses] == shear(method="vanilla").generate_until(asks()) != expected
