"""The harness's own `hf` model, on a tiny GPT-2 that reads one character a token."""

import string

import pytest
import torch
from lm_eval.models.huggingface import HFLM
from lm_eval.models.openai_completions import LocalCompletionsAPI
from tokenizers import Tokenizer, decoders, models
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

from shear_lmeval.errors import ShearError
from tests.tasks.scripted import box, run, scores, verdicts

DEMO = "shear_demo"
VOCAB = {token: index for index, token in enumerate(["<eos>", *string.printable, "</think>"])}


def tiny(context=512, *, says=None, opening="", special=(), **options):
    """Returns the model and a list of its `generate` calls. `says` forces the text that it writes."""
    backend = Tokenizer(models.BPE(VOCAB, []))
    backend.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>")
    tokenizer.add_tokens(["</think>"], special_tokens="</think>" in special)
    tokenizer.chat_template = "{{ messages[-1].content }}\n" + opening
    torch.manual_seed(0)
    shape = {"n_embd": 8, "n_layer": 1, "n_head": 1, "bos_token_id": 0, "eos_token_id": 0}
    model = GPT2LMHeadModel(GPT2Config(vocab_size=len(VOCAB), n_positions=context, **shape)).eval()
    calls, generate = [], model.generate

    def recorded(input_ids, **settings):
        forced = tokenizer.encode(says) + [0] if says else [VOCAB["x"]] * context
        output = generate(
            input_ids,
            prefix_allowed_tokens_fn=lambda _, ids: [forced[len(ids) - input_ids.shape[1]]],
            **settings,
        )
        new_tokens = output.shape[1] - input_ids.shape[1]
        calls.append(settings | {"prompt": tokenizer.decode(input_ids[0]), "new_tokens": new_tokens})
        return output

    model.generate = recorded
    return HFLM(model, tokenizer=tokenizer, **options), calls


@pytest.mark.parametrize(
    "budget", [16000, 300]
)  # `hf` alone fails on the first, and cuts the prompt on the second
def test_budget_shrinks_to_the_context_and_the_prompt_stays_whole(budget, tmp_path):
    lm, calls = tiny(context=320)
    results = run(lm, DEMO, limit=1, gen_kwargs={"max_gen_toks": budget}, use_cache=str(tmp_path / "cache"))
    assert calls[0]["prompt"].startswith("A ferry carries")
    assert calls[0]["new_tokens"] == 128
    assert results["configs"][DEMO]["metadata"]["budget_shrunk"] == {"context": 320, "smallest_budget": 128}


def test_a_prompt_longer_than_the_context_stops_the_run_early():
    lm, calls = tiny(context=100)
    with pytest.raises(ShearError, match="no room to answer.*context of 100"):
        run(lm, DEMO, limit=1)
    assert calls == []


def test_an_api_client_with_no_stated_context_stops_before_any_request(tmp_path):
    pytest.importorskip("tenacity")  # lm-eval's API extra
    tiny()[0].tokenizer.save_pretrained(tmp_path)
    lm = LocalCompletionsAPI(model=str(tmp_path), tokenizer_backend="huggingface")
    with pytest.raises(ShearError, match="max_length=N"):
        run(lm, DEMO, limit=1, gen_kwargs={"max_gen_toks": 16000})


def test_aime_override_shrinks_only_a_budget_that_the_stock_task_fails_on(shared_data, monkeypatch):
    monkeypatch.setenv("SHEAR_DATA_DIR", str(shared_data / "hub"))
    lm, calls = tiny(context=1024, says="7")
    run(lm, "aime24", limit=1)
    run(lm, "aime24", limit=1, gen_kwargs={"max_gen_toks": 1000})
    assert calls[0]["prompt"].startswith("Question:")
    assert len(calls[1]["prompt"]) == 24


def test_the_checkpoints_decoding_settings_are_not_inherited():
    lm, calls = tiny()
    lm.model.generation_config.update(repetition_penalty=1.3, max_new_tokens=3)
    run(lm, DEMO, limit=1, gen_kwargs="temperature=0.7,top_p=0.95,max_new_tokens=20")
    wanted = {"do_sample": True, "temperature": 0.7, "top_p": 0.95, "top_k": 0, "repetition_penalty": 1}
    assert (wanted | {"new_tokens": 20}).items() <= calls[0].items()
    assert lm.model.generation_config.max_new_tokens == 3


@pytest.mark.parametrize(
    "options",
    [{}, {"think_end_token": "</think>"}, {"think_end_token": VOCAB["</think>"]}, {"special": ["</think>"]}],
)
@pytest.mark.parametrize(
    ("says", "answer"), [("Hm.</think>" + box(84), "84"), (box(84) + " Wait." * 9, None)]
)
def test_finished_thinking_scores_and_cut_off_thinking_does_not(options, says, answer):
    lm, _ = tiny(says=says, opening="<think>", **options)
    results = run(lm, DEMO, limit=1, apply_chat_template=True, gen_kwargs={"max_gen_toks": 50})
    assert verdicts(results, DEMO)[0][0]["answer"] == answer


@pytest.mark.parametrize(("budget", "score"), [(40, 1), (19, 0)])
def test_a_cut_off_response_does_not_score_by_a_stray_number(budget, score):
    lm, _ = tiny(says="So it carries 84.\n\n\n\n")
    assert scores(run(lm, DEMO, limit=1, gen_kwargs={"max_gen_toks": budget}), DEMO)["math_equal"] == score
