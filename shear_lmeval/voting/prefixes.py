"""Turns a cut in a trace's text into the tokens that a completion starts from."""

from bisect import bisect_right
from collections.abc import Sequence

from shear_lmeval.generation.question import Question
from shear_lmeval.generation.text import Codec

PARTIAL = "\ufffd"


def token_cuts(codec: Codec, response: Sequence[int], cuts: Sequence[int]) -> list[int]:
    """For each offset in the text, the number of tokens that lie wholly before it."""
    counts, offsets = [0], [-len(_dropped_space(codec, response))]
    for count, token in enumerate(response, 1):
        text = codec.piece(token)
        if PARTIAL in text:  # tokens that share a character are decoded together, and no fork parts them
            text = codec.decode(response[counts[-1] : count])
            if text.endswith(PARTIAL) and PARTIAL in "".join(map(codec.piece, response[count : count + 1])):
                continue
        if text:
            counts.append(count)
            offsets.append(offsets[-1] + len(text))
    return [counts[bisect_right(offsets, cut) - 1] for cut in cuts]


def tokenised_again(question: Question, response: Sequence[int], prefix: str) -> list[int]:
    """A prefix of the response's text, as the model would get it in one string with the prompt."""

    def encode(text: str) -> list[int]:
        return question.codec.tokenizer.encode(text, add_special_tokens=False)

    prefix = _dropped_space(question.codec, response) + prefix
    prompt, both = encode(question.text), encode(question.text + prefix)
    return both[len(prompt) :] if both[: len(prompt)] == prompt else encode(prefix)


def _dropped_space(codec: Codec, response: Sequence[int]) -> str:
    """SentencePiece leaves out the space that a text begins with."""
    return " " * (len(codec.piece(response[0])) - len(codec.decode(response[:1])))
