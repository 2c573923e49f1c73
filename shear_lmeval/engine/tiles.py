"""Products of queries with KV blocks. A *row* is one query head against one block.

The rows that read a block lie together, so a block that many sequences share comes from memory once.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from shear_lmeval.engine import device as devices
from shear_lmeval.engine.device import multiply, upload

WIDEST = 64  # tokens in a tile
NARROW = 17  # a token with its longest draft


@dataclass
class Tiles:
    """Blocks that are multiplied as matrices, each with as many rows as the busiest has."""

    rows: slice
    slots: slice | Tensor  # a slice is read in place; busier blocks are gathered, once for many readers
    height: int  # rows per block and KV head

    def multiply(self, rows: Tensor, pool: Tensor, out: Tensor) -> None:
        """[rows, m] by a pool's [m, n] matrices, into [rows, n]."""
        blocks = pool[self.slots] if isinstance(self.slots, slice) else pool.index_select(0, self.slots)
        left, out = (x[self.rows].view(-1, self.height, x.shape[1]) for x in (rows, out))
        multiply(left, blocks.flatten(0, 1), out)


class Sums:
    """Blocks with few readers. A row's product is a weighted sum of its matrix's lines, which
    `embedding_bag` reads where they lie, with no padding, and on a CPU at the speed of memory."""

    def __init__(self, rows: slice, matrices: Tensor) -> None:
        self.rows, self._matrices = rows, matrices.int()  # each row's: slot * KV heads + head
        self._bags: dict[int, tuple[Tensor, Tensor]] = {}

    def multiply(self, rows: Tensor, pool: Tensor, out: Tensor) -> None:
        m, n = pool.shape[2:]
        if m not in self._bags:
            steps = torch.arange(len(self._matrices) * m, dtype=torch.int32, device=pool.device)
            self._bags[m] = (self._matrices[:, None] * m + steps[:m]).flatten(), steps[::m].contiguous()
        weights = rows[self.rows].view(-1)
        out[self.rows] = torch.embedding_bag(pool.view(-1, n), *self._bags[m], per_sample_weights=weights)[0]


def deal(
    slots: np.ndarray, kv_heads: int, group: int, device: torch.device
) -> tuple[list[Tiles | Sums], Tensor]:
    """Lays out the rows for (token, block) pairs. Returns the products, and the row of each [pair, head]."""
    readers = np.bincount(slots)
    rank = np.empty_like(slots)  # among the pairs of the same block
    rank[np.argsort(slots, kind="stable")] = np.arange(len(slots))
    rank -= (np.cumsum(readers) - readers)[slots]
    summed = devices.profile(device).summed_rows
    few = max(1, summed // group) if summed else _in_place_width(readers, group)

    products: list[Tiles | Sums] = []
    base, height, total = np.empty_like(slots), np.empty_like(slots), 0
    for low, high in ((0, few), (few, NARROW), (max(few, NARROW), len(slots))):
        chosen = (readers > low) & (readers <= high)
        if not chosen.any():
            continue
        # Each slot gets some tiles, each with room for `width` tokens.
        busiest = min(int(readers[chosen].max()), WIDEST)
        width = np.where(chosen, readers, 1) if high == few and summed else np.full_like(readers, busiest)
        tiles = np.where(chosen, -(-readers // width), 0)
        if high == few and not summed:
            tiles[: np.flatnonzero(chosen)[-1]] = 1
        sizes = tiles * width * kv_heads * group
        pairs = np.flatnonzero(chosen[slots])
        slot = slots[pairs]
        tile, place = np.divmod(rank[pairs], width[slot])
        base[pairs] = (
            total + (np.cumsum(sizes) - sizes)[slot] + (tile * kv_heads * width[slot] + place) * group
        )
        height[pairs] = width[slot] * group
        rows = slice(total, total := total + int(sizes.sum()))
        if high != few:
            gathered = np.repeat(np.arange(len(readers)), tiles)
            products.append(Tiles(rows, upload(gathered, device), busiest * group))
        elif summed:
            matrices = np.repeat(np.arange(len(readers) * kv_heads), np.repeat(sizes // kv_heads, kv_heads))
            products.append(Sums(rows, upload(matrices, device)))
        else:
            products.append(Tiles(rows, slice(0, int(tiles.sum())), busiest * group))

    head = torch.arange(kv_heads * group, device=device)
    return products, upload(base, device)[:, None] + head // group * upload(height, device)[
        :, None
    ] + head % group


def _in_place_width(readers: np.ndarray, group: int) -> int:
    """Blocks with at most this many readers are read where they lie, all padded to that many."""

    def cost(width: int) -> float:  # in block reads
        busy = readers[readers > width]
        gathered = 2 * len(busy) + np.maximum(busy, min(busy.max(initial=0), NARROW)).sum() * group / 20
        return len(readers) * (1 + width * group / 20) + gathered + 8 * bool(len(busy))

    return min(np.unique(readers[(readers > 0) & (readers <= WIDEST)]).tolist(), key=cost, default=0)
