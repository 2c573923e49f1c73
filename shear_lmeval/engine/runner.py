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
from shear_lmeval.engine.request import Job, Request, Sampling, Span, Tap
from shear_lmeval.engine.store import Store


class Runner:
    def __init__(self, model: Any, autocast: torch.dtype | None) -> None:
        self.model, self._autocast = model, autocast
        self.device: torch.device = model.device
        self._key_dtypes: dict[int, torch.dtype] = {}
        self._packed = device.PackedLinears()

    @contextmanager
    def attached(self, tap: Tap | None) -> Iterator[None]:
        """Puts our attention, packed weights and the tap into the model, and takes them out again."""
        with ExitStack() as undo:
            config = self.model.config.get_text_config()
            undo.callback(setattr, config, "_attn_implementation", config._attn_implementation)
            config._attn_implementation = attention.NAME
            for module, forward in () if self._autocast else self._packed.forwards(self.model):
                vars(module)["forward"] = forward
                undo.callback(vars(module).pop, "forward")
            if tap:
                for layer in tap.layers:
                    hook = partial(_tap_input, tap, layer)
                    undo.enter_context(decoder_layers(self.model)[layer].register_forward_pre_hook(hook))
            yield

    def block_bytes(self) -> Counter[torch.device]:
        """What one KV block takes on each device, seen in a short first pass."""
        tokens = list(range(16))
        store, job = Store(1), Job(Request(tokens, max_tokens=1), tokens)
        job.blocks = store.extend(job.blocks, 1)
        with self.attached(None):
            self.run([Span(job, 0, tokens)], store)
        sizes: Counter[torch.device] = Counter()
        for pool in (pool for pools in store.pools.values() for pool in pools):
            sizes[pool.device] += pool.nbytes
        return sizes

    @torch.inference_mode()
    def run(self, spans: list[Span], store: Store) -> tuple[list[int], list[float]]:
        """For each position that needs logits: the token chosen, and the given token's log-probability."""
        if not device.profile(self.device).summed_rows:
            store.compact(np.concatenate([span.job.blocks for span in spans]))
        batch = attention.Batch(spans, store, self._key_dtypes)
        wanted = [
            i
            for span, end in zip(spans, batch.ends.tolist(), strict=True)
            for i in range(end - span.logits, end)
        ]
        inputs = np.stack([[token for span in spans for token in span.tokens], batch.positions])
        tokens, positions = self._tensor(inputs).split(1)
        with torch.autocast(self.device.type, self._autocast, enabled=self._autocast is not None):
            logits = self.model(
                input_ids=tokens,
                position_ids=positions,
                use_cache=False,
                # Not a tensor: accelerate would move that to the first device, and it indexes on the last.
                logits_to_keep=np.array(wanted) if wanted else 1,
                batch=batch,
            ).logits[0]
        return self._choose(spans, logits.to(self.device)) if wanted else ([], [])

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


def _tap_input(tap: Tap, layer: int, _: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return (tap(layer, args[0][0])[None], *args[1:])
