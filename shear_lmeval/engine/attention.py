"""The attention function that the model calls in place of its own."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from shear_lmeval.engine.proof import prove
from shear_lmeval.engine.store import Pool

NAME, SURVEY = "shear_blocks", "shear_survey"
NO_WINDOW = 2**30
HAS_TRITON = find_spec("triton") is not None


@dataclass(frozen=True)
class Site:
    """One layer's attention."""

    pool: Pool
    scale: float
    window: int


def home(device: torch.device) -> torch.device:
    """Where a layer on `device` keeps its keys and attends: on the CPU, unless we have a kernel for it."""
    return device if device.type == "cuda" and HAS_TRITON else torch.device("cpu")


@cache
def kernels(device: torch.device) -> ModuleType:
    return import_module(f"shear_lmeval.engine.kernels.{home(device).type}")


def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    pool: Tensor,
    plan: Tensor,
    scaling: float,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """[1, heads, tokens, width] in, [1, tokens, heads, width] out."""
    device, dtype = home(value.device), _stored(value.dtype)
    inputs = [x[0].transpose(0, 1).to(device, dtype) for x in (query, key, value)]
    output = torch.ops.shear.attend.default(
        *inputs, pool.to(device), plan.to(device), scaling, sliding_window or NO_WINDOW, softcap or 0.0
    )
    return output[None].to(value.device, value.dtype), None


def survey(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    add_site: Callable[[Site], None],
    scaling: float,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Stands in for `attend` in a first pass, to give each layer a pool that suits it."""
    device, kv_heads, width = home(value.device), value.shape[1], value.shape[3]
    dtype, window = _stored(value.dtype), sliding_window or NO_WINDOW
    if device.type != "cpu":
        prove(kernels(device), device, dtype, (query.shape[1], kv_heads, width), window, softcap or 0.0)
    add_site(Site(Pool.empty(kernels(device).block_size(kv_heads, width), dtype, device), scaling, window))
    return torch.zeros_like(query.transpose(1, 2), dtype=value.dtype), None


def _stored(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype == torch.float64 else dtype


# An operator, so that torch.compile sees one opaque call. It stores the keys and values, and then attends.
torch.library.define(
    "shear::attend",
    "(Tensor query, Tensor key, Tensor value, Tensor pool, Tensor plan, float scale, int window, float cap)"
    " -> Tensor",
)
torch.library.register_fake("shear::attend", lambda query, *_: query.new_empty(query.shape))
torch.library.impl("shear::attend", ("cpu", "cuda"), lambda q, *rest: kernels(q.device).attend(q, *rest))
AttentionInterface.register(NAME, attend)
AttentionInterface.register(SURVEY, survey)
