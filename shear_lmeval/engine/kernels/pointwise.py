"""What lies between the products of a Llama-style layer, on a CPU: one pass over memory for each step.

Tensors are contiguous, of one type, and [..., tokens, width]. The arithmetic is in float32.
"""

import struct
from functools import cache
from typing import Any

import numpy as np
import torch
from numba import njit
from torch import Tensor

from shear_lmeval.engine.kernels.lanes import ELEMENTS, LOG2_E, at, exp2_one, pointer, read, write
from shear_lmeval.engine.kernels.products import jit, parallel_for, thread_body

NORM, ROTATE, GATE = range(3)
GRAIN = 2**14  # elements that are worth another thread


def norm(x: Tensor, weight: Tensor, epsilon: float, addend: Tensor | None = None) -> Tensor:
    """RMSNorm. An `addend` is first added to `x`, in place."""
    out = torch.empty_like(x)
    _run(NORM, x, (out, weight, addend), epsilon)
    return out


def rotate(qkv: Tensor, heads: int, cos: Tensor, sin: Tensor, weights: Tensor | None, epsilon: float) -> None:
    """The rotary embedding of each token's first `heads`, in place. With `weights`, their RMSNorm first."""
    _run(ROTATE, qkv, (cos, sin, weights), epsilon, heads, cos.shape[-1])


def gate(gate_up: Tensor) -> Tensor:
    """SiLU of each token's first half, times its second."""
    out = gate_up.new_empty(*gate_up.shape[:-1], gate_up.shape[-1] // 2)
    _run(GATE, gate_up, (out, None, None))
    return out


def _run(
    step: int, x: Tensor, others: tuple[Tensor | None, ...], epsilon: float = 0, heads: int = 0, head: int = 0
) -> None:
    width, addresses = x.shape[-1], [0 if tensor is None else tensor.data_ptr() for tensor in others]
    arguments = struct.pack("d8q", epsilon, step, width, heads, head, x.data_ptr(), *addresses)
    parallel_for(0, x.numel() // width, GRAIN // width + 1, _kernel(x.dtype).address, arguments)


@cache
def _kernel(dtype: torch.dtype) -> Any:
    element = ELEMENTS[dtype]

    @thread_body
    def kernel(begin: int, end: int, address: int) -> None:
        a, epsilon = pointer(address, np.int64), pointer(address, np.float64)[0]
        step, width, heads, head = a[1], a[2], a[3], a[4]
        first, second, third = pointer(a[6], element), pointer(a[7], element), pointer(a[8], element)
        for token in range(begin, end):
            x = at(pointer(a[5], element), token * width)
            if step == NORM:
                for d in range(width if a[8] else 0):
                    write(x, d, read(x, d) + read(third, token * width + d))
                _norm(at(first, token * width), x, second, width, epsilon)
            elif step == ROTATE:
                for start in range(0, heads * head, head):
                    if a[8]:
                        _norm(at(x, start), at(x, start), at(third, start), head, epsilon)
                    _rotate(at(x, start), at(first, token * head), at(second, token * head), head // 2)
            else:
                _gate(at(first, token * width // 2), x, width // 2)

    return kernel


@njit(error_model="numpy", fastmath={"reassoc"})
def _sum_of_squares(x: Any, width: int) -> Any:
    total = np.float32(0)
    for d in range(width):
        total += read(x, d) * read(x, d)
    return total


@jit
def _norm(out: Any, x: Any, weight: Any, width: int, epsilon: float) -> None:
    scale = np.float32(1 / np.sqrt(_sum_of_squares(x, width) / width + epsilon))
    for d in range(width):
        write(out, d, read(x, d) * scale * read(weight, d))


@jit
def _rotate(x: Any, cos: Any, sin: Any, half: int) -> None:
    for d in range(half):
        low, high, c, s = read(x, d), read(x, half + d), read(cos, d), read(sin, d)
        write(x, d, low * c - high * s)
        write(x, half + d, high * c + low * s)


@jit
def _gate(out: Any, x: Any, width: int) -> None:
    for d in range(width):
        value = read(x, d)
        power = min(value * np.float32(-LOG2_E), np.float32(127))
        write(out, d, value / (np.float32(1) + exp2_one(power)) * read(x, width + d))
