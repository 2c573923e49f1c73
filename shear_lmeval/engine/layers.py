"""A Llama-style decoder layer in a dozen calls, for the CPU.

The model's own takes some sixty, which is a quarter of a pass. On a GPU, `fusion` does this job.
"""

from typing import Any

import torch
from torch import Tensor

from shear_lmeval.engine.attention import Site
from shear_lmeval.engine.kernels import cpu, lanes, pointwise
from shear_lmeval.engine.linears import Linears, is_plain

CLASSES = ("LlamaDecoderLayer", "MistralDecoderLayer", "Qwen2DecoderLayer", "Qwen3DecoderLayer")


def suits(layer: Any) -> bool:
    if type(layer).__name__ not in CLASSES or layer.mlp.config.hidden_act != "silu":
        return False
    types = {weight.dtype for weight in layer.parameters()}
    products = (module for name, module in layer.named_modules() if name.endswith("_proj"))
    return len(types) == 1 and types <= lanes.ELEMENTS.keys() and all(map(is_plain, products))


class Layer:
    """Stands in for the layer's `forward`."""

    def __init__(self, layer: Any, site: Site, linears: Linears) -> None:
        attention, mlp, config = layer.self_attn, layer.mlp, layer.mlp.config
        self._site, self._epsilon, self._width = site, config.rms_norm_eps, attention.head_dim
        self._heads = heads, kv_heads, _ = config.num_attention_heads, *[config.num_key_value_heads] * 2
        self._qkv, self._out = linears.product(attention.q_proj), linears.product(attention.o_proj)
        self._gate_up, self._down = linears.product(mlp.gate_proj), linears.product(mlp.down_proj)
        self._first_norm = layer.input_layernorm.weight.contiguous()
        self._second_norm = layer.post_attention_layernorm.weight.contiguous()
        self._head_norms = None
        if hasattr(attention, "q_norm"):
            self._head_norms = torch.cat(
                [attention.q_norm.weight] * heads + [attention.k_norm.weight] * kv_heads
            )

    def __call__(self, hidden: Tensor, *, position_embeddings: Any, plan: Tensor, **_: Any) -> Tensor:
        site, hidden, (cos, sin) = self._site, hidden.contiguous(), position_embeddings
        qkv = self._qkv(pointwise.norm(hidden, self._first_norm, self._epsilon))
        rotated = self._heads[0] + self._heads[1]
        pointwise.rotate(qkv, rotated, cos.contiguous(), sin.contiguous(), self._head_norms, self._epsilon)
        tokens = qkv.shape[1]
        query, key, value = qkv.view(tokens, -1, self._width).split_with_sizes(self._heads, 1)
        mixed = cpu.attend(query, key, value, site.pool.address, plan, site.scale, site.window, 0.0)
        residual = self._out(mixed.view(1, tokens, -1))
        normed = pointwise.norm(residual, self._second_norm, self._epsilon, addend=hidden)
        return residual.add_(self._down(pointwise.gate(self._gate_up(normed))))
