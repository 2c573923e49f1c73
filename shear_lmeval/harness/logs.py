"""What a run writes about itself: a record beside each sample, and totals in the results."""

import functools
import logging
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from lm_eval.loggers.evaluation_tracker import EvaluationTracker

from shear_lmeval.response import Record, Response
from shear_lmeval.settings import NO_EFFECT, Settings

logger = logging.getLogger(f"lm_eval.{__name__}")  # the harness shows only its own loggers


@functools.cache
def log_records_with_samples() -> None:
    """The harness logs a response only as a string, so add a `shear` list to its rows, for any task."""
    save = EvaluationTracker.save_results_samples

    @functools.wraps(save)
    def save_with_records(self: EvaluationTracker, task_name: str, samples: Any) -> None:
        for row in samples:
            if responses := [r for resps in row["resps"] for r in resps if isinstance(r, Response)]:
                row["shear"] = [asdict(response.record) for response in responses]
        save(self, task_name, samples)

    EvaluationTracker.save_results_samples = save_with_records


def count_steps(steps: Iterable[dict[str, Any]]) -> Counter[str]:
    totals: Counter[str] = Counter()
    for step in steps:
        low = step["alpha"] < 0
        totals.update(
            steps=1, edited=step["alpha"] != 0, size=step["size"], low=low, low_size=low * step["size"]
        )
    return totals


def count_sample(record: Record, shrunk: bool) -> Counter[str]:
    totals = count_steps(record.steps)
    totals.update(samples=1, shrunk=shrunk, tokens=record.vote.total_tokens if record.vote else record.tokens)
    totals.update({f"ended_{record.finish}": 1})
    totals.update(uncut=bool(record.vote and not record.vote.cuts))
    return totals


def warn(totals: Counter[str], settings: Settings, context: int) -> None:
    """Says so when a run was less than it was asked to be."""
    of_all = f"of {totals['samples']} samples"
    if totals["shrunk"]:
        logger.warning(
            f"The token budget of {totals['shrunk']} {of_all} shrank to fit the context of {context}."
        )
    if settings.edit and totals["samples"] and not totals["edited"] and (settings.beta or settings.lam):
        logger.warning(f"No step was edited, among {totals['steps']} steps {of_all}.")
    if settings.vote == "vote" and totals["uncut"]:
        advice = " split=paragraph cuts at blank lines instead of markers." * (settings.split == "markers")
        logger.warning(
            f"{totals['uncut']} {of_all} had nowhere to cut, so their vote is just the trace.{advice}"
        )


def warn_of_checkpoint(config: Any, sampling: bool) -> None:
    """`--model hf` inherits the checkpoint's generation settings, and we do not."""
    neutral = (
        NO_EFFECT | {"max_new_tokens": None} | ({"top_p": 1, "top_k": 0, "min_p": 0} if sampling else {})
    )
    inherited = {"top_k": 50} if sampling else {}
    inherited |= {name: value for name in neutral if (value := getattr(config, name, None)) is not None}
    if differing := ", ".join(
        f"{name}={value}" for name, value in inherited.items() if value != neutral[name]
    ):
        logger.warning(f"Decoding follows the request. Where it is silent, --model hf would use {differing}.")


def summary(totals: Counter[str], voted: bool) -> dict[str, Any]:
    def mean(total: str, count: str) -> float | None:
        return totals[total] / totals[count] if totals[count] else None

    return {
        "samples": totals["samples"],
        "samples_from_cache": totals["cached"],
        "sequences_from_cache": totals["reused"],
        "sequences_not_saved": totals["unsaved"],
        "tokens": totals["tokens"],
        "tokens_computed": totals["computed"],
        "ended": {name.removeprefix("ended_"): n for name, n in totals.items() if name.startswith("ended_")},
        "budgets_shrunk": totals["shrunk"],
        "steps": totals["steps"],
        "steps_edited": totals["edited"],
        "steps_below_tau_low": totals["low"],
        "mean_edit_size": mean("size", "edited"),
        "mean_edit_size_below_tau_low": mean("low_size", "low"),
    } | ({"traces_without_cuts": totals["uncut"]} if voted else {})
