import pytest
from transformers import AutoTokenizer

from shear_lmeval.engine import Job
from shear_lmeval.generation.question import Question
from shear_lmeval.generation.text import Codec
from tests import tiny


@pytest.fixture(scope="module", params=["several tokens", "a special token"])
def codec(request):
    tokenizer = AutoTokenizer.from_pretrained(tiny.SMOL)
    if request.param == "a special token":
        tokenizer.add_tokens(["<think>", "</think>"], special_tokens=True)
    return Codec(tokenizer, tiny.model())


def respond(codec, prompt, text, until):
    """What a model that wants to write `text` gets to return, and whether it was stopped."""
    question = Question(codec, prompt, codec.tokenizer.encode(prompt), 99, 999, until)
    request = question.request()
    job = Job(request, list(request.prompt))
    for token in codec.tokenizer.encode(text + "<|im_end|>"):
        job.tokens.append(token)
        job.finish = "eos" if token in request.end_tokens else "stop" if request.stop(job.tokens) else None
        if job.finish:
            record = question.record(job)
            return record.text, record.finish
    raise AssertionError


@pytest.mark.parametrize(
    ("prompt", "kept", "dropped", "until"),
    [
        ("Q:", " It is 4.\n", "Question: more", ["Question:"]),
        ("Q:", "答案是4", "。然后", ["。", "zzz"]),
        ("Q:", "a ", "<|repo_name|> b", ["<|repo_name|>"]),
        ("Q: <think>\n", "Question: hm\n\nok</think>\n\nIt is 4.", "\n\nMore", ["Question:", "\n\n"]),
        ("Q:", "<think>\nQuestion: hm</think> 4 ", "Question: no", ["Question:"]),
        ("Q: <think>\n\n</think>\n\n", "4", "\n\nMore", ["\n\n"]),
    ],
)
def test_a_stop_string_fires_only_after_the_thinking(codec, prompt, kept, dropped, until):
    assert respond(codec, prompt, kept + dropped, until) == (kept, "stop")


def test_unfinished_thinking_is_kept_whole(codec):
    assert respond(codec, "<think>\n", "a\n\nb\n\nc", ["\n\n"]) == ("a\n\nb\n\nc", "eos")


def test_a_named_marker_means_that_the_model_thinks_from_the_start(codec):
    thinker = Codec(codec.tokenizer, tiny.model(), "</think>", always_thinks=True)
    assert respond(thinker, "Q:", "a\n\nb</think>c\n\nd", ["\n\n"]) == ("a\n\nb</think>c", "stop")
    assert respond(thinker, "Q:", "a\n\nb", ["\n\n"]) == ("a", "eos")
    assert respond(thinker, "<think></think> It is", " 4\n\nb", ["\n\n"]) == (" 4", "stop")


def test_a_special_token_stops_by_its_id(codec):
    assert respond(codec, "Q:", "a<|im_start|>b", ["<|im_start|>"]) == ("a", "eos")
