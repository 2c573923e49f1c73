"""From labelled steps and their hidden states to the layer, direction and probe."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score, roc_auc_score
from sklearn.preprocessing import StandardScaler
from torch import Tensor, nn
from tqdm import tqdm

from shear_lmeval.editing.control import Control, confidence, make_probe
from shear_lmeval.errors import ShearError

MIN_STEPS = 3  # in a trace that gives a direction
MIN_STABLE = 5  # such traces
RIDGE_PENALTIES = np.array([0.01, 0.1, 1, 10])  # times the number of steps
PATIENCE, MAX_EPOCHS, BATCH = 10, 200, 128
# Of every 20 problems, 14 train, 3 choose the layer and the epoch, and 3 only report.
TRAIN, CHOOSE, REPORT = range(3)
DEAL = [TRAIN, CHOOSE, REPORT, *[TRAIN] * 4, CHOOSE, REPORT, *[TRAIN] * 5, CHOOSE, REPORT, *[TRAIN] * 4]


@dataclass
class Fit:
    layer: int
    direction: Tensor
    probe: nn.Module
    taus: Tensor
    edit_size: float | None
    figures: dict[str, Any]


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


def fit(
    labels: Sequence[Sequence[bool]],
    read_layer: Callable[[int], Tensor],
    layers: int,
    *,
    layer: int | None = None,
    theta: float = 0.5,
    seed: int = 0,
) -> Fit:
    """`labels` is by trace. `read_layer` gives all their steps' states; one layer is held at a time."""
    stable = [stability_index(trace, theta) for trace in labels]
    valid = sum(index is not None for index in stable)
    lengths = [len(trace) for trace in labels]
    y = np.array([label for trace in labels for label in trace], bool)
    part = np.repeat(_split(labels, stable, seed), lengths)
    if valid < MIN_STABLE or any(len(set(y[part == p])) < 2 for p in (TRAIN, CHOOSE, REPORT)):
        raise ShearError(
            f"too few usable traces: of {len(labels)}, {sum(n >= MIN_STEPS for n in lengths)} have "
            f"{MIN_STEPS} steps or more, {sum(map(any, labels))} have a correct step and {valid} settle on "
            f"it, where {MIN_STABLE} must, with both correct and wrong steps in every split. "
            "Use more --problems, or --data that suits the model"
        )

    figures: dict[str, Any] = {}
    if layer is None:
        r2 = [_ridge_r2(read_layer(i), y, part) for i in tqdm(range(layers), desc="Layers")]
        layer, figures["r2_by_layer"] = int(np.argmax(r2)), [round(value, 4) for value in r2]
    states = read_layer(layer)

    pairs = zip(states.split(lengths), stable, strict=True)
    shifts = torch.stack([h[s] - h[s + 1 :].mean(0) for h, s in pairs if s is not None])
    total = shifts.sum(0)
    direction = nn.functional.normalize(total, dim=0)

    probe = _train_probe(states, y, part, seed)
    c, train = confidence(probe, states), torch.from_numpy(part == TRAIN)
    taus = c[train].quantile(torch.tensor([0.25, 0.75]))
    k = Control().k
    padded = (
        nn.functional.pad(trace, (k - 1, 0), value=torch.nan) for trace in c.split(lengths) if len(trace)
    )
    alpha = Control().alpha(torch.cat([trace.unfold(0, k, 1) for trace in padded]), taus)
    sizes = (alpha.abs() / states.norm(dim=1))[train & (c < taus[0])]

    figures |= {
        "steps": len(y),
        "correct_steps": float(y.mean()),
        "held_out_auc": float(roc_auc_score(y[part == REPORT], c.numpy()[part == REPORT])),
        "held_out_steps": int((part == REPORT).sum()),
        "valid_stability_indices": valid,
        "direction_consistency": torch.cosine_similarity(shifts, total[None]).mean().item(),
        # Each shift is part of the direction, which flatters the figure above when there are few.
        "direction_consistency_left_out": torch.cosine_similarity(shifts, total - shifts).mean().item(),
    }
    return Fit(layer, direction, probe, taus, sizes.mean().item() if len(sizes) else None, figures)


def _split(labels: Sequence[Sequence[bool]], stable: Sequence[int | None], seed: int) -> np.ndarray:
    """Each problem's part. Those with correct steps are dealt first, so that every part gets its share."""
    order = np.random.default_rng(seed).permutation(len(labels)).tolist()
    order.sort(key=lambda i: (stable[i] is None, not any(labels[i])))
    parts = np.empty(len(labels), int)
    parts[order] = np.resize(DEAL, len(labels))
    return parts


def _ridge_r2(states: Tensor, y: np.ndarray, part: np.ndarray) -> float:
    scaler = StandardScaler(copy=False)
    x = scaler.fit_transform(states.numpy()[part == TRAIN])
    train, held_out = (
        np.tile(y[part == p, None], len(RIDGE_PENALTIES)).astype(x.dtype) for p in (TRAIN, CHOOSE)
    )
    ridge = Ridge(RIDGE_PENALTIES * len(x), solver="cholesky", copy_X=False).fit(x, train)
    predicted = ridge.predict(scaler.transform(states.numpy()[part == CHOOSE]))
    return float(r2_score(held_out, predicted, multioutput="raw_values").max())


def _train_probe(states: Tensor, y: np.ndarray, part: np.ndarray, seed: int) -> nn.Module:
    """Binary cross-entropy and Adam, stopped early. Trained on standardised states; takes raw ones."""
    scaler = StandardScaler().fit(states.numpy()[part == TRAIN])
    mean, scale = torch.from_numpy(scaler.mean_).float(), torch.from_numpy(scaler.scale_).float()
    (x, target), (x_held, target_held) = (
        (states[part == p].sub_(mean).div_(scale), torch.from_numpy(y[part == p, None]).float())
        for p in (TRAIN, CHOOSE)
    )
    loss = nn.functional.binary_cross_entropy_with_logits
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        probe = make_probe(states.shape[1])
        optimizer = torch.optim.Adam(probe.parameters(), lr=1e-3)
        best, best_loss, best_epoch = probe, torch.inf, 0
        for epoch in range(MAX_EPOCHS):
            for rows in torch.randperm(len(x)).split(BATCH):
                optimizer.zero_grad()
                loss(probe(x[rows]), target[rows]).backward()
                optimizer.step()
            with torch.no_grad():
                held_loss = loss(probe(x_held), target_held).item()
            if held_loss < best_loss:
                best, best_loss, best_epoch = copy.deepcopy(probe), held_loss, epoch
            elif epoch - best_epoch >= PATIENCE:
                break
    first: Any = best.requires_grad_(False)[0]
    first.weight /= scale
    first.bias -= first.weight @ mean
    return best
