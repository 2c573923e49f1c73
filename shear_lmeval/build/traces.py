"""Greedy traces with every layer's state at their steps, kept on disk as they are made."""

import json
import uuid
from collections.abc import Generator, Sequence
from dataclasses import asdict, dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shear_lmeval.editing.control import token_confidence
from shear_lmeval.editing.steps import StepRule, StepTap
from shear_lmeval.engine import Job, Request, Stepper
from shear_lmeval.errors import ShearError
from shear_lmeval.generation.driver import drive
from shear_lmeval.generation.question import Question, digest


@dataclass
class Trace:
    steps: list[str]
    tokens: int
    cut_off: bool
    confidences: list[float] | None = None  # each step's token confidence; 0.1.0 kept none


class TraceStore:
    """For each prompt: `<key>.states` (raw [steps, layers, width]), `.confidences`, and last `.json`."""

    def __init__(self, folder: Path, layers: int, width: int) -> None:
        self.folder, self.layers, self.width = folder, layers, width

    def path(self, prompt: Sequence[int], suffix: str) -> Path:
        return self.folder / f"{digest(prompt)[:24]}{suffix}"

    def has(self, prompt: Sequence[int], confidences: bool = False) -> bool:
        needed = [".json", *[".confidences"] * confidences]
        return all(self.path(prompt, suffix).exists() for suffix in needed)

    def trace(self, prompt: Sequence[int]) -> Trace:
        fields = json.loads(self.path(prompt, ".json").read_bytes())
        path = self.path(prompt, ".confidences")
        return Trace(**fields, confidences=json.loads(path.read_bytes()) if path.exists() else None)

    def source(self) -> dict[str, Any] | None:
        """The dtype of the states, and a sample of the weights that made them."""
        path = self.folder / "model.json"
        return json.loads(path.read_bytes()) if path.exists() else None

    def save_source(self, source: dict[str, Any]) -> None:
        _write_json(self.folder / "model.json", source)

    def save(self, prompt: Sequence[int], trace: Trace) -> None:
        """After its states."""
        fields = asdict(trace)
        if (confidences := fields.pop("confidences")) is not None:
            _write_json(self.path(prompt, ".confidences"), confidences)
        _write_json(self.path(prompt, ".json"), fields)

    def raw_states(self, prompt: Sequence[int]) -> bytes:
        return self.path(prompt, ".states").read_bytes() if self.trace(prompt).steps else b""

    def write_states(self, prompt: Sequence[int], offset: int, states: bytes | memoryview) -> None:
        if not offset:  # an earlier trace of this prompt ends here
            self.path(prompt, ".json").unlink(missing_ok=True)
            self.path(prompt, ".confidences").unlink(missing_ok=True)
        with self.path(prompt, ".states").open("r+b" if offset else "wb") as file:
            file.seek(offset)
            file.write(states)

    def read_layer(
        self,
        prompts: Sequence[Sequence[int]],
        counts: Sequence[int],
        layer: int,
        dtype: torch.dtype,
        keep: np.ndarray | None = None,
    ) -> Tensor:
        """One layer of the first `counts[i]` steps of each trace, as float32 [steps, width].

        `keep` is a mask over all those steps.
        """
        keep = np.ones(sum(counts), bool) if keep is None else keep
        states = torch.empty(int(keep.sum()), self.width, dtype=dtype)
        rows, size = iter(states.view(torch.uint8).numpy()), self.width * dtype.itemsize
        for prompt, wanted in zip(prompts, np.split(keep, np.cumsum(counts)[:-1]), strict=True):
            if not wanted.any():
                continue
            with self.path(prompt, ".states").open("rb", buffering=0) as file:
                for step in np.flatnonzero(wanted).tolist():
                    file.seek((step * self.layers + layer) * size)
                    if file.readinto(next(rows).data) != size:
                        raise ShearError(
                            f"{file.name} is damaged: delete the .json file beside it and build again"
                        )
        return states.float()


def _write_json(path: Path, value: object) -> None:
    partial = path.with_suffix(f".{uuid.uuid4().hex[:8]}.partial")  # other processes may write it too
    partial.write_text(json.dumps(value), encoding="utf-8")
    partial.replace(path)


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
                raw = state.view(torch.uint8).numpy().data
                self._store.write_states(step.job.request.prompt, step.number * state.nbytes, raw)


def generate_traces(
    engine: Stepper,
    questions: Sequence[Question],
    rule: StepRule,
    store: TraceStore,
    dtype: torch.dtype,
    quiet: bool = False,
) -> None:
    def record(question: Question) -> Generator[list[Request], Job, Trace]:
        job = yield [question.request(confidences=True)]
        anchors = [step.token for step in job.notes.steps]
        # A delimiter anchors the step that follows it.
        starts = [anchor + (rule.anchor == "delimiter") for anchor in anchors]
        steps = [question.codec.decode(job.response[a:b]) for a, b in pairwise([*starts, len(job.response)])]
        marker = question.codec.think_end
        if steps and marker in steps[-1]:
            steps[-1] = steps[-1].partition(marker)[0]
            if not steps[-1].strip():  # only the marker's first token
                steps.pop()
        spans = pairwise([-1, *anchors[: len(steps)]])
        confidences = [token_confidence(job.confidences, *span) for span in spans]
        return Trace(steps, job.generated, job.finish == "length", confidences)

    procedures = {tuple(question.prompt): record(question) for question in questions}
    for prompt, trace in drive(engine, Recorder(rule, store, dtype), procedures, "Traces", quiet):
        store.save(prompt, trace)
