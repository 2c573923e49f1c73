import pytest
import torch
from transformers import AutoTokenizer

from shear_lmeval.editing.control import Control
from shear_lmeval.editing.steps import StepRule, token_texts
from tests import reference, tiny


@pytest.mark.parametrize(
    ("pieces", "first_tokens", "delimiters"),
    [
        (["A", " b", ".\n\n", "C"], [0, 3], [2]),
        (["A", "\n", "\n", "C", "\n", "D"], [0, 3], [2]),
        (["\n", " ", "A", "\n\n", "\n\n", " ", "B"], [2, 6], [3]),
        (["A", "\n", " ", "\n", "B"], [0], []),
        (["A.\n\n", "B.\n\n", "C"], [0, 1, 2], [0, 1]),
        (["A", "\n", "\nB", "C"], [0, 3], [2]),
        (["A", "\n\n", "</think>", "\n\n", "B"], [0], [1]),
        (["A", ".</", "think", ">\n\n", "B"], [0], []),
        (["A", "</", "thing", ">\n\n", "B"], [0, 4], [3]),
        (["A", "<", "</", "th", "ink>", "\n\n", "B"], [0], []),
    ],
)
def test_anchors(pieces, first_tokens, delimiters):
    tokens = list(range(len(pieces)))
    assert tiny.anchors(StepRule(pieces), tokens) == first_tokens
    assert tiny.anchors(StepRule(pieces, anchor="delimiter"), tokens) == delimiters


@pytest.mark.parametrize("name", [tiny.SMOL, "openai-community/gpt2"])
def test_real_tokenizers(name):
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokens = tokenizer.encode("So it is 4.\n\nThen 5\nor 6.\n\n\n Now 7.</think>\n\nAfter\n\nthat")
    anchors = tiny.anchors(StepRule(token_texts(tokenizer)), [*tokens, len(tokenizer) + 5])
    assert [tokenizer.decode(tokens[i]) for i in anchors] == ["So", "Then", " Now"]


@pytest.mark.parametrize("taus", [(0.2, 0.7), (0.0, 1.0), (1e-42, 1.0), (0.0, 0.0), (1.0, 1.0), (0.5, 0.5)])
def test_the_control_law_is_the_printed_one_at_any_thresholds(taus):
    scores = [0.0, 1.0, 0.5, 0.49, 0.48, 0.5, 0.52, 0.1, 0.1, 0.1, 0.12, 0.3, 0.0, 0.9, 1.0]
    windows = torch.tensor([torch.nan] * 4 + scores).unfold(0, 5, 1)
    expected = [reference.alpha(scores[: i + 1], *taus) for i in range(len(scores))]
    assert Control().alpha(windows, torch.tensor(taus)).tolist() == pytest.approx(expected, abs=1e-5)
