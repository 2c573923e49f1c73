"""Attention on a GPU, in the Triton that comes with torch's CUDA builds.

A pool is [blocks, KV heads, keys and values, BLOCK, width]. Every count and the pool's address are read on
the device, so a captured launch serves any plan, and outlives a pool that grows.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from shear_lmeval.engine import device, store
from shear_lmeval.engine import plan as sections

TILE_ROWS = 64  # (token, query head) pairs that go through a block together
PROGRAMS = 2048  # in a launch, at most; each takes the next piece of work until there is none

BLOCK, LOG2_E = tl.constexpr(store.BLOCK), tl.constexpr(math.log2(math.e))
POSITIONS, STARTS = tl.constexpr(sections.POSITIONS), tl.constexpr(sections.STARTS)
WRITES, TILES = tl.constexpr(sections.WRITES), tl.constexpr(sections.TILES)
READERS, PARTS = tl.constexpr(sections.READERS), tl.constexpr(sections.PARTS)
TABLES = tl.constexpr(sections.TABLES)


def block_size(kv_heads: int, width: int) -> int:
    return kv_heads * 2 * store.BLOCK * width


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
    query, key, value = (x if x.stride(2) == 1 else x.contiguous() for x in (query, key, value))
    (tokens, heads, width), kv_heads = query.shape, key.shape[1]
    pairs = tokens + device.profile(query.device).splits
    output = query.new_empty(query.shape)
    parts = query.new_empty(pairs, heads, width, dtype=torch.float32)
    weights = query.new_empty(pairs, heads, dtype=torch.float32)  # as logarithms
    shape = {"HEADS": heads, "WIDTH": width, "PADDED": max(16, triton.next_power_of_2(width))}
    with torch.cuda.device_of(query):
        _write[max(tokens, 64), kv_heads](
            plan,
            pool,
            key,
            value,
            *key.stride()[:2],
            *value.stride()[:2],
            kv_heads,
            width,
            shape["PADDED"],
            num_warps=1,
        )
        _read[(min(pairs * kv_heads, PROGRAMS),)](
            *(plan, pool, query, *query.stride()[:2], parts, weights, scale * math.log2(math.e), window, cap),
            KV_HEADS=kv_heads,
            ROWS=max(TILE_ROWS, triton.next_power_of_2(heads // kv_heads)),
            num_stages=3 if width * query.itemsize <= 256 else 1,  # as shared memory allows
            **shape,
        )
        _merge[tokens, heads](plan, parts, weights, output, num_warps=1, **shape)
    return output


@triton.jit
def _section(plan: tl.tensor, name: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    start = tl.load(plan + name)
    return plan + start, tl.load(plan + name + 1) - start


@triton.jit
def _pool(address: tl.tensor, like: tl.tensor) -> tl.tensor:
    return tl.multiple_of(tl.load(address).to(like.dtype), 16)


@triton.jit
def _write(
    plan: tl.tensor,
    address: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    key_step: tl.tensor,
    key_head_step: tl.tensor,
    value_step: tl.tensor,
    value_head_step: tl.tensor,
    KV_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    writes, length = _section(plan, WRITES)
    head, d = tl.program_id(1), tl.arange(0, PADDED)
    pool, inside = _pool(address, key) + head * 2 * BLOCK * WIDTH + d, d < WIDTH
    for i in range(tl.program_id(0), length // 2, tl.num_programs(0)):
        source, target = tl.load(writes + 2 * i).to(tl.int64), tl.load(writes + 2 * i + 1).to(tl.int64)
        if source < 0:
            k = tl.load(key + (-1 - source) * key_step + head * key_head_step + d, inside)
            v = tl.load(value + (-1 - source) * value_step + head * value_head_step + d, inside)
        else:
            old = pool + (source // BLOCK * KV_HEADS * 2 * BLOCK + source % BLOCK) * WIDTH
            k, v = tl.load(old, inside), tl.load(old + BLOCK * WIDTH, inside)
        new = pool + (target // BLOCK * KV_HEADS * 2 * BLOCK + target % BLOCK) * WIDTH
        tl.store(new, k, inside)
        tl.store(new + BLOCK * WIDTH, v, inside)


@triton.jit
def _read(
    plan: tl.tensor,
    address: tl.tensor,
    query: tl.tensor,
    step: tl.tensor,
    head_step: tl.tensor,
    parts: tl.tensor,
    weights: tl.tensor,
    scale: tl.tensor,
    WINDOW: tl.constexpr,
    CAP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """Each tile and KV head, with a running softmax. Scores are in bits."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    tiles, length = _section(plan, TILES)
    pool = _pool(address, query)
    row, cell, d = tl.arange(0, ROWS), tl.arange(0, BLOCK), tl.arange(0, PADDED)
    inside = (d < WIDTH)[None, :]
    for task in range(tl.program_id(0), length // 5 * KV_HEADS, tl.num_programs(0)):
        tile, kv_head = tiles + task // KV_HEADS * 5, task % KV_HEADS
        used = row // GROUP < tl.load(tile + 1)
        pair, head = tl.load(tile) + tl.where(used, row // GROUP, 0), kv_head * GROUP + row % GROUP
        token = tl.load(plan + tl.load(plan + READERS) + pair)
        position = tl.load(plan + tl.load(plan + POSITIONS) + token)
        table = plan + tl.load(plan + TABLES) + tl.load(tile + 2)
        q = tl.load(
            query + (token * step + head * head_step)[:, None] + d[None, :], used[:, None] & inside, 0
        )

        peak, total = tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32)
        sums = tl.zeros([ROWS, PADDED], tl.float32)
        first = tl.maximum(tl.load(tile + 3), (tl.min(position) - WINDOW + 1) // BLOCK)
        for block in range(first, tl.load(tile + 4) + 1):
            start = (tl.load(table + block).to(tl.int64) * KV_HEADS + kv_head) * (2 * BLOCK * WIDTH)
            keys = pool + start + cell[:, None] * WIDTH + d[None, :]
            scores = tl.dot(q, tl.load(keys, inside, 0).T, input_precision="ieee") * scale
            if CAP > 0:  # CAP * tanh(score / CAP)
                scores = (1 - 2 / (tl.exp2(scores * (2 / CAP)) + 1)) * (CAP * LOG2_E)
            age = position[:, None] - (cell + block * BLOCK)[None, :]
            scores = tl.where((age >= 0) & (age < WINDOW), scores, -float("inf"))
            top = tl.maximum(peak, tl.max(scores, 1))
            shrink, shares = tl.exp2(peak - top), tl.exp2(scores - top[:, None])
            values = tl.load(keys + BLOCK * WIDTH, inside, 0)
            sums = tl.dot(shares.to(values.dtype), values, sums * shrink[:, None], input_precision="ieee")
            peak, total = top, total * shrink + tl.sum(shares, 1)

        part = tl.load(plan + tl.load(plan + PARTS) + pair) * HEADS + head
        total = tl.maximum(total, 1e-30)  # the whole chunk may lie before a row's window
        tl.store(weights + part, peak + tl.log2(total), used)
        tl.store(parts + part[:, None] * WIDTH + d[None, :], sums / total[:, None], used[:, None] & inside)


@triton.jit
def _merge(
    plan: tl.tensor,
    parts: tl.tensor,
    weights: tl.tensor,
    output: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    starts, length = _section(plan, STARTS)
    token, head, d = tl.program_id(0), tl.program_id(1), tl.arange(0, PADDED)
    real = token + 1 < length  # or padding
    end = tl.load(starts + token + 1, real, 0)
    peak, total, mixed = -1e30, 1e-30, tl.zeros([PADDED], tl.float32)
    for first in range(tl.load(starts + token, real, 0), end, 16):
        nth = first + tl.arange(0, 16)
        part = nth * HEADS + head
        weight = tl.load(weights + part, nth < end, -float("inf"))
        top = tl.maximum(peak, tl.max(weight))
        shrink, weight = tl.exp2(peak - top), tl.exp2(weight - top)
        lines = tl.load(
            parts + part[:, None] * WIDTH + d[None, :], (nth < end)[:, None] & (d < WIDTH)[None, :], 0
        )
        mixed = mixed * shrink + tl.sum(lines * weight[:, None], 0)
        peak, total = top, total * shrink + tl.sum(weight)
    tl.store(output + (token * HEADS + head) * WIDTH + d, mixed / total, d < WIDTH)
