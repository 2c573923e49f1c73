"""Logits to tokens. A sampled token is a function of its logits and one random key.

Tokens race: each gets a random time from the key and its own id, divided by its probability, and the
earliest wins. Rounding that differs between batches changes the winner only in a photo finish, whereas it
would shift every boundary of a cumulative sum.
"""

import torch
from torch import Tensor, nn

from shear_lmeval.engine.request import Sampling

FIRST_TRY = 64  # candidates for top-p; most rows need no more
CHUNK = 128
SPLITMIX = [n - 2**64 for n in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)]  # as int64


def argmax(logits: Tensor) -> Tensor:
    """`logits.argmax(-1)` in two stages, since a plain maximum is far quicker than its index."""
    chunks = _chunks(logits, -torch.inf)
    best = chunks.amax(-1).argmax(-1)
    return best * CHUNK + chunks[_count(len(best), best), best].argmax(-1)


def sample(logits: Tensor, sampling: Sampling, keys: Tensor) -> Tensor:
    """Temperature, top-k, top-p, then min-p: the order that transformers applies them in."""
    scaled = logits.float() if sampling.temperature == 1 else logits.float() / sampling.temperature
    if sampling.top_k:
        top, tokens = scaled.topk(min(sampling.top_k, scaled.shape[1]))
        return _draw_sorted(top.softmax(-1), tokens, sampling, keys)
    probs = scaled.softmax(-1)
    if sampling.top_p < 1:
        return _draw_nucleus(probs, sampling, keys, FIRST_TRY)
    # A chunk first and then a token in it, which takes a few hundred random times, not one for each token.
    chunks = _chunks(_above_min_p(probs, sampling), 0)
    best = _race(chunks.sum(-1), -1 - _count(chunks.shape[1], keys), keys)[:, 0]
    tokens = best[:, None] * CHUNK + _count(CHUNK, keys)
    return tokens.gather(1, _race(chunks[_count(len(best), keys), best], tokens, keys))[:, 0]


def _draw_nucleus(probs: Tensor, sampling: Sampling, keys: Tensor, candidates: int) -> Tensor:
    """Sorts only the likeliest tokens, and more of them only for the rows whose nucleus is larger."""
    top, tokens = probs.topk(min(candidates, probs.shape[1]))
    drawn = _draw_sorted(top, tokens, sampling, keys)
    flat = (top.sum(-1) < sampling.top_p).nonzero()[:, 0]
    if len(flat) and candidates < probs.shape[1]:
        drawn[flat] = _draw_nucleus(probs[flat], sampling, keys[flat], candidates * 16)
    return drawn


def _draw_sorted(probs: Tensor, tokens: Tensor, sampling: Sampling, keys: Tensor) -> Tensor:
    nucleus = probs * (probs.cumsum(-1) - probs < sampling.top_p)
    return tokens.gather(1, _race(_above_min_p(nucleus, sampling), tokens, keys))[:, 0]


def _above_min_p(probs: Tensor, sampling: Sampling) -> Tensor:
    return probs * (probs >= sampling.min_p * probs.amax(-1, keepdim=True)) if sampling.min_p else probs


def _race(weights: Tensor, names: Tensor, keys: Tensor) -> Tensor:
    """Each row's winning column, as [rows, 1]. The times are exponential, from a SplitMix64 hash."""
    bits = keys[:, None] + names * SPLITMIX[0]
    bits = (bits ^ (bits >> 30 & 2**34 - 1)) * SPLITMIX[1]
    bits = (bits ^ (bits >> 27 & 2**37 - 1)) * SPLITMIX[2]
    uniform = ((bits >> 11 & 2**53 - 1) * 2.0**-53).clamp_(2.0**-53, 1 - 2.0**-24)
    return (weights / -torch.log1p(-uniform)).argmax(-1, keepdim=True)


def _chunks(values: Tensor, fill: float) -> Tensor:
    if short := -values.shape[1] % CHUNK:
        values = nn.functional.pad(values, (0, short), value=fill)
    return values.view(len(values), -1, CHUNK)


def _count(n: int, like: Tensor) -> Tensor:
    return torch.arange(n, device=like.device)
