"""The KV cache: fixed-size blocks that jobs share by reference."""

import heapq
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from shear_lmeval.engine.device import zeros

BLOCK = 64  # tokens
FIRST_SIZE = 512  # blocks. Growing copies the pools, and on a CPU an unused block takes no memory


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK)


class Store:
    """Who holds each block."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity  # blocks
        self.used = 0
        self.copies: dict[int, int] = {}  # token cells (block * BLOCK + offset) to fill in the next pass
        self._holders = np.empty(0, np.int64)
        self._free: list[int] = []  # the lowest is taken first

    @property
    def free(self) -> int:
        return self.capacity - self.used

    @property
    def size(self) -> int:
        """How many blocks the pools must have room for."""
        return len(self._holders)

    def extend(self, blocks: np.ndarray, tokens: int) -> np.ndarray:
        """`blocks`, with new ones added until `tokens` fit."""
        count = blocks_for(tokens) - len(blocks)
        if count <= 0:
            return blocks
        if count > len(self._free):
            size = max(self.used + count, min(self.capacity, self.size * 4 + FIRST_SIZE))
            self._free += range(self.size, size)  # still a heap
            self._holders = np.pad(self._holders, (0, size - self.size))
        new = [heapq.heappop(self._free) for _ in range(count)]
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
            heapq.heappush(self._free, block)
            self.used -= 1


@dataclass
class Pool:
    """One layer's blocks. Kernels find them through `address`, a tensor that stays where it is."""

    blocks: Tensor  # [blocks, elements]
    address: Tensor

    def grow(self, size: int) -> None:
        if size > len(self.blocks):
            # Masked cells still enter the products, so they must be finite.
            grown = zeros((size, self.blocks.shape[1]), self.blocks)
            grown[: len(self.blocks)] = self.blocks
            self.blocks = grown
            self.address.fill_(grown.data_ptr())

    def clear(self) -> None:
        self.blocks = self.blocks.new_empty(0, self.blocks.shape[1])

    @classmethod
    def empty(cls, elements: int, dtype: torch.dtype, device: torch.device) -> "Pool":
        blocks = torch.empty(0, elements, dtype=dtype, device=device)
        return cls(blocks, torch.zeros((), dtype=torch.int64, device=device))
