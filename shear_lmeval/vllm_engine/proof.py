"""Shows that a tap reaches the logits, in the very graphs that the run will use."""

import math
from collections.abc import Callable, Sequence

from torch import Tensor

from shear_lmeval.engine import Job, Request, Span
from shear_lmeval.errors import ShearError


class Flip:
    """Negates the state of each generated token."""

    def __init__(self, layer: int) -> None:
        self.layers = (layer,)

    def prepare(self, spans: list[Span]) -> None:
        self._signs = [1 - 2 * (s.start >= len(s.job.request.prompt)) for s in spans for _ in s.tokens]

    def __call__(self, layer: int, hidden: Tensor) -> Tensor:
        return hidden * hidden.new_tensor(self._signs)[:, None]

    def collect(self) -> None: ...

    def finish(self, job: Job) -> None: ...


def prove(complete: Callable[..., list[Job]], layers: Sequence[int], replicas: int) -> None:
    def run(tap: Flip | None) -> list[Job]:
        return complete([Request(range(5, 13), 3, confidences=True) for _ in range(replicas)], tap)

    plain = run(None)
    for layer in layers:
        for a, b in zip(plain, run(Flip(layer)), strict=True):
            pairs = zip(a.confidences, b.confidences, strict=True)
            if a.tokens == b.tokens and all(math.isclose(*pair, rel_tol=1e-3) for pair in pairs):
                raise ShearError(f"an edit at layer {layer} does not change vLLM's logits, so the run stops")
