"""Index tensors that lay one pass's attention over the KV blocks. Made once, used by every layer.

Attention is two sets of products, block by block (see `tiles`). Between them, each query's scores are
gathered into one line for the softmax.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from shear_lmeval.engine.device import upload
from shear_lmeval.engine.store import BLOCK
from shear_lmeval.engine.tiles import Sums, Tiles, deal

SPLIT_GAIN = 4096  # rows of padding that a further softmax call must save


@dataclass
class Lines:
    """Queries of similar length, which share a softmax call."""

    rows: Tensor  # [tokens * heads * blocks]
    mask: Tensor  # [tokens, 1, blocks * BLOCK]: 0 or -inf
    place: slice  # among the rows of all the lines


@dataclass
class Plan:
    products: list[Tiles | Sums]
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
        return upload(array, like.device)

    def count_up(n: int) -> Tensor:
        return torch.arange(n, device=like.device)

    # One pair for each token and each block that it reads.
    oldest = np.maximum(positions - window + 1, 0) if window else np.zeros_like(positions)
    first = oldest // BLOCK
    counts = positions // BLOCK - first + 1
    starts = np.cumsum(counts) - counts
    token = np.repeat(np.arange(len(positions)), counts)
    nth = np.arange(len(token)) - starts[token]
    slots = tables[(table_starts + first)[token] + nth]
    products, rows = deal(slots, kv_heads, heads // kv_heads, like.device)  # [pairs, heads]

    head = count_up(heads)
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

    rows, size = rows.flatten(), products[-1].rows.stop
    return Plan(
        products,
        lines,
        queries=scattered(size, rows, per_row(token * heads, np.ones_like(token))),
        weights=scattered(size, rows, per_row(line_starts[token] + nth, line_blocks[token])),
        parts=scattered(len(rows), per_row(starts[token] * heads + nth, counts[token]), rows),
        offsets=per_row(starts * heads, counts),
    )


def _similar(order: np.ndarray, counts: np.ndarray, heads: int) -> list[np.ndarray]:
    """Splits tokens, sorted by their block counts, wherever that saves enough padding."""
    saved = np.arange(1, len(order) + 1) * (counts[order[-1]] - counts[order]) * heads
    cut = int(saved.argmax()) + 1
    if saved[cut - 1] < SPLIT_GAIN:
        return [order]
    return _similar(order[:cut], counts, heads) + _similar(order[cut:], counts, heads)
