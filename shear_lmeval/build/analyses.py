"""The paper's analyses of an artifact: figures for its JSON, and the points that only its page shows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy import stats
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE
from torch import Tensor

from shear_lmeval.build import signals
from shear_lmeval.build.labelled import MIN_STEPS, REPORT, Labelled
from shear_lmeval.editing.artifact import Artifact
from shear_lmeval.editing.control import confidence, variance

THETAS = (0.3, 0.4, 0.5, 0.6, 0.7)
OFFSETS = range(-5, 6)  # from s*
BINS = 20
POINTS = 1000


@dataclass
class Points:
    """A sample of the held-out steps."""

    correct: np.ndarray
    from_stable: np.ndarray
    scores: dict[str, np.ndarray]  # by signal
    variances: dict[str, np.ndarray]
    places: np.ndarray  # [steps, 2], by t-SNE


def analyse(
    steps: Labelled, read: Callable[..., Tensor], layers: int, artifact: Artifact
) -> tuple[dict[str, Any], Points]:
    """`read(layer)` gives every step's state, and `read(layer, keep)` those of some."""
    states, held = read(artifact.info.layer), steps.part == REPORT
    c = confidence(artifact.probe, states)
    both = {"probe": c} | ({} if steps.token is None else {"token": steps.token})
    scores = {name: values.numpy() for name, values in both.items()}
    variances = {name: variance(steps.windows(values)).numpy() for name, values in both.items()}
    classes = {"correct": held & steps.y, "wrong": held & ~steps.y}
    by_signal = signals.by_signal(steps, states, c)
    cosines = torch.cosine_similarity(steps.shifts(states, steps.theta), artifact.direction[None]).numpy()
    figures = {
        "held_out_problems": int((steps.problem_part == REPORT).sum()),
        "probe_quality": {
            "accuracy": ((scores["probe"] > 0.5) == steps.y)[held].mean(),
            "predicted_correct": (scores["probe"] > 0.5)[held].mean(),
            "correct": steps.y[held].mean(),
        },
        "auc_by_signal": by_signal,
        "auc_by_layer": signals.by_layer(steps, read, layers, by_signal["linear"]["penalty"]),
        "auc_by_problems": signals.by_problems(steps, states, c),
        "around_stability": {name: _around(steps, values, held) for name, values in scores.items()},
        "distributions": {
            name: {
                label: {
                    "mean": values[rows].mean(),
                    "mean_variance": variances[name][rows].mean(),
                    "counts": np.histogram(values[rows], BINS, (0, 1))[0],
                }
                for label, rows in classes.items()
            }
            for name, values in scores.items()
        },
        "theta_sensitivity": _by_theta(steps, states, artifact.direction),
        "shift_cosines": {
            "positive": (cosines > 0).mean(),
            "counts": np.histogram(cosines, BINS, (-1, 1))[0],
        },
        "gradient_cosine": _gradient_cosine(artifact, states[held]),
    }
    shown = np.random.default_rng(steps.seed).permutation(np.flatnonzero(held))[:POINTS]
    points = Points(
        steps.y[shown],
        steps.from_stable[shown],
        {name: values[shown] for name, values in scores.items()},
        {name: values[shown] for name, values in variances.items()},
        _map(states[shown].numpy()),
    )
    return _plain(figures), points


def _around(steps: Labelled, values: np.ndarray, held: np.ndarray) -> dict[str, Any]:
    """The paper measures the change at s* on all traces, those that trained the probe included."""
    at = np.flatnonzero((steps.from_stable == 0) & (steps.position > 0))

    def change(rows: np.ndarray) -> dict[str, Any] | None:
        if not len(rows):
            return None
        before, after = values[rows - 1], values[rows]
        return {"before": before.mean(), "at": after.mean(), **_mean(after - before)}

    offsets = {offset: values[held & (steps.from_stable == offset)] for offset in OFFSETS}
    return {
        "by_offset": [{"offset": offset, **_mean(found)} for offset, found in offsets.items() if len(found)],
        "change": change(at[held[at]]),
        "change_on_all": change(at),
    }


def _mean(values: np.ndarray) -> dict[str, Any]:
    """Of one value for each trace, with the half-width of its 95% t interval."""
    n = len(values)
    margin = stats.t.ppf(0.975, n - 1) * values.std(ddof=1) / n**0.5 if n > 1 else None
    return {"mean": values.mean(), "margin": margin, "traces": n}


def _by_theta(steps: Labelled, states: Tensor, direction: Tensor) -> list[dict[str, float]]:
    eligible = sum(len(trace) >= MIN_STEPS and any(trace) for trace in steps.labels)
    return [
        {
            "theta": theta,
            "valid": len(shifts),
            "valid_share": len(shifts) / eligible,
            "consistency": torch.cosine_similarity(shifts, shifts.sum(0)[None]).mean().item(),
            "cosine": torch.cosine_similarity(shifts.sum(0), direction, dim=0).item(),
        }
        for theta in sorted({*THETAS, steps.theta})
        if len(shifts := steps.shifts(states, theta))
    ]


def _gradient_cosine(artifact: Artifact, states: Tensor) -> float:
    """The logit's gradient points the same way as the score's, and does not vanish."""
    gradients = torch.func.grad(lambda h: artifact.probe(h).sum())(states)
    return torch.cosine_similarity(gradients, artifact.direction[None]).mean().item()


def _map(states: np.ndarray) -> np.ndarray:
    standard = (states - states.mean(0)) / (states.std(0) + 1e-6)
    reduced = PCA(min(50, *states.shape), random_state=0).fit_transform(standard)
    return TSNE(perplexity=min(30, len(states) / 4), max_iter=500, random_state=0).fit_transform(reduced)


def _plain(value: Any) -> Any:
    """For JSON, to four decimals."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return round(value, 4) if isinstance(value, float) else value
