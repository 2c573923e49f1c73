"""The traces' steps laid end to end: their labels, their problems, and which split each is in."""

from collections.abc import Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor, nn

from shear_lmeval.editing.control import Control

MIN_STEPS = 3  # in a trace that gives a direction
# Of every 20 problems, 14 train, 3 choose the layer and the epoch, and 3 only report.
TRAIN, CHOOSE, REPORT = range(3)
DEAL = [TRAIN, CHOOSE, REPORT, *[TRAIN] * 4, CHOOSE, REPORT, *[TRAIN] * 5, CHOOSE, REPORT, *[TRAIN] * 4]


def stability_index(labels: Sequence[bool], theta: float) -> int | None:
    """The first correct step after which at least `theta` of the steps are correct."""
    if len(labels) < MIN_STEPS:
        return None
    later = sum(labels)
    for step, correct in enumerate(labels[:-1]):
        later -= correct
        if correct and later / (len(labels) - step - 1) >= theta:
            return step
    return None


class Labelled:
    def __init__(
        self,
        labels: Sequence[Sequence[bool]],
        confidences: Sequence[Sequence[float] | None] = (None,),
        theta: float = 0.5,
        seed: int = 0,
    ) -> None:
        """`labels` and token `confidences` are by trace. The latter count only if every trace has them."""
        self.labels, self.theta, self.seed = labels, theta, seed
        self.lengths = [len(trace) for trace in labels]
        self.stable = [stability_index(trace, theta) for trace in labels]
        self.problem_part = self._split()
        # By step:
        self.y = np.fromiter(chain(*labels), bool)
        self.problem = np.repeat(np.arange(len(labels)), self.lengths)
        self.part = self.problem_part[self.problem]
        self.position = np.fromiter(chain(*map(range, self.lengths)), int)
        self.from_stable = self.position - np.array(self.stable, float)[self.problem]  # NaN with no s*
        self.token = None if None in confidences else torch.tensor([*chain(*filter(None, confidences))])

    def windows(self, c: Tensor) -> Tensor:
        """Each step's confidence after those before it, as `Control.alpha` takes them."""
        k = Control.k
        padded = (nn.functional.pad(t, (k - 1, 0), value=torch.nan) for t in c.split(self.lengths) if len(t))
        return torch.cat([trace.unfold(0, k, 1) for trace in padded])

    def shifts(self, states: Tensor, theta: float) -> Tensor:
        """For each trace that has an s*, its state there minus the mean of the later ones."""
        indices = (stability_index(trace, theta) for trace in self.labels)
        pairs = zip(states.split(self.lengths), indices, strict=True)
        found = [h[s] - h[s + 1 :].mean(0) for h, s in pairs if s is not None]
        return torch.stack(found) if found else states[:0]

    def _split(self) -> np.ndarray:
        """Each problem's part. Those with correct steps are dealt first, so every part gets its share."""
        order = np.random.default_rng(self.seed).permutation(len(self.labels)).tolist()
        order.sort(key=lambda i: (self.stable[i] is None, not any(self.labels[i])))
        parts = np.empty(len(order), int)
        parts[order] = np.resize(DEAL, len(order))
        return parts
