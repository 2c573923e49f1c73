"""Turns a cut in a trace's text into the tokens that a completion starts from."""

from bisect import bisect_right
from collections.abc import Sequence

from tokenizers.decoders import DecodeStream

from shear_lmeval.generation.question import Question


def token_cuts(question: Question, response: Sequence[int], cuts: Sequence[int]) -> list[int]:
    """For each offset in the text, the number of tokens that lie wholly before it."""
    codec, stream = question.codec, DecodeStream(skip_special_tokens=False)
    counts, offsets = [0], [0]
    for count, token in enumerate(response, 1):
        # A token that ends inside a character gives nothing yet, and is no place to fork.
        if codec.shows(token) and (text := stream.step(codec.tokenizer.backend_tokenizer, token)):
            counts.append(count)
            offsets.append(offsets[-1] + len(text))
    return [counts[bisect_right(offsets, cut) - 1] for cut in cuts]


def tokenised_again(question: Question, prefix: str) -> list[int]:
    """`prefix` as the model would get it in one string with the prompt."""

    def encode(text: str) -> list[int]:
        return question.codec.tokenizer.encode(text, add_special_tokens=False)

    prompt, both = encode(question.text), encode(question.text + prefix)
    return both[len(prompt) :] if both[: len(prompt)] == prompt else encode(prefix)
