"""Runs one pass of the model over packed spans."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shear_lmeval.engine import attention, device, sampler
from shear_lmeval.engine.architectures import decoder_layers
from shear_lmeval.engine.plan import POSITIONS, make_plan, section
from shear_lmeval.engine.request import Sampling, Span, Tap
from shear_lmeval.engine.store import Pool, Store


class Runner:
    def __init__(self, model: Any, autocast: torch.dtype | None) -> None:
        self.model, self._autocast = model, autocast
        self.device: torch.device = model.device
        self._packed = device.PackedLinears()
        self._pools: list[Pool] = []
        with self._attention(attention.SURVEY):
            self._forward(np.zeros((2, 1), np.int64), [0], add_pool=self._pools.append)
        config = model.config.get_text_config()
        group = config.num_attention_heads // getattr(
            config, "num_key_value_heads", config.num_attention_heads
        )
        homes = {pool.blocks.device for pool in self._pools}
        self._tile_tokens = max(1, min(attention.kernels(home).TILE_ROWS for home in homes) // group)
        self._splits = min(device.profile(home).splits for home in homes)

    @contextmanager
    def attached(self, tap: Tap | None) -> Iterator[None]:
        """Puts our attention, packed weights and the tap into the model, and takes them out again."""
        layers = decoder_layers(self.model)
        with self._attention(attention.NAME), ExitStack() as undo:
            undo.callback(self.free_pools)
            for module, forward in () if self._autocast else self._packed.forwards(self.model):
                vars(module)["forward"] = forward
                undo.callback(vars(module).pop, "forward")
            for layer, pool in zip(layers, self._pools, strict=True):
                undo.enter_context(
                    layer.register_forward_pre_hook(partial(_give_pool, pool), with_kwargs=True)
                )
            for number in tap.layers if tap else ():
                undo.enter_context(layers[number].register_forward_pre_hook(partial(_tap_input, tap, number)))
            yield

    def block_bytes(self) -> Counter[torch.device]:
        """What one KV block takes on each device."""
        sizes: Counter[torch.device] = Counter()
        for pool in self._pools:
            sizes[pool.blocks.device] += pool.blocks.shape[1] * pool.blocks.itemsize
        return sizes

    def free_pools(self) -> None:
        for pool in self._pools:
            pool.clear()

    @torch.inference_mode()
    def run(self, spans: list[Span], store: Store) -> tuple[list[int], list[float]]:
        """For each position that needs logits: the token chosen, and the given token's log-probability."""
        for pool in self._pools:
            pool.grow(store.size)
        plan, store.copies = make_plan(spans, store.copies, self._tile_tokens, self._splits), {}
        tokens, wanted = list[int](), list[int]()
        for span in spans:
            tokens += span.tokens
            wanted += range(len(tokens) - span.logits, len(tokens))
        inputs = np.stack([tokens, section(plan, POSITIONS)])
        logits = self._forward(inputs, wanted, plan=device.upload(plan, attention.home(self.device)))
        return self._choose(spans, logits) if wanted else ([], [])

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
        with torch.autocast(self.device.type, self._autocast, enabled=self._autocast is not None):
            output = self.model(
                input_ids=tokens,
                position_ids=positions,
                use_cache=False,
                # Not a tensor: accelerate would move that to the first device, and it indexes on the last.
                logits_to_keep=np.array(wanted) if wanted else 1,
                **extras,
            )
        return output.logits[0].to(self.device)

    def _choose(self, spans: list[Span], logits: Tensor) -> tuple[list[int], list[float]]:
        draws: dict[Sampling, list[tuple[int, int]]] = defaultdict(list)  # (row, key)
        targets: list[tuple[int, int]] = []  # (row, token)
        bans: dict[tuple[int, ...], list[int]] = defaultdict(list)  # rows
        confident: list[int] = []
        row = 0
        for span in spans:
            job, count = span.job, span.logits
            if job.scoring:
                targets += enumerate(job.tokens[span.end + 1 - count : span.end + 1], row)
            elif job.request.sampling.temperature and count:
                draws[job.request.sampling] += enumerate(job.keys(count), row)
            if job.ban:
                bans[job.ban.tokens] += range(row, row + count)
            if job.request.confidences:
                confident += range(row, row + count)
            row += count
        logprobs = torch.zeros(row, device=self.device)
        if confident:
            rows = self._tensor(confident)
            logprobs[rows] = logits.index_select(0, rows).log_softmax(-1, dtype=torch.float32).amax(-1)
        for banned, where in bans.items():
            if where:
                logits[self._tensor(where)[:, None], self._tensor(banned)] = -torch.inf
        chosen = sampler.argmax(logits)
        for sampling, pairs in draws.items():
            rows, keys = map(self._tensor, zip(*pairs, strict=True))
            chosen[rows] = sampler.sample(logits.index_select(0, rows), sampling, keys)
        if targets:
            rows, tokens = map(self._tensor, zip(*targets, strict=True))
            every = logits.index_select(0, rows).log_softmax(-1, dtype=torch.float32)
            logprobs[rows] = every.gather(1, tokens[:, None])[:, 0]
        return chosen.tolist(), logprobs.tolist()

    def _tensor(self, values: Any) -> Tensor:
        return device.upload(values, self.device)


def _give_pool(pool: Pool, _: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return args, kwargs | {"pool": pool.address}


def _tap_input(tap: Tap, layer: int, _: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return (tap(layer, args[0][0])[None], *args[1:])
