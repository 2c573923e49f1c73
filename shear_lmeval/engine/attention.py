"""The attention function that the model calls in place of its own."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from shear_lmeval.engine.device import key_dtype, score_dtype, upload
from shear_lmeval.engine.plan import Plan, make_plan
from shear_lmeval.engine.request import Span
from shear_lmeval.engine.store import BLOCK, Store

NAME = "shear_blocks"


class Batch:
    """One pass's tokens, packed end to end, and their places in the store."""

    def __init__(self, spans: list[Span], store: Store, key_dtypes: dict[int, torch.dtype]) -> None:
        self.store = store
        self.key_dtypes = key_dtypes  # by layer, chosen in the model's first pass
        lengths = np.array([len(span.tokens) for span in spans])
        sizes = np.array([len(span.job.blocks) for span in spans])
        blocks = np.concatenate([span.job.blocks for span in spans])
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
        self._places: dict[torch.device, list[tuple[Tensor, ...]]] = {}
        self._plans: dict[tuple[torch.device, int | None], Plan] = {}

    def write(self, layer: int, key: Tensor, value: Tensor) -> list[Tensor]:
        """Stores [tokens, heads, width] keys and values, and returns the layer's pools."""
        pools = self.store.pools_for(layer, key, value)
        if key.device not in self._places:
            places = ((self.store.slots[cells // BLOCK], cells % BLOCK) for cells in self._cells)
            self._places[key.device] = [tuple(upload(x, key.device) for x in place) for place in places]
        written, targets, sources = self._places[key.device]
        for by_token, new in ((pools[0].permute(0, 3, 1, 2), key), (pools[1].transpose(1, 2), value)):
            by_token[written] = new
            if len(targets[0]):  # after the write, as the source may be computed in this very pass
                by_token[targets] = by_token[sources]
        return pools

    def plan(self, window: int | None, heads: int, pool: Tensor) -> Plan:
        key = (pool.device, window)
        if key not in self._plans:
            self._plans[key] = make_plan(
                self.positions, self._table_starts, self._tables, window, heads, pool.shape[1], pool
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
    layer = module.layer_idx
    if layer not in batch.key_dtypes:
        batch.key_dtypes[layer] = key_dtype(query[0], key[0].to(value.dtype), scaling)
    query, key = (x[0].transpose(0, 1).to(batch.key_dtypes[layer]) for x in (query, key))
    keys, values = batch.write(layer, key, value[0].transpose(0, 1))
    plan = batch.plan(sliding_window, heads, values)

    queries = (query * scaling).reshape(-1, width).index_select(0, plan.queries)
    scores = queries.new_empty(len(queries), BLOCK, dtype=score_dtype(keys))
    for product in plan.products:
        product.multiply(queries, keys, scores)
    weights = scores.new_empty(plan.lines[-1].place.stop, BLOCK)
    for lines in plan.lines:
        line = scores.index_select(0, lines.rows).view(len(lines.mask), heads, -1)
        if softcap:
            line.div_(softcap).tanh_().mul_(softcap)
        torch.softmax(line.add_(lines.mask), -1, out=weights[lines.place].view_as(line))
    tiled, parts = weights.index_select(0, plan.weights).to(value.dtype), value.new_empty(queries.shape)
    for product in plan.products:
        product.multiply(tiled, values, parts)
    output = nn.functional.embedding_bag(plan.parts, parts, plan.offsets, mode="sum")
    return output.view(1, tokens, heads, width), None


AttentionInterface.register(NAME, attend)
