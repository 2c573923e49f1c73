"""Compiles a decoder layer, which fuses its norms, activation and rotary embedding into a few kernels.

All layers share the code, whatever the number of tokens, so this takes seconds and not minutes.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves


def fused(layer: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
    for value in tree_leaves((args, kwargs)):
        if isinstance(value, Tensor) and value.ndim > 1:  # [1, tokens, ...]
            torch._dynamo.mark_dynamic(value, 1)
    # Every model in the process adds to the count of compilations.
    with torch._dynamo.config.patch(recompile_limit=256), ExitStack() as undo:
        for module in layer.children():  # transformers leaves idle hooks there that cannot be traced
            undo.callback(module._forward_hooks.update, module._forward_hooks.copy())
            module._forward_hooks.clear()
        return _compiled()(layer, *args, **kwargs)


@cache
def _compiled() -> Callable[..., Tensor]:
    return torch.compile(_forward, fullgraph=True, dynamic=False)


def _forward(layer: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
    return type(layer).forward(layer, *args, **kwargs)
