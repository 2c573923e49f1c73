"""The KV cache: fixed-size blocks that jobs share by reference."""

import heapq

import numpy as np
import torch
from torch import Tensor

from shear_lmeval.engine.device import zeros

BLOCK = 64  # tokens


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK)


class Store:
    """Jobs hold block ids. `slots` says where each block lies, so that blocks can move."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity  # blocks
        self.used = 0
        self.slots = np.empty(0, np.int64)
        self.copies: dict[int, int] = {}  # token cells (block * BLOCK + offset) to fill in the next pass
        # By layer: keys as [slots, heads, width, BLOCK], and values as [slots, heads, BLOCK, width].
        self.pools: dict[int, list[Tensor]] = {}
        self._holders = np.empty(0, np.int64)
        self._free: list[tuple[int, int]] = []  # (slot, block): the lowest slot is taken first

    @property
    def free(self) -> int:
        return self.capacity - self.used

    def extend(self, blocks: np.ndarray, tokens: int) -> np.ndarray:
        """`blocks`, with new ones added until `tokens` fit."""
        count = blocks_for(tokens) - len(blocks)
        if count <= 0:
            return blocks
        if count > len(self._free):
            self._grow(max(self.used + count, min(self.capacity, len(self.slots) * 2 + 8)))
        new = [heapq.heappop(self._free)[1] for _ in range(count)]
        self._holders[new] = 1
        self.used += count
        return np.concatenate([blocks, new])

    def share(self, blocks: np.ndarray, tokens: int) -> np.ndarray:
        """A second holder's blocks for the first `tokens`. It will write in the last, so that is copied."""
        whole, rest = divmod(tokens, BLOCK)
        self._holders[blocks[:whole]] += 1
        shared = self.extend(blocks[:whole], tokens)
        for offset in range(rest):
            source = int(blocks[whole]) * BLOCK + offset
            self.copies[int(shared[whole]) * BLOCK + offset] = self.copies.get(source, source)
        return shared

    def release(self, blocks: np.ndarray) -> None:
        self._holders[blocks] -= 1
        for block in blocks[self._holders[blocks] == 0].tolist():
            heapq.heappush(self._free, (int(self.slots[block]), block))
            self.used -= 1

    def compact(self, live: np.ndarray) -> None:
        """Attention reads a leading run of slots in place, so move `live` there once gaps have opened."""
        is_live = np.zeros(len(self.slots), bool)
        is_live[self.slots[live]] = True
        count = int(is_live.sum())
        strays = np.flatnonzero(is_live[count:]) + count
        if not len(strays) or strays[-1] < count * 1.1:
            return
        gaps = np.flatnonzero(~is_live[:count])
        old, new = np.concatenate([strays, gaps]), np.concatenate([gaps, strays])
        block_at = np.argsort(self.slots)
        held = self._holders[block_at[old]] > 0
        for pool in (pool for pools in self.pools.values() for pool in self._grown(pools)):
            source, target = (torch.as_tensor(slots[held], device=pool.device) for slots in (old, new))
            pool.index_copy_(0, target, pool.index_select(0, source))
        self.slots[block_at[old]] = new
        self._free = sorted((int(self.slots[block]), block) for _, block in self._free)

    def pools_for(self, layer: int, key: Tensor, value: Tensor) -> list[Tensor]:
        """One layer's keys and values, made to suit these [tokens, heads, width] ones."""
        if layer not in self.pools:
            _, heads, width = key.shape
            self.pools[layer] = [
                key.new_zeros(0, heads, width, BLOCK),
                value.new_zeros(0, heads, BLOCK, width),
            ]
        return self._grown(self.pools[layer])

    def _grown(self, pools: list[Tensor]) -> list[Tensor]:
        """Each tensor grows on its own, so that growth never needs the whole cache twice."""
        for i, pool in enumerate(pools):
            if len(pool) < len(self.slots):
                # Masked cells still enter the products, so they must be finite.
                pools[i] = zeros((len(self.slots), *pool.shape[1:]), pool)
                pools[i][: len(pool)] = pool
        return pools

    def _grow(self, size: int) -> None:
        new = np.arange(len(self.slots), size)
        self.slots = np.concatenate([self.slots, new])
        self._holders = np.concatenate([self._holders, np.zeros_like(new)])
        for block in new.tolist():
            heapq.heappush(self._free, (block, block))
