"""The edit, as an engine tap."""

import copy
import math

import torch
from torch import Tensor, nn

from shear_lmeval.editing.control import Control, confidence, token_confidence
from shear_lmeval.editing.steps import Anchored, StepRule, StepTap
from shear_lmeval.engine import Span


class Editor(StepTap):
    """Adds `scale * alpha * direction` at each anchor. All of a pass's steps are edited at once."""

    def __init__(
        self,
        layer: int,
        probe: nn.Module,
        direction: Tensor,
        taus: tuple[float, float],
        rule: StepRule,
        control: Control,
        scale: float = 1.0,
    ) -> None:
        super().__init__(rule)
        self.layers = (layer,)
        self._control, self._scale = control, scale
        self._probe, self._direction, self._taus = probe, direction, torch.tensor(taus, dtype=torch.float32)
        self._inputs: list[Tensor] = []
        self._outputs: Tensor | None = None

    def prepare(self, spans: list[Span]) -> None:
        super().prepare(spans)
        self._outputs = None
        if not self.anchored:
            return
        # Windows index into this pass's confidences, followed by `earlier` ones from past passes.
        count, earlier, windows = len(self.anchored), [math.nan], []
        for i, step in enumerate(self.anchored):
            if i == 0 or self.anchored[i - 1].job is not step.job:
                past = step.job.notes.steps[max(0, step.number - self._control.k) : step.number]
                window = [count] * self._control.k + [count + len(earlier) + n for n in range(len(past))]
                earlier += [before.c for before in past]
            window = [*window, i][-self._control.k :]
            windows.append(window)
        rows = [step.row for step in self.anchored]
        self._inputs = [torch.tensor(rows), torch.tensor(windows), torch.tensor(earlier, dtype=torch.float32)]

    def __call__(self, layer: int, hidden: Tensor) -> Tensor:
        if not self.anchored:
            return hidden
        device = hidden.device
        if self._direction.device != device:
            self._probe = copy.deepcopy(self._probe).to(device)  # the artifact keeps its own
            self._direction, self._taus = self._direction.to(device), self._taus.to(device)
        rows, windows, earlier = (tensor.to(device, non_blocking=True) for tensor in self._inputs)
        with torch.autocast(device.type, enabled=False):
            states = hidden.index_select(0, rows).float()
            c = self._signal(states)
            alpha = self._scale * self._control.alpha(torch.cat([c, earlier])[windows], self._taus)
            edits = alpha[:, None] * self._direction
            self._outputs = torch.stack([c, alpha, edits.norm(dim=1) / states.norm(dim=1)], 1)
        return hidden.index_copy(0, rows, (states + edits).to(hidden.dtype))

    def collect(self) -> None:
        if not self.anchored:
            return
        if self._outputs is None:
            raise RuntimeError(f"the model never ran layer {self.layers[0]}, so nothing was edited")
        for anchored, values in zip(self.anchored, self._outputs.tolist(), strict=True):
            step = anchored.job.notes.steps[anchored.number]
            step.c, step.alpha, step.size = values

    def _signal(self, states: Tensor) -> Tensor:
        return confidence(self._probe, states)


class TokenEditor(Editor):
    """Takes token confidence in place of the probe's. Its requests must ask for it, and must not draft."""

    def _signal(self, states: Tensor) -> Tensor:
        return torch.tensor([self._confidence(step) for step in self.anchored]).to(states, non_blocking=True)

    @staticmethod
    def _confidence(step: Anchored) -> float:
        job, steps = step.job, step.job.notes.steps
        parent, anchor = job.request.parent, steps[step.number].token
        known = [*(parent.confidences[: len(job.request.given)] if parent else ()), *job.confidences]
        if len(known) != len(job.response) or anchor >= len(known):
            raise RuntimeError("a token was given or drafted, so it has no confidence")
        return token_confidence(known, steps[step.number - 1].token if step.number else -1, anchor)
