"""The probe, and the control law that turns its confidence into the size of an edit."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor, nn


def make_probe(width: int) -> nn.Sequential:
    """Gives the logit of the confidence that a step is correct."""
    return nn.Sequential(
        nn.Linear(width, 256), nn.ReLU(), nn.LayerNorm(256), nn.Linear(256, 64), nn.ReLU(), nn.Linear(64, 1)
    )


def confidence(probe: nn.Module, states: Tensor) -> Tensor:
    return probe(states.float())[:, 0].sigmoid()


def variance(windows: Tensor) -> Tensor:
    return (windows - windows.nanmean(1, keepdim=True)).square().nanmean(1)


@dataclass(frozen=True)
class Control:
    """The paper's constants."""

    beta: float = 3.0
    lam: float = 0.01
    k: int = 5
    sigma0: float = 0.01
    gamma: float = 0.005

    def alpha(self, windows: Tensor, taus: Tensor) -> Tensor:
        """Equations 4 to 6. `windows` is [steps, k]: each step's confidence last, NaN where there is none."""
        c, (low, high) = windows[:, -1], taus
        # A threshold of 0 or 1 divides by zero, but only on the side that `where` leaves out.
        reinforce = torch.where(c > high, (c - high) / (1 - high), 0)
        correct = torch.where(c < low, (low - c) / low, 0)
        spread = variance(windows)
        boost = 1 + (spread > self.gamma) * (spread / self.sigma0).clamp(max=2)
        return (self.lam * reinforce - self.beta * correct) * boost


class Fixed(Control):
    """The ablation with no probe: the same edit at every step."""

    def alpha(self, windows: Tensor, taus: Tensor) -> Tensor:
        return torch.full_like(windows[:, -1], self.beta)


def token_confidence(confidences: Sequence[float], previous: int, anchor: int) -> float:
    """A step's: the mean top probability of the tokens after the previous anchor, up to its own.

    So it knows what the probe knows. `previous` is -1 for the first step.
    """
    return fmean(confidences[previous + 1 : anchor + 1])
