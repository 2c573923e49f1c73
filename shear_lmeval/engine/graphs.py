"""Replays the decoder from CUDA graphs, so that Python launches a pass and not each of its kernels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

PLAN_ROOM = 2**23  # integers; a thousand sequences of 130,000 tokens need a quarter of them


def padded(tokens: int) -> int:
    """The next size that has a graph."""
    step = max(8, 2 ** tokens.bit_length() // 16)
    return -(-tokens // step) * step


@dataclass
class _Capture:
    inputs: dict[str, Tensor]
    steps: list[Callable[[], Any]]  # graphs, and between them the tap
    output: Any = None


class Graphs:
    """Stands in for the decoder's `forward`. A size runs as usual the first time, and is then captured."""

    def __init__(self, forward: Callable[..., Any], device: torch.device) -> None:
        self._forward, self._device = forward, device
        self._plan = torch.empty(PLAN_ROOM, dtype=torch.int32, device=device)
        self._memory, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)
        self._captures: dict[int, _Capture] = {}
        self._open: tuple[_Capture, torch.cuda.CUDAGraph] | None = None

    def clear(self) -> None:
        self._captures.clear()
        self._memory = torch.cuda.graph_pool_handle()  # a pool ends with its last graph

    def upload(self, plan: np.ndarray) -> Tensor:
        """To where the graphs read it."""
        if len(plan) > len(self._plan):
            self._plan = self._plan.new_empty(2 * len(plan))
            self.clear()
        self._plan[: len(plan)].copy_(torch.from_numpy(plan), non_blocking=True)
        return self._plan

    def __call__(self, input_ids: Tensor | None = None, **kwargs: Any) -> Any:
        kwargs["input_ids"] = input_ids
        with torch.cuda.device(self._device):
            if capture := self._captures.get(size := kwargs["position_ids"].shape[1]):
                for name, place in capture.inputs.items():
                    place.copy_(kwargs[name])
                for step in capture.steps:
                    step()
                return capture.output
            varying = (name for name, value in kwargs.items() if torch.is_tensor(value) and name != "plan")
            capture = _Capture({name: kwargs[name].clone() for name in varying}, [])
            output = self._forward(**kwargs | capture.inputs)
            self._record(capture, kwargs | capture.inputs)
            self._captures[size] = capture
            return output

    def between(self, change: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        """`change(hidden)`, left out of the graphs. Its launches overlap the graph before it."""
        if not self._open:
            return change(hidden)
        capture = self._end()
        capture.steps.append(lambda: hidden.copy_(change(hidden)))
        self._begin(capture)
        return hidden

    def _record(self, capture: _Capture, kwargs: dict[str, Any]) -> None:
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            self._begin(capture)
            try:
                capture.output = self._forward(**kwargs)
            finally:
                self._end()

    def _begin(self, capture: _Capture) -> None:
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(self._memory, capture_error_mode="thread_local")
        self._open = capture, graph

    def _end(self) -> _Capture:
        assert self._open
        (capture, graph), self._open = self._open, None
        graph.capture_end()
        capture.steps.append(graph.replay)
        return capture
