"""Faster stand-ins for plain linear layers: packed for the CPU, and joined where they share an input."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

Forward = Callable[[Tensor], Tensor]
# Every supported model calls these in this order. A GPU joins only the first, which copies few weights.
SAME_INPUT = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


class Linears:
    def __init__(self) -> None:
        self._packed: dict[nn.Linear, tuple[int, Forward]] = {}

    def stand_ins(self, model: Any) -> Iterator[tuple[nn.Module, str, Forward]]:
        """Each with the module and the attribute whose layer it replaces."""
        on_cpu = model.device.type == "cpu"
        for parent in model.modules():
            plain: dict[str, Any] = {
                name: child for name, child in parent.named_children() if is_plain(child)
            }
            for names in SAME_INPUT if on_cpu else SAME_INPUT[:1]:
                if set(names) <= plain.keys() and len({plain[name].bias is None for name in names}) == 1:
                    group = [plain.pop(name) for name in names]
                    product = self._pack(group) if on_cpu else partial(_multiply, *_join(group))
                    joined = _Joined(product, [len(module.weight) for module in group])
                    yield from ((parent, name, partial(joined.part, i)) for i, name in enumerate(names))
            if on_cpu:
                yield from ((parent, name, self._pack([module])) for name, module in plain.items())

    def product(self, first: nn.Linear) -> Forward:
        """On a CPU, after `stand_ins`: the outputs of a layer and of those joined to it, side by side."""
        return self._packed[first][1]

    def _pack(self, group: list[Any]) -> Forward:
        import xxhash  # a bare GPU machine need not have it

        # The caller may have trained the model since its last run.
        checksum = xxhash.xxh3_64()
        for parameter in (parameter for module in group for parameter in module.parameters()):
            checksum.update(parameter.detach().flatten().view(torch.uint8).numpy().data)
        if group[0] not in self._packed or self._packed[group[0]][0] != checksum.intdigest():
            self._packed[group[0]] = checksum.intdigest(), _cpu_product(*_join(group))
        return self._packed[group[0]][1]


class _Joined:
    """The first layer to be called multiplies for all of them."""

    def __init__(self, product: Forward, sizes: list[int]) -> None:
        self._product, self._sizes = product, sizes
        self._parts: list[Tensor] = []

    def part(self, i: int, x: Tensor) -> Tensor:
        if i == 0:
            self._parts[:] = self._product(x).split_with_sizes(self._sizes, -1)
        return self._parts.pop(0)


def is_plain(module: Any) -> bool:
    """Not quantised, adapted, offloaded or hooked."""
    return (
        type(module) is nn.Linear
        and type(module.weight) is nn.Parameter
        and not (module.weight.is_meta or "forward" in vars(module))
        and not (module._forward_pre_hooks or module._forward_hooks)
    )


def _join(group: list[Any]) -> tuple[Tensor, Tensor | None]:
    def cat(name: str) -> Tensor:
        parts = [getattr(module, name).detach() for module in group]
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    return cat("weight"), None if group[0].bias is None else cat("bias")


def _cpu_product(weight: Tensor, bias: Tensor | None) -> Forward:
    from shear_lmeval.engine.kernels import linear  # imports Numba

    if linear.suits(weight):
        return partial(linear.multiply, linear.pack(weight), bias)
    ops = torch.ops.mkldnn
    if torch.backends.mkldnn.is_available() and (
        weight.dtype == torch.float32 or (weight.dtype == torch.bfloat16 and ops._is_mkldnn_bf16_supported())
    ):
        return partial(_one_dnn, ops._reorder_linear_weight(weight, 64), bias)
    return partial(_multiply, weight, bias)


def _one_dnn(packed: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, packed, bias, "none", [], "")


def _multiply(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    return nn.functional.linear(x, weight, bias)
