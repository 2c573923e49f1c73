"""How well each signal tells correct steps from wrong ones, on problems that trained and chose nothing."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from sklearn.decomposition import TruncatedSVD
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.preprocessing import StandardScaler
from torch import Tensor
from tqdm import tqdm

from shear_lmeval.build.fit import train_probe
from shear_lmeval.build.labelled import CHOOSE, DEAL, REPORT, TRAIN, Labelled
from shear_lmeval.editing.control import confidence, variance

COMPONENTS = (5, 10, 50)
PROBLEMS = (20, 50, 100, 200)
PENALTIES = (10, 1, 0.1, 0.01, 0.001)  # times the number of steps
LAYER_STEPS = 4000  # of a part, in the comparison of layers
RESAMPLES = 1000


def auc(scores: np.ndarray, y: np.ndarray, problem: np.ndarray) -> dict[str, float]:
    """With a 95% interval from resampling whole problems."""
    problem = np.unique(problem, return_inverse=True)[1]
    count = problem.max() + 1
    wins = np.empty((count, count))  # of one problem's correct steps, over another's wrong ones
    for i in range(count):
        wrong = np.sort(scores[~y & (problem == i)])
        beaten = (wrong.searchsorted(scores[y]) + wrong.searchsorted(scores[y], "right")) / 2
        wins[:, i] = np.bincount(problem[y], beaten, count)
    pairs = np.outer(*(np.bincount(problem[side], minlength=count) for side in (y, ~y)))
    draws = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), RESAMPLES)
    won, possible = ((draws @ table * draws).sum(1) for table in (wins, pairs))
    low, high = np.quantile(won[possible > 0] / possible[possible > 0], [0.025, 0.975])
    return {"auc": wins.sum() / pairs.sum(), "low": low, "high": high}


def by_signal(steps: Labelled, states: Tensor, c: Tensor) -> dict[str, dict[str, Any]]:
    """The paper's Table 1. The two signals of one dimension are taken as they are."""
    y, part, width = steps.y, steps.part, states.shape[1]
    held, found = part == REPORT, {}

    def add(name: str, dimensions: int, scores: np.ndarray, **more: float) -> None:
        found[name] = {"dimensions": dimensions, **auc(scores, y[held], steps.problem[held]), **more}

    if steps.token is not None:
        add("token", 1, steps.token.numpy()[held])
        features = _token_features(steps, steps.token)
        add("token_features", features.shape[1], _logistic(_standardised(features, part), y, part)[0])
    add("position", 1, steps.position[held])
    x = _standardised(states.numpy(), part)
    most = min(max(COMPONENTS), *x[TRAIN].shape)
    pca = TruncatedSVD(most, random_state=0).fit(x[TRAIN])  # the states are centred already
    reduced = [pca.transform(rows) / (np.sqrt(pca.explained_variance_) + 1e-6) for rows in x]
    for n in (n for n in COMPONENTS if n <= most):
        add(f"pca_{n}", n, _logistic([rows[:, :n] for rows in reduced], y, part)[0])
    scores, penalty = _logistic(x, y, part)
    add("linear", width, scores, penalty=penalty)
    add("mlp", width, c.numpy()[held])
    return found


def by_layer(
    steps: Labelled, read: Callable[[int, np.ndarray], Tensor], layers: int, penalty: float
) -> list[dict[str, float]]:
    """Logistic regression at one penalty. It reads only a sample of the steps, one layer at a time."""
    keep, rng = np.zeros(len(steps.y), bool), np.random.default_rng(steps.seed)
    for which in (TRAIN, REPORT):
        share = LAYER_STEPS / (steps.part == which).sum()
        for label in (False, True):
            rows = rng.permutation(np.flatnonzero((steps.part == which) & (steps.y == label)))
            keep[rows[: int(np.ceil(share * len(rows)))]] = True
    y, part, problem = steps.y[keep], steps.part[keep], steps.problem[keep]
    found = []
    for layer in tqdm(range(layers), desc="Analyses"):
        scores, _ = _logistic(_standardised(read(layer, keep).numpy(), part), y, part, (penalty,))
        found.append(auc(scores, y[part == REPORT], problem[part == REPORT]))
    return found


def by_problems(steps: Labelled, states: Tensor, c: Tensor) -> list[dict[str, float]]:
    """The probe, trained again on fewer problems. Those that stop its training count among them."""
    held, rng = steps.part == REPORT, np.random.default_rng(steps.seed)
    train, choose = (rng.permutation(np.flatnonzero(steps.problem_part == p)) for p in (TRAIN, CHOOSE))

    def row(problems: int, used: np.ndarray, scores: Tensor) -> dict[str, float]:
        figures = auc(scores.numpy(), steps.y[held], steps.problem[held])
        return {"problems": problems, "steps": int(used.sum()), **figures}

    found, total = [], len(train) + len(choose)
    for count in (count for count in PROBLEMS if count < total):
        choosing = round(count * DEAL.count(CHOOSE) / (len(DEAL) - DEAL.count(REPORT)))
        used = np.isin(steps.problem, [*train[: count - choosing], *choose[:choosing]])
        part = np.where(used, steps.part, REPORT)
        if len(set(steps.y[part == TRAIN])) == 2 and (part == CHOOSE).any():
            probe = train_probe(states, steps.y, part, steps.seed)
            found.append(row(count, used, confidence(probe, states[held])))
    return [*found, row(total, ~held, c[held])]


def _token_features(steps: Labelled, token: Tensor) -> np.ndarray:
    """The window's five confidences; its variance, least and greatest; the trace's mean and least so far."""
    windows, traces = steps.windows(token), token.split(steps.lengths)
    filled = torch.where(windows.isnan(), windows.nanmean(1, keepdim=True), windows)
    mean = torch.cat([trace.cumsum(0) for trace in traces]) / torch.from_numpy(steps.position + 1)
    least = torch.cat([trace.cummin(0).values for trace in traces])
    return torch.column_stack([filled, variance(windows), *filled.aminmax(dim=1), mean, least]).numpy()


def _standardised(x: np.ndarray, part: np.ndarray) -> list[np.ndarray]:
    """By part, with the training steps' mean and spread."""
    parts = [x[part == p] for p in (TRAIN, CHOOSE, REPORT)]
    scaler = StandardScaler(copy=False)
    for rows in np.array_split(parts[TRAIN], len(parts[TRAIN]) // 2048 + 1):  # it copies what it is given
        scaler.partial_fit(rows)
    return [scaler.transform(rows) if len(rows) else rows for rows in parts]


def _logistic(
    x: list[np.ndarray], y: np.ndarray, part: np.ndarray, penalties: tuple[float, ...] = PENALTIES
) -> tuple[np.ndarray, float]:
    """The reporting steps' scores, and the penalty that the choosing problems picked."""
    model, tried = LogisticRegression(warm_start=True), []
    for penalty in penalties:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            model.set_params(C=1 / (penalty * len(x[TRAIN]))).fit(x[TRAIN], y[part == TRAIN])
        loss = log_loss(y[part == CHOOSE], model.predict_proba(x[CHOOSE])[:, 1]) if penalties[1:] else 0
        tried.append((loss, model.decision_function(x[REPORT]), penalty))
    return min(tried, key=lambda attempt: attempt[0])[1:]
