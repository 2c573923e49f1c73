import numpy as np
import pytest
import torch

from shear_lmeval.build.fit import fit
from shear_lmeval.build.labelled import TRAIN, Labelled, stability_index
from shear_lmeval.editing.control import confidence
from shear_lmeval.errors import ShearError
from tests import reference

WIDTH, LAYERS, PLANTED = 24, 6, 4


def planted(problems=300):
    """One layer holds whether a step is correct, and a shift at s*. Every layer holds which problem it is."""
    rng, generator = np.random.default_rng(0), torch.Generator().manual_seed(0)
    signal, direction = torch.linalg.qr(torch.randn(WIDTH, 2, generator=generator)).Q.T
    labels, states = [], []
    for _ in range(problems):
        steps = int(rng.integers(0, 16))
        trace = ((np.arange(steps) >= rng.integers(0, 24)) ^ (rng.random(steps) < 0.05)).tolist()
        h = torch.randn(LAYERS, steps, WIDTH, generator=generator)
        h += torch.randn(LAYERS, 1, WIDTH, generator=generator)
        h[PLANTED] += 5 * torch.tensor(trace).float()[:, None] * signal
        if (stable := stability_index(trace, 0.5)) is not None:
            h[PLANTED, stable] += 6 * direction
        labels.append(trace)
        states.append(h * 30 + 200)  # as far from standardised as real states are
    return labels, torch.cat(states, 1), direction


@pytest.mark.parametrize(
    ("labels", "theta", "expected"),
    [
        ("0011", 0.5, 2),
        ("0001", 0.5, None),  # the last step never qualifies
        ("11", 0.5, None),  # too short
        ("0111", 0.5, 1),  # step 0 would do, but is not itself correct
        ("1000110", 0.5, 4),
        ("110", 0.5, 0),
        ("11011", 0.8, 3),
        ("", 0.5, None),
    ],
)
def test_stability_index(labels, theta, expected):
    assert stability_index([label == "1" for label in labels], theta) == expected


def test_recovers_a_planted_layer_and_direction():
    labels, states, direction = planted()
    fitted = fit(Labelled(labels), states.__getitem__, LAYERS)
    assert fitted.fields["layer"] == PLANTED
    assert fitted.direction @ direction > 0.97
    assert fitted.direction.norm() == pytest.approx(1)
    assert fitted.figures["held_out_auc"] > 0.95
    assert 0.5 < fitted.figures["direction_consistency_left_out"] < fitted.figures["direction_consistency"]

    # The probe takes raw states, and the stored edit size is the mean over the steps below tau_low.
    c, low, high = (
        confidence(fitted.probe, states[PLANTED]),
        fitted.fields["tau_low"],
        fitted.fields["tau_high"],
    )
    assert (c < low).float().mean() == pytest.approx(0.25, abs=0.05)
    assert (c > high).float().mean() == pytest.approx(0.25, abs=0.05)
    traces = [trace.tolist() for trace in c.split([len(trace) for trace in labels])]
    alpha = torch.tensor([reference.alpha(t[: i + 1], low, high) for t in traces for i in range(len(t))])
    sizes = alpha.abs() / states[PLANTED].norm(dim=1)
    assert fitted.fields["edit_size"] == pytest.approx(sizes[c < low].mean().item(), rel=0.1)


@pytest.mark.parametrize("unit", ["steps", "traces"])
def test_shuffled_labels_give_chance(unit):
    """Shuffling whole traces leaves labels that a split by step would learn from the problem's identity."""
    labels, states, _ = planted(1500)
    rng = np.random.default_rng(1)
    if unit == "steps":
        pool = iter(rng.permutation([label for trace in labels for label in trace]).tolist())
        shuffled = [[next(pool) for _ in trace] for trace in labels]
    else:
        shuffled = [
            [bool(coin)] * len(t) for t, coin in zip(labels, rng.random(len(labels)) < 0.4, strict=True)
        ]
    assert fit(Labelled(shuffled), states.__getitem__, LAYERS).figures["held_out_auc"] == pytest.approx(
        0.5, abs=0.07
    )


def test_fits_what_the_ablations_need():
    """Token confidence is planted along a direction of its own."""
    labels, states, _ = planted(100)
    h, mixed = states[0], torch.eye(WIDTH)[5]
    token = torch.rand(len(h), generator=torch.Generator().manual_seed(1))
    h += 400 * token[:, None] * mixed
    confidences = [trace.tolist() for trace in token.split([len(trace) for trace in labels])]
    steps = Labelled(labels, confidences)
    fields, train = fit(steps, states.__getitem__, LAYERS, layer=0).fields, steps.part == TRAIN
    low, high = fields["token"].tau_low, fields["token"].tau_high
    assert [low, high] == pytest.approx(np.quantile(token.numpy()[train], [0.25, 0.75]))
    assert torch.tensor(fields["token"].direction) @ mixed == pytest.approx(1, abs=0.01)
    alpha = torch.tensor([reference.alpha(t[: i + 1], low, high) for t in confidences for i in range(len(t))])
    sizes = (alpha.abs() / h.norm(dim=1))[train & (token.numpy() < low)]
    assert fields["token"].edit_size == pytest.approx(sizes.mean().item(), rel=1e-4)
    assert fields["fixed_edit_size"] == pytest.approx((3 / h.norm(dim=1))[train].mean().item())
    assert Labelled(labels, [None, *confidences[1:]]).token is None


def test_a_given_layer_is_the_only_one_read():
    labels, states, _ = planted(100)
    assert fit(Labelled(labels), {2: states[2]}.__getitem__, LAYERS, layer=2).fields["layer"] == 2


def test_too_few_usable_traces_says_why():
    with pytest.raises(
        ShearError, match="of 12, 10 have 3 steps or more, 3 have a correct step and 1 settle"
    ):
        fit(Labelled([[False] * 4] * 9 + [[True] * 3, [True], [True]]), None, LAYERS)
