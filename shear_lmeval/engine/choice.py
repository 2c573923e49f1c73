"""What each job wants from its logits."""

import math
from collections import defaultdict
from functools import partial

import numpy as np
import torch
from torch import Tensor

from shear_lmeval.engine import device, sampler
from shear_lmeval.engine.request import Sampling, Span


def choose(spans: list[Span], logits: Tensor) -> tuple[list[int], list[float]]:
    """For each row of logits: the token chosen, and the log-probability that its job asks for, if any."""
    tensor = partial(device.upload, device=logits.device)
    draws: dict[Sampling, list[tuple[int, int]]] = {}  # (row, key)
    targets: list[tuple[int, int]] = []  # (row, token)
    bans: dict[tuple[int, ...], list[int]] = defaultdict(list)  # rows
    confident: list[int] = []
    row = 0
    for span in spans:
        job, count = span.job, span.logits
        if job.scoring:
            targets += enumerate(job.tokens[span.end + 1 - count : span.end + 1], row)
        elif (sampling := job.request.sampling).temperature and count:
            draws.setdefault(sampling, []).extend(enumerate(job.keys(count), row))
        if job.ban:
            bans[job.ban.tokens] += range(row, row + count)
        if job.request.confidences:
            confident += range(row, row + count)
        row += count
    logprobs = torch.zeros(row, device=logits.device if confident or targets else "cpu")
    if confident:
        rows = tensor(confident)
        logprobs[rows] = logits.index_select(0, rows).log_softmax(-1, dtype=torch.float32).amax(-1)
    for banned, where in bans.items():
        if where:
            logits[tensor(where)[:, None], tensor(banned)] = -torch.inf
    all_drawn = sum(map(len, draws.values())) == row
    chosen = logits.new_empty(row, dtype=torch.int64) if all_drawn else sampler.argmax(logits)
    for sampling, pairs in draws.items():
        batches = math.ceil(len(pairs) * logits.shape[1] / device.profile(logits.device).logits)
        for rows, keys in tensor(np.array(pairs).T.copy()).chunk(batches, 1):
            theirs = logits if len(rows) == row else logits.index_select(0, rows)
            chosen[rows] = sampler.sample(theirs, sampling, keys)
    if targets:
        rows, tokens = map(tensor, zip(*targets, strict=True))
        every = logits.index_select(0, rows).log_softmax(-1, dtype=torch.float32)
        logprobs[rows] = every.gather(1, tokens[:, None])[:, 0]
    return chosen.tolist(), logprobs.tolist()
