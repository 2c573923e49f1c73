"""A bfloat16 linear layer for CPUs with AVX-512 BF16.

At the few dozen rows of a decoding pass, oneDNN takes the time to read the weights plus the time to multiply.
This takes the longer of the two.
"""

import struct
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shear_lmeval.engine.device import zeros
from shear_lmeval.engine.kernels.lanes import (
    FEATURES,
    HAS_PAIRS,
    WIDTH,
    at,
    full,
    load,
    pointer,
    scratch,
    store,
)
from shear_lmeval.engine.kernels.products import add_product, parallel_for, thread_body

ROWS = 192  # that go through a panel together


def suits(weight: Tensor) -> bool:
    """With AMX, oneDNN is far faster."""
    fits = weight.dtype == torch.bfloat16 and len(weight) % WIDTH == 0 and weight.shape[1] % 2 == 0
    return fits and HAS_PAIRS and "+amx-bf16" not in FEATURES


def pack(weight: Tensor) -> Tensor:
    """[outputs, inputs] as panels of 64 outputs: [panels, pairs of inputs, 64], a pair to an int32."""
    pairs = weight.contiguous().view(torch.int32).unflatten(0, (-1, WIDTH)).mT
    return zeros(pairs.shape, pairs).copy_(pairs)


def multiply(packed: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    panels, depth, _ = packed.shape
    if x.dtype != torch.bfloat16 or x.shape[-1] != 2 * depth:
        raise RuntimeError(f"a bfloat16 layer of {2 * depth} inputs was given {x.dtype} {tuple(x.shape)}")
    x = x.contiguous()
    out = x.new_empty(*x.shape[:-1], panels * WIDTH)
    addresses = packed.data_ptr(), 0 if bias is None else bias.data_ptr(), x.data_ptr(), out.data_ptr()
    rows = x.numel() // (2 * depth)
    # Threads share out each panel's rows too, as they may not divide the panels evenly.
    parallel_for(
        0, panels * rows, rows, _kernel().address, struct.pack("7q", *addresses, rows, depth, panels)
    )
    return out


@cache
def _kernel() -> Any:
    @thread_body
    def kernel(begin: int, end: int, address: int) -> None:
        a: Any = pointer(address, np.int64)
        weights, bias, x = pointer(a[0], np.uint32), pointer(a[1], np.uint16), pointer(a[2], np.uint32)
        out, count, depth, outputs = pointer(a[3], np.uint16), a[4], a[5], a[6] * WIDTH
        sums, batches = scratch(ROWS * WIDTH), -(-count // ROWS)
        most = 64 if count < 48 else 128  # lines in a piece, which stays in the nearest cache
        for batch in range(batches):
            for panel in range(begin // count, -(-end // count)):
                first = max(count * batch // batches, begin - panel * count)
                rows = min(count * (batch + 1) // batches, end - panel * count) - first
                if rows <= 0:  # another thread has them
                    continue
                for row in range(rows):
                    store(sums, row * WIDTH, load(bias, panel * WIDTH) if a[1] else full(0))
                for start in range(0, depth, most):
                    piece, lines = at(weights, (panel * depth + start) * WIDTH), min(most, depth - start)
                    left, ahead = at(x, first * depth + start), at(piece, most * WIDTH)
                    add_product(sums, WIDTH, left, depth, rows, piece, WIDTH, lines, ahead)
                for row in range(rows):
                    store(out, (first + row) * outputs + panel * WIDTH, load(sums, row * WIDTH))

    return kernel
