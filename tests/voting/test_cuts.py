import gzip
import json
from itertools import pairwise

import pytest
from transformers import AutoTokenizer, LlamaTokenizer

from shear_lmeval.generation.question import Question
from shear_lmeval.generation.text import Codec
from shear_lmeval.grading.thinking import thinking_markers
from shear_lmeval.voting.cuts import MARKERS, PARAGRAPH, marker_pattern, spread, subthought_ends
from shear_lmeval.voting.prefixes import token_cuts, tokenised_again
from tests import tiny

PAPER = marker_pattern(MARKERS)


def pieces(text, pattern=PAPER):
    return [text[a:b] for a, b in pairwise([0, *subthought_ends(text, pattern, thinking_markers(None))])]


@pytest.fixture(scope="module")
def question():
    tokenizer = AutoTokenizer.from_pretrained(tiny.SMOL)
    return Question(Codec(tokenizer, tiny.model()), "Go:\n", tokenizer.encode("Go:\n"), 10, 100)


@pytest.mark.parametrize(
    "expected",
    [
        ["x. ", "But wait, y. ", "Wait, z"],
        ["Solve it. Nowhere, Firstly, also so, wait, _So"],
        ["Okay, a. ", "Let me double-check. ", "Let me see. ", "Let's see"],
        ["<think>\nOkay, a.\n\n", "So b"],
        ["a (", "Hmm) ", "So, ", "Thus"],
        ["所以", "Wait等等"],
        [""],
    ],
)
def test_cuts_before_whole_markers_longest_first(expected):
    assert len(MARKERS) == 29
    assert pieces("".join(expected)) == expected


def test_only_the_reasoning_is_cut():
    assert pieces("a. So b.\n</think>\n\nSo c. Thus d") == ["a. ", "So b.\n"]


def test_markers_can_be_replaced():
    assert pieces("a. So 等等b (x) Also", marker_pattern(["等等", "(x)"])) == ["a. So ", "等等b ", "(x) Also"]


def test_paragraphs():
    assert pieces("\n\na\nb.\n\n\n c\n\nd\n\n", PARAGRAPH) == ["\n\na\nb.\n\n\n ", "c\n\n", "d\n\n"]


def test_a_fixed_number_is_spread_evenly():
    assert spread(range(12), 4) == [1, 4, 7, 10]
    assert spread(range(3), 4) == spread(range(3), None) == [0, 1, 2]


def test_sampled_forks_start_at_the_markers_token(question):
    tokenizer, text = question.codec.tokenizer, "所以 x = 4. Wait, 🙂.\nSo 5."
    tokens = tokenizer.encode("<|im_start|>" + text)
    counts = token_cuts(question.codec, tokens, subthought_ends(text, PAPER, thinking_markers(None)))
    assert [question.codec.decode(tokens[:n]) for n in counts] == [
        "所以 x = 4.",
        "所以 x = 4. Wait, 🙂.\n",
        text,
    ]


def test_greedy_forks_tokenise_the_cut_text_again(question):
    tokenizer = question.codec.tokenizer
    assert [tokenizer.decode(t) for t in tokenised_again(question, [100], "It is. ")] == [
        "It",
        " is",
        ".",
        " ",
    ]
    assert tokenizer.decode(tokenised_again(question, [100], "\n\nIt")) == "\n\nIt"


def test_sentencepiece_with_a_broken_character():
    words = [
        "<unk>",
        "<s>",
        "</s>",
        "▁",
        "a",
        "▁a",
        "S",
        "o",
        "So",
        "▁So",
        "<0x0A>",
        "<0xE2>",
        "<0x88>",
        "<0x9A>",
    ]
    merges = [("▁", "a"), ("S", "o"), ("▁", "So")]
    codec = Codec(LlamaTokenizer({word: i for i, word in enumerate(words)}, merges), tiny.model())
    tokens = [
        words.index(w)
        for w in ("▁a", "<0xE2>", "<0x88>", "<0x9A>", "So", "▁a", "<0x0A>", "<0xE2>", "<0x88>", "▁So")
    ]
    text = codec.decode(tokens)
    assert token_cuts(codec, tokens, subthought_ends(text, PAPER, codec.markers)) == [4, 9, 10]
    assert tokenised_again(Question(codec, "a", [5], 9, 99), tokens, "a√") == tokens[:4]


def test_real_traces_join_back_exactly(shared_data, question):
    lines = [
        line
        for path in sorted(shared_data.glob("traces/*.gz"))
        for line in gzip.decompress(path.read_bytes()).splitlines()
    ]
    assert len(lines) == 353
    for number, line in enumerate(lines):
        text = json.loads(line)["response"]
        reasoning = text.split("</think>")[0].split("<|end_of_thought|>")[0]
        assert "".join(pieces(text)) == "".join(pieces(text, PARAGRAPH)) == reasoning
        assert all(piece.startswith(MARKERS) for piece in pieces(text)[1:])
        if number % 20 == 0:
            tokens, ends = (
                question.codec.tokenizer.encode(text),
                subthought_ends(text, PAPER, question.codec.markers),
            )
            for end, count in spread(
                list(zip(ends, token_cuts(question.codec, tokens, ends), strict=True)), 5
            ):
                prefix = question.codec.decode(tokens[:count])
                assert text[:end].startswith(prefix)
                assert end == len(text) or len(question.codec.decode(tokens[: count + 1])) > end
