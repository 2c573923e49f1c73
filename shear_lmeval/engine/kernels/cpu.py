"""Attention on a CPU, compiled by Numba and run on torch's threads. All sums are in float32.

A pool is [blocks, KV heads, keys and values]: keys as [width, BLOCK], then values as [BLOCK, padded width].
So in both products, a line of the matrix fills the lanes.
"""

import ctypes
import struct
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shear_lmeval.engine.kernels import lanes
from shear_lmeval.engine.kernels.lanes import (
    LOG2_E,
    at,
    between,
    exp2,
    fma,
    full,
    load,
    pointer,
    scratch,
    store,
)
from shear_lmeval.engine.kernels.products import add_product, jit, parallel_for, thread_body
from shear_lmeval.engine.plan import PARTS, POSITIONS, READERS, STARTS, TABLES, TILES, WRITES
from shear_lmeval.engine.store import BLOCK

TILE_ROWS = 96  # (token, query head) pairs that go through a block together
WRITE, READ, MERGE = range(3)


def block_size(kv_heads: int, width: int) -> int:
    return kv_heads * BLOCK * (width + _padded(width))


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pool: Tensor,
    plan: Tensor,
    scale: float,
    window: int,
    cap: float,
) -> Tensor:
    tokens, heads, width = query.shape
    inputs = [x if x.stride()[1:] == (width, 1) else x.contiguous() for x in (query, key, value)]
    output, padded, offsets = query.new_empty(query.shape), _padded(width), plan.numpy()
    parts = torch.empty(offsets[PARTS + 1] - offsets[PARTS], heads, padded + 16, dtype=torch.float32)
    addresses = [tensor.data_ptr() for tensor in (*inputs, plan, parts, output)]
    sizes = tokens, heads, key.shape[1], width, padded, window, *(x.stride(0) for x in inputs)
    kernel, threads = _kernel(key.dtype).address, torch.get_num_threads()
    for phase in (WRITE, READ, MERGE):
        arguments = struct.pack("2q2d16q", phase, 0, scale, cap, int(pool), *addresses, *sizes)
        parallel_for(0, threads, 1, kernel, ctypes.create_string_buffer(arguments))
    return output


