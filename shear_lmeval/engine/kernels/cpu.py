"""Attention on a CPU, compiled by Numba and run on torch's threads. All sums are in float32.

A pool is [blocks, KV heads, keys and values]: keys as [width, BLOCK], then values as [BLOCK, padded width].
So in both products, a line of the matrix fills the lanes. If the CPU multiplies pairs of bfloat16s, each two
lines are folded into one, and the softmax's shares are rounded to bfloat16, as in the model's own attention.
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
    view,
)
from shear_lmeval.engine.kernels.products import add_product, jit, parallel_for, thread_body
from shear_lmeval.engine.plan import PARTS, POSITIONS, READERS, STARTS, TABLES, TILES, WRITES
from shear_lmeval.engine.store import BLOCK

TILE_ROWS = 96  # (token, query head) pairs that go through a block together
WRITE, READ, MERGE = range(3)
SLACK = 8  # bits by which a score may pass the running peak, since moving that costs a mispredicted branch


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
    kernel, threads = _kernel(key.dtype, width % 2 == 0).address, torch.get_num_threads()
    for phase in (WRITE, READ, MERGE):
        arguments = struct.pack("2q2d16q", phase, 0, scale, cap, int(pool), *addresses, *sizes)
        parallel_for(0, threads, 1, kernel, ctypes.create_string_buffer(arguments))
    return output


def _padded(width: int) -> int:
    return -(-width // BLOCK) * BLOCK


@cache
def _kernel(dtype: torch.dtype, even: bool) -> Any:
    element = lanes.ELEMENTS[dtype]
    fold = 2 if dtype == torch.bfloat16 and even and lanes.HAS_PAIRS else 1
    # A product's left side as it is written, and its two sides as they are read.
    share, left, right = (element, np.uint32, np.uint32) if fold == 2 else (np.float32, np.float32, element)

    @thread_body
    def kernel(_: int, __: int, address: int) -> None:
        a, reals = pointer(address, np.int64), pointer(address, np.float64)
        phase, counter, scale, cap, pool = a[0], at(a, 1), reals[2], reals[3], pointer(a[4], element)
        query, key, value = pointer(a[5], element), pointer(a[6], element), pointer(a[7], element)
        plan, parts, output = pointer(a[8], np.int32), pointer(a[9], np.float32), pointer(a[10], element)
        tokens, shape, window = a[11], (a[12], a[13], a[14], a[15]), a[16]
        if phase == WRITE:
            _write(counter, plan, shape, pool, key, a[18], value, a[19], fold)
        elif phase == READ:
            _read(
                counter, plan, shape, pool, query, a[17], parts, scale, window, cap, fold, share, left, right
            )
        else:
            _merge(counter, plan, shape, parts, output, tokens)

    return kernel


@jit
def _write(
    counter: Any,
    plan: Any,
    shape: Any,
    pool: Any,
    key: Any,
    key_step: int,
    value: Any,
    value_step: int,
    fold: int,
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
                keys, values = _cell(at(pool, (block * kv_heads + head) * size), offset, shape, fold)
                if source < 0:
                    old_keys, key_gap = at(key, ~source * key_step + head * width), fold
                    old_values, value_gap = at(value, ~source * value_step + head * width), 1
                else:
                    old = at(pool, (source // BLOCK * kv_heads + head) * size)
                    old_keys, old_values = _cell(old, source % BLOCK, shape, fold)
                    key_gap, value_gap = BLOCK * fold, fold
                for line in range(width // fold):
                    for half in range(fold):
                        keys[line * BLOCK * fold + half] = old_keys[line * key_gap + half]
                for d in range(width):
                    values[d * fold] = old_values[d * value_gap]


@jit
def _cell(block: Any, offset: int, shape: Any, fold: int) -> Any:
    """Where a token's key and value begin."""
    _, _, width, padded = shape
    line, half = divmod(offset, fold)
    return at(block, offset * fold), at(block, width * BLOCK + line * fold * padded + half)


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
    fold: int,
    share: Any,
    left: Any,
    right: Any,
) -> None:
    """Each tile and KV head in turn, with a running softmax. Scores are in bits."""
    heads, kv_heads, width, padded = shape
    group, size = heads // kv_heads, BLOCK * (width + padded)
    most = max(TILE_ROWS, group)
    queries, shares = view(scratch(most * padded), share), view(scratch(most * BLOCK), share)
    sums, peaks = scratch(most * padded), scratch(most)
    scores, totals, positions = scratch(most * BLOCK), scratch(most * BLOCK), np.empty(most, np.int64)
    factor = np.float32(scale * (2 * LOG2_E / cap if cap else LOG2_E))

    tiles = (plan[TILES + 1] - plan[TILES]) // 5
    # The CPU reads on past one head's block into the next head's, so a thread keeps to a tile if it can.
    tasks, run = tiles * kv_heads, kv_heads if tiles >= 16 else 1
    upcoming = lanes.take_number(counter) * run
    while upcoming < tasks:
        task = upcoming  # the next is taken now, to fetch its first keys in time
        upcoming = task + 1 if (task + 1) % run else lanes.take_number(counter) * run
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
                    lanes.write(queries, row * padded + d, lanes.read(source, g * width + d))

        for block in range(max(tile[3], oldest // BLOCK), tile[4] + 1):
            keys = at(pool, (table[block] * kv_heads + head) * size)
            values = at(keys, width * BLOCK)
            following = (
                at(pool, (table[block + 1] * kv_heads + head) * size) if block < tile[4] else next_keys
            )
            for row in range(rows):
                store(scores, row * BLOCK, full(0))
            lines, ahead = view(keys, right), view(values, right)
            add_product(
                scores, BLOCK, view(queries, left), padded // fold, rows, lines, BLOCK, width // fold, ahead
            )
            for row in range(rows):
                line, last = load(scores, row * BLOCK) * factor, positions[row] - block * BLOCK
                if cap:  # cap * tanh(score / cap)
                    line = (1 - 2 / (exp2(line) + 1)) * (cap * LOG2_E)
                if not BLOCK - 1 <= last < window:
                    line = between(line, last - window + 1, last)
                top = lanes.peak(line)
                if top > peaks[row] + SLACK:
                    shrink, peaks[row] = exp2(peaks[row] - top), top
                    store(totals, row * BLOCK, load(totals, row * BLOCK) * shrink)
                    for d in range(row * padded, (row + 1) * padded, BLOCK):
                        store(sums, d, load(sums, d) * shrink)
                line = exp2(line - peaks[row])
                store(shares, row * BLOCK, line)
                store(totals, row * BLOCK, load(totals, row * BLOCK) + line)
            live = -(-min(BLOCK, newest + 1 - block * BLOCK) // fold)
            for d in range(0, padded, BLOCK):
                lines, ahead = at(view(values, right), d), view(at(following, d * BLOCK), right)
                add_product(
                    at(sums, d), padded, view(shares, left), BLOCK // fold, rows, lines, padded, live, ahead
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
