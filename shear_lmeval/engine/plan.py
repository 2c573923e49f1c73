"""Index tensors that lay one pass's attention over the KV blocks. Made once, used by every layer.

Attention is two batched products over *tiles*. A tile is one block with the queries that read it, so a
block that many sequences share is read once for all of them. Between the products, each query's scores
are gathered into one line for the softmax. A *row* is one query head against one block.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from shear_lmeval.engine.store import BLOCK

WIDEST = 64  # tokens in a tile
NARROW = 17  # a token with its longest draft
SPLIT_GAIN = 4096  # rows of padding that a further softmax call must save


@dataclass
class Tiles:
    slots: slice | Tensor  # a slice is read in place
    rows: slice
    height: int  # rows per tile and KV head

    def of(self, rows: Tensor) -> Tensor:
        """[tiles * KV heads, height, ...]"""
        return rows[self.rows].view(-1, self.height, rows.shape[1])

    def blocks(self, pool: Tensor) -> Tensor:
        """[tiles * KV heads, BLOCK, head width]"""
        return (
            pool[self.slots] if isinstance(self.slots, slice) else pool.index_select(0, self.slots)
        ).flatten(0, 1)


@dataclass
class Lines:
    """Queries of similar length, which share a softmax call."""

    rows: Tensor  # [tokens * heads * blocks]
    mask: Tensor  # [tokens, 1, blocks * BLOCK]: 0 or -inf
    place: slice  # among the rows of all the lines


@dataclass
class Plan:
    tiles: list[Tiles]
    lines: list[Lines]
    queries: Tensor  # each row's query
    weights: Tensor  # each row's place among the lines
    parts: Tensor  # rows, ordered by query
    offsets: Tensor  # where each query's parts begin


def make_plan(
    positions: np.ndarray,
    table_starts: np.ndarray,
    tables: np.ndarray,
    window: int | None,
    heads: int,
    kv_heads: int,
    like: Tensor,
) -> Plan:
    """Token i is at `positions[i]`, and its sequence's slots are `tables[table_starts[i]:]`."""

    def tensor(array: np.ndarray) -> Tensor:
        return torch.as_tensor(array).to(like.device, non_blocking=True)

    def count_up(n: int) -> Tensor:
        return torch.arange(n, device=like.device)

    # One pair for each token and each block that it reads.
    oldest = np.maximum(positions - window + 1, 0) if window else np.zeros_like(positions)
    first = oldest // BLOCK
    counts = positions // BLOCK - first + 1
    starts = np.cumsum(counts) - counts
    token = np.repeat(np.arange(len(positions)), counts)
    nth = np.arange(len(token)) - starts[token]
    group = heads // kv_heads
    layout, base, height = _tile(tables[(table_starts + first)[token] + nth], kv_heads, group)
    tiles = [Tiles(s if isinstance(s, slice) else tensor(s), rows, h) for s, rows, h in layout]

    head = count_up(heads)
    rows = tensor(base)[:, None] + head // group * tensor(height)[:, None] + head % group  # [pairs, heads]
    lines, line_starts, line_blocks, total = [], np.empty_like(counts), np.empty_like(counts), 0
    for members in _similar(np.argsort(counts, kind="stable"), counts, heads):
        blocks = int(counts[members[-1]])
        pairs = starts[members, None] + np.minimum(np.arange(blocks), counts[members, None] - 1)
        keys = tensor(first[members, None] * BLOCK) + count_up(blocks * BLOCK)
        hidden = (keys < tensor(oldest[members, None])) | (keys > tensor(positions[members, None]))
        mask = like.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
        place = slice(total, total + len(members) * heads * blocks)
        lines.append(Lines(rows[tensor(pairs)].mT.flatten(), mask[:, None], place))
        line_starts[members] = total + np.arange(len(members)) * heads * blocks
        line_blocks[members] = blocks
        total = place.stop

    def per_row(start: np.ndarray, step: np.ndarray) -> Tensor:
        return (tensor(start)[:, None] + head * tensor(step)[:, None]).flatten()

    def scattered(size: int, index: Tensor, values: Tensor) -> Tensor:
        # Rows that only fill a tile keep index 0: they are computed and never read.
        return index.new_zeros(size).scatter_(0, index, values)

    rows, size = rows.flatten(), tiles[-1].rows.stop
    return Plan(
        tiles,
        lines,
        queries=scattered(size, rows, per_row(token * heads, np.ones_like(token))),
        weights=scattered(size, rows, per_row(line_starts[token] + nth, line_blocks[token])),
        parts=scattered(len(rows), per_row(starts[token] * heads + nth, counts[token]), rows),
        offsets=per_row(starts * heads, counts),
    )


def _tile(
    slots: np.ndarray, kv_heads: int, group: int
) -> tuple[list[tuple[slice | np.ndarray, slice, int]], np.ndarray, np.ndarray]:
    """Deals the pairs into tiles. Returns the tile sets, and each pair's first row and tile height."""
    readers = np.bincount(slots)
    rank = np.empty_like(slots)  # among the pairs of the same block
    rank[np.argsort(slots, kind="stable")] = np.arange(len(slots))
    rank -= (np.cumsum(readers) - readers)[slots]
    in_place = _in_place_width(readers, group)
    layout: list[tuple[slice | np.ndarray, slice, int]] = []
    base, height, total = np.empty_like(slots), np.empty_like(slots), 0
    for low, high in ((0, in_place), (in_place, NARROW), (max(in_place, NARROW), len(slots))):
        chosen = (readers > low) & (readers <= high)
        if not chosen.any():
            continue
        width = min(int(readers[chosen].max()), WIDEST)
        source: slice | np.ndarray
        if high == in_place:
            per_slot = (np.arange(len(readers)) <= np.flatnonzero(chosen)[-1]).astype(np.int64)
            source = slice(0, int(per_slot.sum()))
        else:
            per_slot = np.where(chosen, -(-readers // width), 0)
            source = np.repeat(np.arange(len(readers)), per_slot)
        pairs = chosen[slots]
        tile = (np.cumsum(per_slot) - per_slot)[slots[pairs]] + rank[pairs] // width
        base[pairs] = total + (tile * kv_heads * width + rank[pairs] % width) * group
        height[pairs] = width * group
        end = total + int(per_slot.sum()) * kv_heads * width * group
        layout.append((source, slice(total, end), width * group))
        total = end
    return layout, base, height


def _in_place_width(readers: np.ndarray, group: int) -> int:
    """Blocks with at most this many readers are read where they lie, all padded to that many queries.

    The busier ones are gathered first, a copy that their many readers share.
    """

    def cost(width: int) -> float:  # in block reads
        busy = readers[readers > width]
        gathered = 2 * len(busy) + np.maximum(busy, min(busy.max(initial=0), NARROW)).sum() * group / 20
        return len(readers) * (1 + width * group / 20) + gathered + 8 * bool(len(busy))

    return min(np.unique(readers[(readers > 0) & (readers <= WIDEST)]).tolist(), key=cost, default=0)


def _similar(order: np.ndarray, counts: np.ndarray, heads: int) -> list[np.ndarray]:
    """Splits tokens, sorted by their block counts, wherever that saves enough padding."""
    saved = np.arange(1, len(order) + 1) * (counts[order[-1]] - counts[order]) * heads
    cut = int(saved.argmax()) + 1
    if saved[cut - 1] < SPLIT_GAIN:
        return [order]
    return _similar(order[:cut], counts, heads) + _similar(order[cut:], counts, heads)
