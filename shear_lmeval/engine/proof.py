"""Holds a device's attention kernel to plain arithmetic, since each GPU and Triton compiles it anew."""

from functools import cache
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from shear_lmeval.engine.device import upload
from shear_lmeval.engine.plan import make_plan
from shear_lmeval.engine.request import Job, Request, Span
from shear_lmeval.engine.store import Pool, blocks_for
from shear_lmeval.errors import ShearError

TOKENS = 300  # two chunks
TOLERANCE = 0.02  # several times bfloat16's rounding


def plain_attention(
    query: Tensor, key: Tensor, value: Tensor, scale: float, window: int, cap: float
) -> Tensor:
    """In float64, on [tokens, heads, width]. The last of a sequence's tokens are the queries."""
    query, key, value = (x.double().transpose(0, 1) for x in (query, key, value))
    key, value = (x.repeat_interleave(len(query) // len(key), 0) for x in (key, value))
    scores = query @ key.mT * scale
    scores = cap * torch.tanh(scores / cap) if cap else scores
    positions = torch.arange(key.shape[1])
    age = positions[-query.shape[1] :, None] - positions
    return (scores.masked_fill((age < 0) | (age >= window), -torch.inf).softmax(-1) @ value).transpose(0, 1)


@cache
def prove(
    kernels: ModuleType,
    device: torch.device,
    dtype: torch.dtype,
    shape: tuple[int, int, int],
    window: int,
    cap: float,
) -> None:
    (heads, kv_heads, width), generator = shape, torch.Generator().manual_seed(0)
    inputs = [
        torch.randn(TOKENS, n, width, generator=generator).to(dtype) for n in (heads, kv_heads, kv_heads)
    ]
    job, settings = Job(Request([]), [], blocks=np.arange(blocks_for(TOKENS))), (width**-0.5, window, cap)
    plan = make_plan([Span(job, 0, [0] * TOKENS)], {}, max(1, kernels.TILE_ROWS * kv_heads // heads), 256)
    pool = Pool.empty(kernels.block_size(kv_heads, width), dtype, device)
    pool.grow(len(job.blocks))
    ours = kernels.attend(*(x.to(device) for x in inputs), pool.address, upload(plan, device), *settings)
    query, key, value = inputs
    exact = plain_attention(query, key, value, *settings)
    if not ((ours.cpu() - exact).norm(dim=(1, 2)) <= TOLERANCE * exact.norm(dim=(1, 2))).all():
        raise ShearError(
            f"our attention kernel gives wrong results on {device}, so use engine=vllm or --device cpu"
        )
