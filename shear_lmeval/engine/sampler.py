"""Logits to tokens. A sampled token is a function of its logits and one uniform draw."""

import torch
from torch import Tensor

from shear_lmeval.engine.request import Sampling

FIRST_TRY = 64  # candidates for top-p; most rows need no more
CHUNK = 128


def argmax(logits: Tensor) -> Tensor:
    """`logits.argmax(-1)` in two stages, since a plain maximum is far quicker than its index."""
    rows, vocabulary = logits.shape
    if vocabulary % CHUNK:
        return logits.argmax(-1)
    chunks = logits.view(rows, -1, CHUNK)
    best = chunks.amax(-1).argmax(-1)
    return best * CHUNK + chunks[torch.arange(rows, device=logits.device), best].argmax(-1)


def sample(logits: Tensor, sampling: Sampling, uniforms: Tensor) -> Tensor:
    """Temperature, top-k, top-p, then min-p: the order that transformers applies them in."""
    scaled = logits.float() if sampling.temperature == 1 else logits.float() / sampling.temperature
    if sampling.top_k:
        top, tokens = scaled.topk(min(sampling.top_k, scaled.shape[1]))
        return _draw_sorted(top.softmax(-1), tokens, sampling, uniforms)
    probs = scaled.softmax(-1)
    if sampling.top_p == 1:
        return _draw(probs, sampling, uniforms)
    return _draw_nucleus(probs, sampling, uniforms, FIRST_TRY)


def _draw_nucleus(probs: Tensor, sampling: Sampling, uniforms: Tensor, candidates: int) -> Tensor:
    """Sorts only the likeliest tokens, and more of them only for the rows whose nucleus is larger."""
    top, tokens = probs.topk(min(candidates, probs.shape[1]))
    drawn = _draw_sorted(top, tokens, sampling, uniforms)
    flat = (top.sum(-1) < sampling.top_p).nonzero()[:, 0]
    if len(flat) and candidates < probs.shape[1]:
        drawn[flat] = _draw_nucleus(probs[flat], sampling, uniforms[flat], candidates * 16)
    return drawn


def _draw_sorted(probs: Tensor, tokens: Tensor, sampling: Sampling, uniforms: Tensor) -> Tensor:
    nucleus = probs * (probs.cumsum(-1) - probs < sampling.top_p)
    return tokens.gather(1, _draw(nucleus, sampling, uniforms)[:, None])[:, 0]


def _draw(weights: Tensor, sampling: Sampling, uniforms: Tensor) -> Tensor:
    """`uniforms` lie in (0, 1], so the first sum to reach one never ends on a token of weight 0."""
    if sampling.min_p:
        weights = weights * (weights >= sampling.min_p * weights.amax(-1, keepdim=True))
    sums = weights.cumsum(-1)
    return torch.searchsorted(sums, uniforms[:, None] * sums[:, -1:])[:, 0]
