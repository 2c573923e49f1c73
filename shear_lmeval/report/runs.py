"""Finds lm-eval's output files, and makes a `Run` of each score in them."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from shear_lmeval.errors import ShearError, explain
from shear_lmeval.report import protocol, provenance
from shear_lmeval.report.samples import HEADLINES, Json, Samples, parse, read_samples
from shear_lmeval.report.statistics import Part, score

# `--output_path mine.json` gives mine_TIME.json.
RESULTS = re.compile(r"(?:.*_(\d{4}-\d\d-\d\dT[\d.-]+)|results.*)\.json")
DAMAGE = (OSError, ValueError, LookupError, TypeError, AttributeError)


@dataclass
class Run:
    """One metric of one task or group, in one results file."""

    file: str
    date: float
    task: str
    metric: str  # "name,filter"
    higher_is_better: bool
    method: str
    settings: Json
    seed: Any
    conditions: Json
    parts: list[Part]
    command: str
    versions: str
    columns: dict[str, float]  # all the task's metrics
    tokens: float | None = None
    cut_off: float | None = None
    samples: Samples | None = None  # for one metric of a task, so that its traces are shown once
    private: bool = False  # whether its text must not be published
    tasks: list[str] = field(default_factory=list)  # of a group


def read_runs(folders: Sequence[Path], metric: str | None = None) -> tuple[list[Run], list[str]]:
    """The runs, and a note on each file that could not be used."""
    runs: list[Run] = []
    notes: list[str] = []
    for path, name in _find(folders).items():
        try:
            runs += _File(path, name, metric, notes).runs()
        except DAMAGE as error:
            notes.append(f"Left out {name}, which is damaged or is not lm-eval's results ({_cause(error)}).")
    if not runs:
        wanted = f"results with the metric {metric}" if metric else "scored lm-eval results"
        advice = notes[0] if notes else "" if metric else "Run lm_eval with --log_samples and --output_path."
        raise ShearError(f"no {wanted} in {', '.join(map(str, folders))}. {advice}".strip())
    return runs, notes


def _find(folders: Sequence[Path]) -> dict[Path, str]:
    """Each file once, with a name that says nothing of the folders above those given."""
    found: dict[Path, str] = {}
    for folder in folders:
        if not folder.exists():
            raise ShearError(f"{folder} does not exist")
        paths = sorted(path for path in folder.rglob("*.json") if RESULTS.fullmatch(path.name))
        for path in [folder] if folder.is_file() else paths:
            inner = path.relative_to(folder)
            if not any(part.startswith(".") for part in inner.parts):  # half-written, or an editor's copy
                found.setdefault(path.resolve(), str(folder.resolve().name / inner))
    return found


def _cause(error: Exception) -> str:
    if isinstance(error, KeyError):
        return f"it has no {error}"
    return str(error.strerror) if isinstance(error, OSError) else explain(error)


class _File:
    def __init__(self, path: Path, name: str, metric: str | None, notes: list[str]) -> None:
        self.path, self.name, self.metric, self.notes = path, name, metric, notes
        self.results = parse(path.read_bytes())
        self.samples = cache(self._samples)

    def runs(self) -> list[Run]:
        if unscored := [task for task in self.results["configs"] if not (self.metric or self._ranked(task))]:
            self.notes.append(
                f"Left out {', '.join(unscored)} in {self.name}, as no score there is a number."
            )
        names = sorted(
            self.results["results"], key=lambda name: name in self.results["configs"]
        )  # groups first
        return [run for name in names for metric in self._ranked(name) for run in self._run(name, metric)]

    def _columns(self, name: str) -> dict[str, float]:
        return {
            key: value
            for key, value in self.results["results"].get(name, {}).items()
            if "," in key
            and "_stderr," not in key
            and isinstance(value, int | float)
            and math.isfinite(value)
        }

    def _ranked(self, name: str) -> list[str]:
        """Our tasks' other columns explain a score. Other tasks' metrics are all scores."""
        keys = [key for key in self._columns(name) if not key.startswith("bypass,")]  # --predict_only
        if self.metric:
            return [key for key in keys if self.metric in (key, key.partition(",")[0])]
        return (
            [key for key in (*HEADLINES, "exact_match,none") if key in keys]
            if "no_answer,none" in keys
            else keys
        )

    def _problems(self, task: str) -> int:
        return self.results["results"][task].get("sample_len") or self.results["n-samples"][task]["effective"]

    def _samples(self, task: str) -> Samples | None:
        stamp = RESULTS.fullmatch(self.path.name)
        path = self.path.with_name(f"samples_{task}_{stamp and stamp[1]}.jsonl")
        if not path.exists():
            return None
        try:
            samples = read_samples(path)
            if len(samples.problems) != self._problems(task):
                raise ValueError(f"it has {len(samples.problems)} of {self._problems(task)} problems")
        except DAMAGE as error:
            self.notes.append(
                f"Left out {Path(self.name).with_name(path.name)}, which is damaged ({_cause(error)})."
            )
            return None
        return samples

    def _reported(self, name: str, metric: str, problems: int) -> Part:
        error = self.results["results"][name].get(metric.replace(",", "_stderr,", 1))
        variance = None
        if isinstance(error, int | float) and math.isfinite(error):
            variance = error**2 * (problems - 1) / problems
        return Part(1, problems, self._columns(name)[metric], variance)

    def _parts(self, name: str, metric: str) -> Iterator[tuple[str, Part]]:
        """By task. The samples are used only where their mean is the score, unlike BLEU or perplexity."""
        if name in self.results["configs"]:
            part, samples = self._reported(name, metric, self._problems(name)), self.samples(name)
            values = samples.values(metric) if samples else None
            yield name, Part.of(values) if values is not None and _close(values.mean(), part.score) else part
            return
        members = [
            list(self._parts(m, metric))
            for m in self.results["group_subtasks"][name]
            if metric in self._columns(m)
        ]
        sizes = [sum(part.problems for _, part in member) for member in members]
        # The results do not say whether a group weighs its members by size. Ours never do.
        choices = [[size / sum(sizes) for size in sizes], [1 / len(sizes) for _ in sizes]]
        for weights in choices[name.startswith("shear_") :]:
            parts = [
                (task, replace(part, weight=weight * part.weight))
                for weight, member in zip(weights, members, strict=True)
                for task, part in member
            ]
            if _close(score([part for _, part in parts]), self._columns(name)[metric]):
                yield from parts
                return

    def _run(self, name: str, metric: str) -> Iterator[Run]:
        results, parts = self.results, dict(sorted(self._parts(name, metric), key=lambda pair: pair[0]))
        if not parts:
            self.notes.append(f"Left out the group {name} in {self.name}, which is not a mean of its tasks.")
            return
        samples = {task: self.samples(task) for task in parts}
        conditions = [
            protocol.conditions(results, task, self._problems(task), samples[task]) for task in parts
        ]
        sampled = any(not one.get("sampling", "greedy").startswith("greedy") for one in conditions)
        better = (results.get("higher_is_better", {}).get(next(iter(parts))) or {}).get(
            metric.partition(",")[0]
        )
        yield Run(
            self.name,
            results["date"],
            name,
            metric,
            better is not False,
            *protocol.method(results),
            seed=protocol.seed(results, sampled),
            conditions=conditions[0] if name in parts else _joined(conditions) | {"tasks": ", ".join(parts)},
            parts=list(parts.values()),
            command=provenance.command(results, name, samples),
            versions=provenance.versions(results),
            columns=self._columns(name),
            tokens=self._mean(parts, "tokens", "total_tokens,none"),
            cut_off=self._mean(parts, "cut_off"),
            samples=samples.get(name) if metric == self._ranked(name)[0] else None,
            private=any(self._private(task) for task in parts),
            tasks=[] if name in parts else list(parts),
        )

    def _mean(self, parts: dict[str, Part], name: str, preferred: str = "") -> float | None:
        total = 0.0
        for task, part in parts.items():
            columns, samples = self._columns(task), self.samples(task)
            mean = columns.get(
                preferred, columns.get(f"{name},none", samples.mean(name) if samples else None)
            )
            if mean is None:
                return None
            total += part.weight * mean
        return total

    def _private(self, task: str) -> bool:
        config, samples = self.results["configs"][task], self.samples(task)
        sources = [config.get(name) for name in ("dataset_path", "dataset_name", "dataset_kwargs")]
        named = repr([task, sources, (config.get("metadata") or {}).get("data")])
        return "gpqa" in named.lower() or bool(samples and samples.canary)


def _close(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=1e-9, abs_tol=1e-9)


def _joined(conditions: list[Json]) -> Json:
    """A group's conditions are those of its tasks, in order."""
    joined: Json = {}
    for name in dict.fromkeys(name for one in conditions for name in one):
        values = [one.get(name) for one in conditions]
        if name in protocol.PROOFS and None in values:
            joined[name] = None
        else:
            joined[name] = values[0] if len(set(values)) == 1 else " / ".join(map(str, values))
    return joined | {"problems": sum(one["problems"] for one in conditions)}
