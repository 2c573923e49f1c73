"""Intervals and tests. The unit is the problem, since samples of one problem are not independent."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special  # scipy.stats takes a second to import

LEVEL = 0.05
DRAWS = 99_999
Z = float(special.ndtri(1 - LEVEL / 2))
Interval = tuple[float, float]


@dataclass
class Part:
    """One task's share of a score. A task has one part, and a group has one for each of its tasks."""

    weight: float
    problems: int
    score: float
    variance: float | None  # of the score
    values: np.ndarray | None = None  # [runs, problems]; None without samples

    @classmethod
    def of(cls, values: np.ndarray, weight: float = 1) -> "Part":
        means = values.mean(0)
        return cls(weight, len(means), float(means.mean()), float(means.var() / len(means)), values)


def score(parts: Sequence[Part]) -> float:
    return sum(part.weight * part.score for part in parts)


def pooled(parts: Sequence[Part]) -> Part:
    """Several runs on the same problems."""
    values = [part.values for part in parts if part.values is not None]
    if len(values) == len(parts):
        return Part.of(np.concatenate(values), parts[0].weight)
    variances = [part.variance for part in parts if part.variance is not None]
    mean = float(np.mean([part.score for part in parts]))
    return Part(parts[0].weight, parts[0].problems, mean, float(np.mean(variances)) if variances else None)


def run_scores(parts: Sequence[Part]) -> list[float]:
    """One score for each repeat that all the parts have, or else the one score."""
    scores = [part.weight * part.values.mean(1) for part in parts if part.values is not None]
    if len(scores) < len(parts) or len({len(one) for one in scores}) > 1:
        return [score(parts)]
    return np.sum(scores, 0).tolist()


def score_interval(parts: Sequence[Part], share: bool) -> Interval | None:
    """Wilson's for a share, at the number of 0/1 problems that would vary as much. Otherwise Student's."""
    if any(part.variance is None for part in parts):
        return None
    mean, n = score(parts), 1 / sum(part.weight**2 / part.problems for part in parts)
    variance = sum(part.weight**2 * (part.variance or 0) for part in parts)
    if not share:
        return _student(mean, variance, n)
    n = mean * (1 - mean) / variance if variance > 1e-15 else n
    centre, spread = mean + Z**2 / (2 * n), Z * math.sqrt(max(mean * (1 - mean), 0) / n + (Z / (2 * n)) ** 2)
    return max((centre - spread) / (1 + Z**2 / n), 0), min((centre + spread) / (1 + Z**2 / n), 1)


def _student(mean: float, variance: float, n: float) -> Interval | None:
    if n < 2:
        return None
    spread = float(special.stdtrit(n - 1, 1 - LEVEL / 2)) * math.sqrt(variance * n / (n - 1))
    return mean - spread, mean + spread


@dataclass
class Paired:
    interval: Interval | None
    p: float
    exact: bool  # McNemar's test, as each side has one 0/1 score for each problem
    higher: int  # problems
    lower: int


def paired(ours: Sequence[Part], theirs: Sequence[Part], share: bool) -> Paired | None:
    pairs = [
        (a.weight, a.values, b.values)
        for a, b in zip(ours, theirs, strict=True)
        if a.values is not None and b.values is not None
    ]
    if len(pairs) < len(ours):
        return None
    gaps = np.concatenate([(a.mean(0) - b.mean(0)).round(12) for _, a, b in pairs])
    weights = np.concatenate([np.full(a.shape[1], weight / a.shape[1]) for weight, a, _ in pairs])
    p = sign_flip_p(weights * gaps)
    if any(len(a) != len(b) for _, a, b in pairs):
        # Sides with unequal runs cannot be swapped, so the claim must also hold on as many runs of each.
        even = np.concatenate([a[: len(b)].mean(0) - b[: len(a)].mean(0) for _, a, b in pairs])
        p = max(p, sign_flip_p(weights * even))

    # After Bonett and Price, one more problem goes each way by one sample, so no interval is a point.
    runs = min(min(len(a), len(b)) for _, a, b in pairs)
    n, step = 1 / float(weights @ weights), share / runs
    mean, extra = float(weights @ gaps), 2 * share
    variance = float(weights**2 @ (gaps - mean * n / (n + extra)) ** 2) * n**2 + extra * step**2
    interval = _student(mean * n / (n + extra), variance / (n + extra) ** 2, n + extra)
    if interval and share:
        interval = max(interval[0], -1), min(interval[1], 1)
    binary = all(len(a) == len(b) == 1 for _, a, b in pairs) and np.isin(gaps, (-1, 0, 1)).all()
    exact = bool(binary and np.allclose(weights, weights[0]))
    return Paired(interval, p, exact, int((gaps > 0).sum()), int((gaps < 0).sum()))


def sign_flip_p(gaps: np.ndarray) -> float:
    """How often the sum is as far from 0 if each problem's two scores are swapped at random."""
    gaps = gaps[np.abs(gaps) > 1e-13]
    sizes, counts = np.unique(np.abs(gaps).round(13), return_counts=True)
    if len(sizes) <= 1:  # the binomial, which is McNemar's exact test
        fewer = int(min((gaps > 0).sum(), (gaps < 0).sum()))
        return min(1.0, 2 * float(special.bdtr(fewer, len(gaps), 0.5)))
    draws = DRAWS if len(sizes) <= 100 else DRAWS // 10  # each size takes a pass
    random, sums = np.random.default_rng(0), np.zeros(draws)
    for size, count in zip(sizes, counts, strict=True):
        sums += size * (2 * random.binomial(count, 0.5, draws) - count)
    return float(1 + (np.abs(sums) >= abs(gaps.sum()) - 1e-6 * sizes[0]).sum()) / (1 + draws)


def holm(ps: Sequence[float]) -> list[float]:
    order = np.argsort(ps)
    adjusted = np.empty(len(ps))
    adjusted[order] = np.maximum.accumulate(np.sort(ps) * np.arange(len(ps), 0, -1)).clip(max=1)
    return adjusted.tolist()


def welch_p(a: Sequence[float], b: Sequence[float]) -> float | None:
    if min(len(a), len(b)) < 2:
        return None
    first, second = np.var(a, ddof=1) / len(a), np.var(b, ddof=1) / len(b)
    if first + second < 1e-24:
        return None
    freedom = (first + second) ** 2 / (first**2 / (len(a) - 1) + second**2 / (len(b) - 1))
    return 2 * float(special.stdtr(freedom, -abs(np.mean(a) - np.mean(b)) / math.sqrt(first + second)))
