"""Everything that differs between devices."""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Profile:
    """Sizes and rough costs. They are fixed, not timed, so that a run schedules the same way every time."""

    rows: int  # more sequences at once gain nothing
    cheap_rows: int  # up to so many, most of a pass's time does not depend on its rows
    tokens: int  # per pass
    splits: int  # how many more pieces than tokens a pass's attention is cut into, at most
    logits: int  # to sample from at once, since each is copied several times
    pass_cost: float  # of a pass with no tokens, in tokens
    read_cost: float  # of reading as many KV bytes as the weights have, in tokens


def profile(device: torch.device) -> Profile:
    if device.type == "cpu":
        return Profile(
            rows=128, cheap_rows=32, tokens=512, splits=512, logits=2**20, pass_cost=24, read_cost=25
        )
    return Profile(
        rows=1024, cheap_rows=256, tokens=2048, splits=2048, logits=2**28, pass_cost=256, read_cost=200
    )


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + idle
    import psutil  # a bare GPU machine need not have it

    free = psutil.virtual_memory().available
    limit = Path("/sys/fs/cgroup/memory.max")  # a container's, which psutil does not see
    if limit.exists() and (text := limit.read_text().strip()).isdigit():
        free = min(free, int(text) - psutil.Process().memory_info().rss)
    return free // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def zeros(shape: tuple[int, ...], like: Tensor) -> Tensor:
    """On a CPU, NumPy's zeros take no memory until they are written, and come in huge pages."""
    if like.device.type != "cpu":
        return like.new_zeros(shape)
    return torch.from_numpy(np.zeros(math.prod(shape) * like.itemsize, np.uint8)).view(like.dtype).view(shape)


def upload(values: Any, device: torch.device) -> Tensor:
    return torch.as_tensor(values).to(device, non_blocking=True)
