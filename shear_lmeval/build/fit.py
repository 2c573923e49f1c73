"""From labelled steps and their hidden states to the layer, direction and probe."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score, roc_auc_score
from sklearn.preprocessing import StandardScaler
from torch import Tensor, nn
from tqdm import tqdm

from shear_lmeval.build.labelled import CHOOSE, MIN_STEPS, REPORT, TRAIN, Labelled
from shear_lmeval.editing.artifact import TokenFit
from shear_lmeval.editing.control import Control, confidence, make_probe
from shear_lmeval.errors import ShearError

MIN_STABLE = 5  # traces that give a direction
RIDGE_PENALTIES = np.array([0.01, 0.1, 1, 10])  # times the number of steps
PATIENCE, MAX_EPOCHS, BATCH = 10, 200, 128


@dataclass
class Fit:
    direction: Tensor
    probe: nn.Module
    fields: dict[str, Any]  # of the artifact's `Info`
    figures: dict[str, Any]


def fit(steps: Labelled, read_layer: Callable[[int], Tensor], layers: int, layer: int | None = None) -> Fit:
    """`read_layer` gives all the steps' states. One layer is held at a time."""
    y, part, valid = steps.y, steps.part, sum(index is not None for index in steps.stable)
    if valid < MIN_STABLE or any(len(set(y[part == p])) < 2 for p in (TRAIN, CHOOSE, REPORT)):
        raise ShearError(
            f"too few usable traces: of {len(steps.labels)}, {sum(n >= MIN_STEPS for n in steps.lengths)} "
            f"have {MIN_STEPS} steps or more, {sum(map(any, steps.labels))} have a correct step and {valid} "
            f"settle on it, where {MIN_STABLE} must, with both correct and wrong steps in every split. "
            "Use more --problems, or --data that suits the model"
        )

    figures: dict[str, Any] = {}
    if layer is None:
        r2 = [_ridge_r2(read_layer(i), y, part) for i in tqdm(range(layers), desc="Layers")]
        layer, figures["r2_by_layer"] = int(np.argmax(r2)), [round(value, 4) for value in r2]
    states = read_layer(layer)

    shifts = steps.shifts(states, steps.theta)
    total = shifts.sum(0)
    probe = train_probe(states, y, part, steps.seed)
    c, norms = confidence(probe, states), states.norm(dim=1)
    fields = {
        "layer": layer,
        **_calibrate(steps, c, norms),
        "fixed_edit_size": (Control.beta / norms[part == TRAIN]).mean().item(),
        "token": None if steps.token is None else _fit_token(steps, steps.token, states),
    }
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
    return Fit(nn.functional.normalize(total, dim=0), probe, fields, figures)


def _calibrate(steps: Labelled, c: Tensor, norms: Tensor) -> dict[str, Any]:
    """A signal's thresholds on the training steps, and the size of its corrections there."""
    train = torch.from_numpy(steps.part == TRAIN)
    taus = c[train].quantile(torch.tensor([0.25, 0.75]))
    sizes = (Control().alpha(steps.windows(c), taus).abs() / norms)[train & (c < taus[0])]
    size = sizes.mean().item() if len(sizes) else None
    return {"tau_low": taus[0].item(), "tau_high": taus[1].item(), "edit_size": size}


def _fit_token(steps: Labelled, token: Tensor, states: Tensor) -> TokenFit:
    fields, train = _calibrate(steps, token, states.norm(dim=1)), torch.from_numpy(steps.part == TRAIN)
    top, bottom = train & (token >= fields["tau_high"]), train & (token <= fields["tau_low"])
    mixed = nn.functional.normalize(states[top].mean(0) - states[bottom].mean(0), dim=0)
    return TokenFit(**fields, direction=[round(value, 8) for value in mixed.tolist()])


def _ridge_r2(states: Tensor, y: np.ndarray, part: np.ndarray) -> float:
    scaler = StandardScaler(copy=False)
    x = scaler.fit_transform(states.numpy()[part == TRAIN])
    train, held_out = (
        np.tile(y[part == p, None], len(RIDGE_PENALTIES)).astype(x.dtype) for p in (TRAIN, CHOOSE)
    )
    ridge = Ridge(RIDGE_PENALTIES * len(x), solver="cholesky", copy_X=False).fit(x, train)
    predicted = ridge.predict(scaler.transform(states.numpy()[part == CHOOSE]))
    return float(r2_score(held_out, predicted, multioutput="raw_values").max())


def train_probe(states: Tensor, y: np.ndarray, part: np.ndarray, seed: int) -> nn.Module:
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
