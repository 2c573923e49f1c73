import re
from pathlib import Path

import pytest
import torch
from lm_eval.models.huggingface import HFLM
from transformers import AutoTokenizer

from shear_lmeval.editing.artifact import built_folder
from shear_lmeval.engine import Engine
from shear_lmeval.errors import ShearError
from shear_lmeval.grading import extract_answer
from shear_lmeval.harness.model import ShearLM
from shear_lmeval.pieces import edit, registry
from shear_lmeval.pieces.baselines import DRAFT, FINISHED, SECOND_THOUGHT
from shear_lmeval.settings import Settings
from tests import tiny

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}"
)


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    """Its template opens the thinking, and it ends it in two tokens."""
    tokenizer, folder = AutoTokenizer.from_pretrained(tiny.SMOL), tmp_path_factory.mktemp("thinker")
    tokenizer.chat_template = TEMPLATE
    tokenizer.add_tokens(["</thi", "nk>"])
    tiny.talker(tokenizer, [*tiny.WORDS, " but", "</thi", "nk>"], seed=2).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def chat(lm, *contents):
    roles = ["user", "assistant"] * len(contents)
    return lm.apply_chat_template([{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)])


def texts(lm, prompts, **settings):
    return lm.generate_until(tiny.asks(prompts, **settings))


def test_cod_asks_what_a_user_would_with_the_instruction(thinker, monkeypatch):
    submit, fed = Engine.submit, []
    monkeypatch.setattr(Engine, "submit", lambda engine, r: fed.append(r.prompt) or submit(engine, r))
    lm, shots = ShearLM(thinker, method="cod"), ["1 + 1?", "2"]
    bos = lm.tokenizer.bos_token
    for given, wanted in [
        (chat(lm, "2 + 2?"), chat(lm, f"2 + 2?\n\n{DRAFT}")),
        (chat(lm, *shots, "2 + 2?") + "So", chat(lm, *shots, f"2 + 2?\n\n{DRAFT}") + "So"),
        ("Q: 2 + 2?\nA:", f"{DRAFT}\n\nQ: 2 + 2?\nA:"),
        (f"{bos}Q:", f"{bos}{DRAFT}\n\nQ:"),
    ]:
        texts(lm, [given], max_gen_toks=1)
        assert fed.pop() == lm.tok_encode(wanted)


def test_a_reworded_prompt_keeps_the_special_tokens_around_it(thinker):
    lm = ShearLM(thinker, method="vanilla")
    [question] = lm._questions(tiny.asks(["Hello there"]))
    question.prompt[:] = [1, *question.prompt, 2]
    assert question.reworded("Bye").prompt == [1, *lm.tok_encode("Bye"), 2]


@pytest.mark.parametrize("opens", [True, False])
def test_nothinking_gives_the_task_a_closed_block(thinker, opens):
    lm, vanilla = ShearLM(thinker, method="nothinking"), ShearLM(thinker, method="vanilla")
    prompt = chat(lm, "2 + 2?").removesuffix("" if opens else "<think>\n")
    block = "<think>\n" * (not opens) + f"{FINISHED}\n</think>\n\n"
    for until in ([], ["7"]):
        [ours], [rest] = texts(lm, [prompt], until=until), texts(vanilla, [prompt + block], until=until)
        assert ours == ours.record.text == block + rest
        assert (ours.record.tokens, ours.record.finish) == (rest.record.tokens, "stop" if until else "length")
    assert extract_answer(ours + r" \boxed{4}", prompt=prompt, cut_off=True) == "4"


def test_nothinking_joins_an_edit_and_a_vote(thinker):
    tiny.artifact(thinker).save(built_folder(thinker))
    voting = {"split": "paragraph", "vote_stop": "all", "beta": 20}
    lm = ShearLM(thinker, method="vote+nothinking+shear", **voting)
    prompt, block = chat(lm, "2 + 2?"), f"{FINISHED}\n</think>\n\n"
    [ours], [rest] = (
        texts(lm, [prompt]),
        texts(ShearLM(thinker, method="shear+vote", **voting), [prompt + block]),
    )
    ours, rest = ours.record.vote, rest.record.vote
    assert ours.first.text == block + rest.first.text
    assert ours.answers == rest.answers
    assert ours.cuts == [cut + len(block) for cut in rest.cuts] != []
    assert [s["offset"] for s in ours.first.steps] == [s["offset"] + len(block) for s in rest.first.steps]


def test_nowait_bans_second_thoughts_only_while_thinking(thinker):
    lm = ShearLM(thinker, method="nowait")
    prompts = [chat(lm, f"{n} + 2?") for n in range(8)]
    responses, banned = texts(lm, prompts, max_gen_toks=80), lm.tok_encode(" Wait but")
    for prompt, response in zip(prompts, responses, strict=True):
        written, output = [], lm.model(tiny.ids(lm.tok_encode(prompt)))
        while len(written) < 80:
            logits = output.logits[0, -1].detach()
            if "</think>" not in lm.tokenizer.decode(written):
                logits[banned] = -torch.inf
            written.append(logits.argmax().item())
            output = lm.model(tiny.ids(written[-1:]), past_key_values=output.past_key_values)
        assert response == lm.codec.decode(written)
    assert any(" Wait" in response.partition("</think>")[2] for response in responses)
    plain = texts(ShearLM(thinker, method="vanilla"), prompts, max_gen_toks=80)
    assert any(" Wait" in response.partition("</think>")[0] for response in plain)


def test_which_tokens_are_second_thoughts():
    assert all(map(SECOND_THOUGHT.fullmatch, ["Wait", " wait", ".WAIT", "\n\nHmm", "_check", ", but"]))
    assert not any(map(SECOND_THOUGHT.fullmatch, [" waiter", " await", " know", " many", "1any", " "]))


@pytest.mark.parametrize("method", ["nothinking", "nowait"])
def test_a_thinking_method_refuses_what_does_not_think(thinker, talker_folder, method, monkeypatch):
    with pytest.raises(ShearError, match=f"{method} needs a thinking model"):
        ShearLM(talker_folder, method="vanilla").use(Settings(method=method))
    with monkeypatch.context() as patch, pytest.raises(ShearError, match=f"{method} needs a thinking model"):
        patch.delattr(HFLM, "_create_model")
        ShearLM(talker_folder, method=method)
    assert texts(ShearLM(talker_folder, method=method, think_end_token="</think>"), ["Hi"], max_gen_toks=2)
    lm = ShearLM(thinker, method=method)
    with pytest.raises(ShearError, match="already closed the thinking"):
        texts(lm, [chat(lm, "2 + 2?") + "\n</think>\n\n"])


def test_the_example_in_the_docs_adds_two_pieces(talker_folder, request):
    [example] = re.findall(
        r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/ablations.md").read_text("utf-8"), re.S
    )
    request.addfinalizer(lambda: [registry.PIECES.pop(name, None) for name in ("careful", "shear_sparse")])
    tiny.artifact(talker_folder, edit_size=0.1).save(built_folder(talker_folder))

    def run(method):
        return texts(ShearLM(talker_folder, method=method, strength=1), tiny.TEXT_PROMPTS)

    exec(example, {"__name__": "mine"})
    first = run("careful+shear_sparse")
    assert run("careful+shear_scaled") != first != run("shear_sparse")
    # A piece that changes under its name is not answered from what was saved.
    exec(example.replace("kept / kept", "-kept / kept"), {"__name__": "mine"})
    assert run("careful+shear_sparse") != first
    for name in ("shear", "vote", "a+b"):
        with pytest.raises(ShearError, match="needs a new name"):
            edit(name)(run)