def _padded(width: int) -> int:
    return -(-width // BLOCK) * BLOCK


@cache
def _kernel(dtype: torch.dtype) -> Any:
    element = lanes.ELEMENTS[dtype]

    @thread_body
    def kernel(_: int, __: int, address: int) -> None:
        a, reals = pointer(address, np.int64), pointer(address, np.float64)
        phase, counter, scale, cap, pool = a[0], at(a, 1), reals[2], reals[3], pointer(a[4], element)
        query, key, value = pointer(a[5], element), pointer(a[6], element), pointer(a[7], element)
        plan, parts, output = pointer(a[8], np.int32), pointer(a[9], np.float32), pointer(a[10], element)
        tokens, shape, window = a[11], (a[12], a[13], a[14], a[15]), a[16]
        if phase == WRITE:
            _write(counter, plan, shape, pool, key, a[18], value, a[19])
        elif phase == READ:
            _read(counter, plan, shape, pool, query, a[17], parts, scale, window, cap)
        else:
            _merge(counter, plan, shape, parts, output, tokens)

    return kernel


@jit
def _write(
    counter: Any, plan: Any, shape: Any, pool: Any, key: Any, key_step: int, value: Any, value_step: int
) -> None:
    _, kv_heads, width, padded = shape
    size, writes, count = BLOCK * (width + padded), at(plan, plan[WRITES]), plan[WRITES + 1] - plan[WRITES]
    while True:
        first = lanes.take_number(counter) * 16
        if first >= count:
            return
        for i in range(first, min(first + 16, count), 2):
            source, (block, offset) = writes[i], divmod(writes[i + 1], BLOCK)
            for head in range(kv_heads):
                if source < 0:
                    keys, step = at(key, ~source * key_step + head * width), 1
                    values = at(value, ~source * value_step + head * width)
                else:
                    start = (source // BLOCK * kv_heads + head) * size
                    keys, step = at(pool, start + source % BLOCK), BLOCK
                    values = at(pool, start + width * BLOCK + source % BLOCK * padded)
                target = at(pool, (block * kv_heads + head) * size)
                for d in range(width):
                    target[d * BLOCK + offset] = keys[d * step]
                for d in range(width):
                    target[width * BLOCK + offset * padded + d] = values[d]


@jit
def _read(
    counter: Any,
    plan: Any,
    shape: Any,
    pool: Any,
    query: Any,
    query_step: int,
    parts: Any,
    scale: float,
    window: int,
    cap: float,
) -> None:
    """Each tile and KV head in turn, with a running softmax. Scores are in bits."""
    heads, kv_heads, width, padded = shape
    group, size = heads // kv_heads, BLOCK * (width + padded)
    most = max(TILE_ROWS, group)
    queries, sums, peaks = scratch(most * padded), scratch(most * padded), scratch(most)
    scores, totals, positions = scratch(most * BLOCK), scratch(most * BLOCK), np.empty(most, np.int64)
    factor = np.float32(scale * (2 * LOG2_E / cap if cap else LOG2_E))

    tasks, upcoming = (plan[TILES + 1] - plan[TILES]) // 5 * kv_heads, lanes.take_number(counter)
    while upcoming < tasks:
        task, upcoming = upcoming, lanes.take_number(counter)  # one ahead, to fetch its first keys in time
        number, head = divmod(min(upcoming, tasks - 1), kv_heads)
        tile = at(plan, plan[TILES] + number * 5)
        next_keys = at(pool, (plan[plan[TABLES] + tile[2] + tile[3]] * kv_heads + head) * size)
        tile, head = at(plan, plan[TILES] + task // kv_heads * 5), task % kv_heads
        pair, count, table = tile[0], tile[1], at(plan, plan[TABLES] + tile[2])
        rows, oldest, newest = count * group, 2**31, 0
        for i in range(count):
            token = plan[plan[READERS] + pair + i]
            position = plan[plan[POSITIONS] + token]
            oldest, newest = min(oldest, position - window + 1), max(newest, position)
            source = at(query, token * query_step + head * group * width)
            for g in range(group):
                row = i * group + g
                positions[row], peaks[row] = position, -1e30
                store(totals, row * BLOCK, full(0))
                for d in range(0, padded, BLOCK):
                    store(sums, row * padded + d, full(0))
                for d in range(width):
                    queries[row * padded + d] = lanes.read(source, g * width + d) * factor

        for block in range(max(tile[3], oldest // BLOCK), tile[4] + 1):
            keys = at(pool, (table[block] * kv_heads + head) * size)
            values = at(keys, width * BLOCK)
            following = (
                at(pool, (table[block + 1] * kv_heads + head) * size) if block < tile[4] else next_keys
            )
            for row in range(rows):
                store(scores, row * BLOCK, full(0))
            add_product(scores, BLOCK, queries, padded, rows, keys, BLOCK, width, values)
            for row in range(rows):
                line, last = load(scores, row * BLOCK), positions[row] - block * BLOCK
                if cap:  # cap * tanh(score / cap)
                    line = (1 - 2 / (exp2(line) + 1)) * (cap * LOG2_E)
                line = between(line, last - window + 1, last)
                top = lanes.peak(line)
                if top > peaks[row]:
                    shrink, peaks[row] = exp2(peaks[row] - top), top
                    store(totals, row * BLOCK, load(totals, row * BLOCK) * shrink)
                    for d in range(row * padded, (row + 1) * padded, BLOCK):
                        store(sums, d, load(sums, d) * shrink)
                line = exp2(line - peaks[row])
                store(scores, row * BLOCK, line)
                store(totals, row * BLOCK, load(totals, row * BLOCK) + line)
            live = min(BLOCK, newest + 1 - block * BLOCK)
            for d in range(0, padded, BLOCK):
                add_product(
                    at(sums, d),
                    padded,
                    scores,
                    BLOCK,
                    rows,
                    at(values, d),
                    padded,
                    live,
                    at(following, d * BLOCK),
                )

        for row in range(rows):
            part = plan[plan[PARTS] + pair + row // group] * heads + head * group + row % group
            target = at(parts, part * (padded + 16))
            for d in range(0, padded, BLOCK):
                store(target, d, load(sums, row * padded + d))
            target[padded], target[padded + 1] = peaks[row], lanes.total(load(totals, row * BLOCK))


@jit
def _merge(counter: Any, plan: Any, shape: Any, parts: Any, output: Any, tokens: int) -> None:
    heads, _, width, padded = shape
    starts, step = at(plan, plan[STARTS]), heads * (padded + 16)
    line = scratch(BLOCK)
    while True:
        token = lanes.take_number(counter)
        if token >= tokens:
            return
        real = token < plan[POSITIONS + 1] - plan[POSITIONS]  # or padding
        first, count = (starts[token], starts[token + 1] - starts[token]) if real else (0, 1)
        for head in range(heads):
            part, top = at(parts, (first * heads + head) * (padded + 16)), np.float32(-1e30)
            for i in range(count):
                top = max(top, part[i * step + padded])
            for d in range(0, width, BLOCK):
                mixed, total = full(0), full(0)
                for i in range(count):
                    weight = exp2(part[i * step + padded] - top)
                    mixed = fma(weight, load(part, i * step + d), mixed)
                    total = fma(weight, part[i * step + padded + 1], total)
                store(line, 0, mixed / total)
                for lane in range(min(BLOCK, width - d)):
                    lanes.write(output, (token * heads + head) * width + d + lane, line[lane])
