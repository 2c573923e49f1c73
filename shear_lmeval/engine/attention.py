"""The attention function that the model calls in place of its own."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from shear_lmeval.engine.device import score_dtype, write_scores
from shear_lmeval.engine.plan import Plan, make_plan
from shear_lmeval.engine.request import Span
from shear_lmeval.engine.store import BLOCK, Store

NAME = "shear_blocks"


class Batch:
    """One pass's tokens, packed end to end, and their places in the store."""

    def __init__(self, spans: list[Span], store: Store, score_dtypes: dict[int, torch.dtype]) -> None:
        self.store = store
        self.score_dtypes = score_dtypes  # by layer, chosen in the model's first pass
        lengths = np.array([len(span.tokens) for span in spans])
        sizes = np.array([len(span.job.blocks) for span in spans])
        blocks = np.concatenate([span.job.blocks for span in spans])
        store.compact(blocks)
        self.ends = np.cumsum(lengths)
        shifts = np.array([span.end for span in spans]) - self.ends
        self.positions = np.arange(self.ends[-1]) + np.repeat(shifts, lengths)
        self._tables = store.slots[blocks]
        self._table_starts = np.repeat(np.cumsum(sizes) - sizes, lengths)
        written = blocks[self._table_starts + self.positions // BLOCK] * BLOCK + self.positions % BLOCK
        self._cells = [
            written,
            np.fromiter(store.copies, np.int64),
            np.fromiter(store.copies.values(), np.int64),
        ]
        store.copies = {}
        # By device, since layers may lie on several.
        self._rows: dict[torch.device, list[Tensor]] = {}
        self._plans: dict[tuple[torch.device, int | None], Plan] = {}

    def write(self, layer: int, key: Tensor, value: Tensor) -> Tensor:
        """Stores [heads, tokens, width] keys and values, and returns the layer's pool."""
        heads, _, width = key.shape
        if layer not in self.store.pools:
            self.store.pools[layer] = value.new_zeros(2, 0, heads, BLOCK, width)
        pool = self.store.pool(layer)
        if key.device not in self._rows:
            planes = (np.arange(2)[:, None] * pool.shape[1] * heads + np.arange(heads)).reshape(-1, 1) * BLOCK
            rows = (planes + self.store.slots[c // BLOCK] * heads * BLOCK + c % BLOCK for c in self._cells)
            self._rows[key.device] = [
                torch.as_tensor(r.ravel()).to(key.device, non_blocking=True) for r in rows
            ]
        written, targets, sources = self._rows[key.device]
        flat = pool.view(-1, width)
        flat.index_copy_(0, written, torch.cat([key, value]).view(-1, width))
        if len(targets):  # after the write, as the source may be computed in this very pass
            flat.index_copy_(0, targets, flat.index_select(0, sources))
        return pool

    def plan(self, window: int | None, heads: int, pool: Tensor) -> Plan:
        key = (pool.device, window)
        if key not in self._plans:
            self._plans[key] = make_plan(
                self.positions, self._table_starts, self._tables, window, heads, pool.shape[2], pool
            )
        return self._plans[key]


def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    batch: Batch,
    scaling: float,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """[1, heads, tokens, width] in, [1, tokens, heads, width] out."""
    heads, tokens, width = query.shape[1:]
    layer, query, key = module.layer_idx, query.to(value.dtype), key.to(value.dtype)  # autocast mixes them
    if layer not in batch.score_dtypes:
        batch.score_dtypes[layer] = score_dtype(query[0], key[0], scaling)
    pool = batch.write(layer, key[0], value[0])
    plan = batch.plan(sliding_window, heads, pool)
    keys, values = pool

    queries = query.transpose(1, 2).reshape(-1, width).index_select(0, plan.queries)
    scores = queries.new_empty(len(queries), BLOCK, dtype=batch.score_dtypes[layer])
    for t in plan.tiles:
        write_scores(t.of(queries), t.blocks(keys), scaling, t.of(scores))
    weights = scores.new_empty(plan.lines[-1].place.stop, BLOCK)
    for lines in plan.lines:
        line = scores.index_select(0, lines.rows).view(len(lines.mask), heads, -1)
        if softcap:
            line.div_(softcap).tanh_().mul_(softcap)
        torch.softmax(line.add_(lines.mask), -1, out=weights[lines.place].view_as(line))
    tiled, parts = weights.index_select(0, plan.weights).to(value.dtype), queries  # which are done with
    for t in plan.tiles:
        torch.bmm(t.of(tiled), t.blocks(values), out=t.of(parts))
    output = nn.functional.embedding_bag(plan.parts, parts, plan.offsets, mode="sum")
    return output.view(1, tokens, heads, width), None


AttentionInterface.register(NAME, attend)
