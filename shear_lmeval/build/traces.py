"""Greedy traces with every layer's state at their steps, kept on disk as they are made."""

import json
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor

from shear_lmeval.editing.steps import StepRule, StepTap
from shear_lmeval.engine import Engine, Job, Request
from shear_lmeval.errors import ShearError
from shear_lmeval.generation.driver import drive
from shear_lmeval.generation.question import Question, digest


@dataclass
class Trace:
    steps: list[str]
    tokens: int
    cut_off: bool


class TraceStore:
    """For each prompt, `<key>.states` (raw [steps, layers, width]), then `<key>.json` once it is done."""

    def __init__(self, folder: Path, layers: int, width: int) -> None:
        self.folder, self.layers, self.width = folder, layers, width

    def path(self, prompt: Sequence[int], suffix: str) -> Path:
        return self.folder / f"{digest(prompt)[:24]}{suffix}"

    def has(self, prompt: Sequence[int]) -> bool:
        return self.path(prompt, ".json").exists()

    def trace(self, prompt: Sequence[int]) -> Trace:
        return Trace(**json.loads(self.path(prompt, ".json").read_bytes()))

    def write_json(self, path: Path, value: object) -> None:
        partial = path.with_suffix(".partial")
        partial.write_text(json.dumps(value), encoding="utf-8")
        partial.replace(path)

    def write_state(self, prompt: Sequence[int], step: int, state: Tensor) -> None:
        path = self.path(prompt, ".states")
        with path.open("r+b" if step else "wb") as file:
            file.seek(step * state.nbytes)
            file.write(state.view(torch.uint8).numpy().data)

    def read_layer(
        self, prompts: Sequence[Sequence[int]], counts: Sequence[int], layer: int, dtype: torch.dtype
    ) -> Tensor:
        """One layer of the first `counts[i]` steps of each trace, as float32 [steps, width]."""
        states = torch.empty(sum(counts), self.width, dtype=dtype)
        rows, size = iter(states.view(torch.uint8).numpy()), self.width * dtype.itemsize
        for prompt, count in zip(prompts, counts, strict=True):
            if not count:
                continue
            with self.path(prompt, ".states").open("rb", buffering=0) as file:
                for step in range(count):
                    file.seek((step * self.layers + layer) * size)
                    if file.readinto(next(rows).data) != size:
                        raise ShearError(
                            f"{file.name} is damaged: delete the .json file beside it and build again"
                        )
        return states.float()


class Recorder(StepTap):
    def __init__(self, rule: StepRule, store: TraceStore, dtype: torch.dtype) -> None:
        super().__init__(rule)
        self.layers = range(store.layers)
        self._store, self._dtype = store, dtype
        self._states: dict[int, Tensor] = {}

    def __call__(self, layer: int, hidden: Tensor) -> Tensor:
        if self.anchored:
            rows = torch.tensor([step.row for step in self.anchored]).to(hidden.device, non_blocking=True)
            self._states[layer] = hidden.index_select(0, rows)
        return hidden

    def collect(self) -> None:
        if self.anchored:
            states = torch.stack([self._states.pop(layer).to("cpu", self._dtype) for layer in self.layers], 1)
            for step, state in zip(self.anchored, states, strict=True):
                self._store.write_state(step.job.request.prompt, step.number, state)


def generate_traces(
    engine: Engine, questions: Sequence[Question], rule: StepRule, store: TraceStore, dtype: torch.dtype
) -> None:
    def record(question: Question) -> Generator[list[Request], Job, Trace]:
        job = yield [question.request()]
        # A delimiter anchors the step that follows it.
        starts = [step.token + (rule.anchor == "delimiter") for step in job.notes.steps]
        steps = [question.codec.decode(job.response[a:b]) for a, b in pairwise([*starts, len(job.response)])]
        marker = question.codec.think_end
        if steps and marker in steps[-1]:
            steps[-1] = steps[-1].partition(marker)[0]
            if not steps[-1].strip():  # only the marker's first token
                steps.pop()
        return Trace(steps, job.generated, job.finish == "length")

    procedures = {store.path(question.prompt, ".json"): record(question) for question in questions}
    for path, trace in drive(engine, Recorder(rule, store, dtype), procedures, "Traces"):
        store.write_json(path, vars(trace))
