"""Runs one pass of the model over packed spans."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shear_lmeval.engine import attention, device
from shear_lmeval.engine.architectures import decoder_layers, is_static
from shear_lmeval.engine.choice import choose
from shear_lmeval.engine.fusion import fused
from shear_lmeval.engine.graphs import Graphs, padded
from shear_lmeval.engine.linears import Linears
from shear_lmeval.engine.plan import POSITIONS, make_plan, section
from shear_lmeval.engine.request import Span, Tap
from shear_lmeval.engine.store import Pool, Store

FUSE_AFTER = 512  # passes, so that a short run does not wait for the compiler


class Runner:
    def __init__(self, model: Any, autocast: torch.dtype | None, graphs: bool) -> None:
        self.model, self._autocast = model, autocast
        self.device: torch.device = model.device
        self._may_capture = graphs and not autocast and attention.home(self.device).type == "cuda"
        self._graphs: Graphs | None = None
        self._linears, self._passes = Linears(), 0
        self._sites: list[attention.Site] = []
        with self._attention(attention.SURVEY):
            self._forward(np.zeros((2, 1), np.int64), [0], add_site=self._sites.append)
        self._pools = [site.pool for site in self._sites]
        config = model.config.get_text_config()
        heads = config.num_attention_heads
        group = heads // getattr(config, "num_key_value_heads", heads)
        homes = {pool.blocks.device for pool in self._pools}
        self._tile_tokens = max(1, min(attention.kernels(home).TILE_ROWS for home in homes) // group)
        self._splits = min(device.profile(home).splits for home in homes)

    @contextmanager
    def attached(self, tap: Tap | None) -> Iterator[None]:
        """Puts our attention, products, graphs and the tap into the model, and takes them out again."""
        decoder, layers = self.model.get_decoder(), decoder_layers(self.model)
        changes: list[tuple[Any, str, Any]] = [] if self._autocast else [*self._linears.stand_ins(self.model)]
        if self._may_capture and is_static(self.model):
            self._graphs = Graphs(decoder.forward, self.device)
            changes += [(layer, "forward", partial(self._layer, layer)) for layer in layers]
            changes.append((decoder, "forward", self._graphs))
        elif self.device.type == "cpu" and not self._autocast and is_static(self.model):
            from shear_lmeval.engine.layers import Layer, suits  # imports Numba

            for layer, site in zip(layers, self._sites, strict=True):
                changes += [(layer, "forward", Layer(layer, site, self._linears))] if suits(layer) else []
        with self._attention(attention.NAME), ExitStack() as undo:
            undo.callback(setattr, self, "_graphs", None)
            undo.callback(self.free_memory)
            for module, name, stand_in in changes:
                vars(module)[name] = stand_in  # found before a method or a child of that name
                undo.callback(vars(module).pop, name)
            for layer, pool in zip(layers, self._pools, strict=True):
                hook = partial(_give_pool, pool)
                undo.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
            if tap:
                for number in tap.layers:
                    hook = partial(self._tap_input, partial(tap, number))
                    undo.enter_context(layers[number].register_forward_pre_hook(hook))
            yield

    def block_bytes(self) -> Counter[torch.device]:
        """What one KV block takes on each device."""
        sizes: Counter[torch.device] = Counter()
        for pool in self._pools:
            sizes[pool.blocks.device] += pool.blocks.shape[1] * pool.blocks.itemsize
        return sizes

    def free_memory(self) -> None:
        for pool in self._pools:
            pool.clear()
        if self._graphs:
            self._graphs.clear()

    @torch.inference_mode()
    def run(self, spans: list[Span], store: Store) -> tuple[list[int], list[float]]:
        """Returns `choose`'s lists, over the positions that need logits."""
        for pool in self._pools:
            pool.grow(store.size)
        plan, store.copies = make_plan(spans, store.copies, self._tile_tokens, self._splits), {}
        tokens, wanted = list[int](), list[int]()
        for span in spans:
            tokens += span.tokens
            wanted += range(len(tokens) - span.logits, len(tokens))
        inputs = np.stack([tokens, section(plan, POSITIONS)])
        if self._graphs:
            self._passes += 1
            if self._passes == FUSE_AFTER:
                self._graphs.clear()
            inputs = np.pad(inputs, [(0, 0), (0, padded(len(tokens)) - len(tokens))])
            uploaded = self._graphs.upload(plan)
        else:
            uploaded = device.upload(plan, attention.home(self.device))
        logits = self._forward(inputs, wanted, plan=uploaded)
        return choose(spans, logits) if wanted else ([], [])

    @contextmanager
    def _attention(self, name: str) -> Iterator[None]:
        config = self.model.config.get_text_config()
        theirs, config._attn_implementation = config._attn_implementation, name
        try:
            yield
        finally:
            config._attn_implementation = theirs

    @torch.inference_mode()
    def _forward(self, inputs: np.ndarray, wanted: list[int], **extras: Any) -> Tensor:
        tokens, positions = self._tensor(inputs).split(1)
        # An array makes the host wait for the device. But accelerate would move a tensor to the wrong one.
        keep = self._tensor(np.array(wanted)) if self._graphs else np.array(wanted)
        with torch.autocast(self.device.type, self._autocast, enabled=self._autocast is not None):
            output = self.model(
                input_ids=tokens,
                position_ids=positions,
                use_cache=False,
                logits_to_keep=keep if wanted else 1,
                **extras,
            )
        return output.logits[0].to(self.device)

    def _layer(self, layer: Any, *args: Any, **kwargs: Any) -> Tensor:
        forward = fused if self._passes >= FUSE_AFTER else type(layer).forward
        return forward(layer, *args, **kwargs)

    def _tap_input(self, tap: Callable[[Tensor], Tensor], _: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
        hidden = self._graphs.between(tap, args[0][0]) if self._graphs else tap(args[0][0])
        return (hidden[None], *args[1:])

    def _tensor(self, values: Any) -> Tensor:
        return device.upload(values, self.device)


def _give_pool(pool: Pool, _: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return args, kwargs | {"pool": pool.address}
