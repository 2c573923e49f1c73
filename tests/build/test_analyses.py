import json

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

from shear_lmeval.build import signals
from shear_lmeval.build.analyses import analyse
from shear_lmeval.build.fit import fit
from shear_lmeval.build.labelled import REPORT, Labelled
from shear_lmeval.editing.artifact import Artifact, Info
from tests.build.test_fit import LAYERS, PLANTED, planted


def analysed(labels, states, confidences=(None,)):
    """The figures, the artifact, the steps, and how many states each read took."""
    steps, reads = Labelled(labels, confidences), []

    def read(layer, keep=slice(None)):
        reads.append(len(states[layer][keep]))
        return states[layer][keep]

    fitted = fit(steps, states.__getitem__, LAYERS, PLANTED)
    info = Info(format=1, model="planted", anchor="first_token", **fitted.fields, figures=fitted.figures)
    artifact = Artifact(info, fitted.direction, fitted.probe)
    return analyse(steps, read, LAYERS, artifact)[0], artifact, steps, reads


def test_finds_what_was_planted(monkeypatch):
    monkeypatch.setattr(signals, "LAYER_STEPS", 200)
    (labels, states, _), rng = planted(), np.random.default_rng(0)
    figures, artifact, steps, reads = analysed(labels, states, [rng.random(len(t)).tolist() for t in labels])
    json.dumps(figures, allow_nan=False)

    by_signal = figures["auc_by_signal"]
    assert list(by_signal) == ["token", "token_features", "position", "pca_5", "pca_10", "linear", "mlp"]
    assert by_signal["token_features"]["dimensions"] == 10
    assert by_signal["token"]["low"] < 0.5 < by_signal["token"]["high"]
    assert min(by_signal[name]["auc"] for name in ("linear", "mlp")) > 0.95 > by_signal["position"]["auc"]
    assert by_signal["mlp"]["auc"] == pytest.approx(artifact.info.figures["held_out_auc"], abs=1e-4)
    assert [row["auc"] > 0.9 for row in figures["auc_by_layer"]] == [i == PLANTED for i in range(LAYERS)]
    assert max(reads[1:]) <= 2 * 202 < reads[0]
    assert [row["problems"] for row in figures["auc_by_problems"]] == [20, 50, 100, 200, 255]

    probe, token = (figures["around_stability"][name]["change"] for name in ("probe", "token"))
    assert probe["mean"] > 0.6
    assert abs(token["mean"]) < token["margin"]
    scores = figures["distributions"]["probe"]
    assert scores["wrong"]["mean"] < 0.2 < 0.8 < scores["correct"]["mean"]
    assert sum(scores["correct"]["counts"]) == steps.y[steps.part == REPORT].sum()
    [usual] = (row for row in figures["theta_sensitivity"] if row["theta"] == 0.5)
    assert (usual["valid"], usual["cosine"]) == (artifact.info.figures["valid_stability_indices"], 1)
    assert figures["shift_cosines"]["positive"] > 0.95

    h = states[PLANTED][steps.part == REPORT].double()
    probe, nudges = artifact.probe.double(), 1e-4 * torch.eye(h.shape[1])
    slopes = torch.cat([probe(h + nudge).sigmoid() - probe(h).sigmoid() for nudge in nudges], 1)
    cosines = slopes @ artifact.direction.double() / slopes.norm(dim=1)
    assert figures["gradient_cosine"] == pytest.approx(cosines.mean().item(), abs=2e-3)


def test_no_analysis_learns_a_problems_label_from_its_other_steps():
    (labels, states, _), rng = planted(400), np.random.default_rng(1)
    figures, *_ = analysed([[rng.random() < 0.4] * len(trace) for trace in labels], states)
    rows = [*figures["auc_by_signal"].values(), *figures["auc_by_layer"], *figures["auc_by_problems"]]
    assert np.mean([row["auc"] for row in rows]) == pytest.approx(0.5, abs=0.06)


def test_auc_and_its_interval_equal_a_plain_bootstrap_over_problems():
    rng = np.random.default_rng(0)
    problem = np.repeat(np.arange(30) * 3, 8)
    y = rng.random(240) < 0.3
    scores = (y * np.repeat(rng.normal(1, 2, 30), 8) + rng.normal(size=240)).round()  # with ties
    draws = (np.bincount(rng.integers(30, size=30), minlength=30).repeat(8) for _ in range(400))
    plain = np.quantile([roc_auc_score(y, scores, sample_weight=draw) for draw in draws], [0.025, 0.975])
    ours = signals.auc(scores, y, problem)
    assert ours["auc"] == pytest.approx(roc_auc_score(y, scores))
    assert [ours["low"], ours["high"]] == pytest.approx(plain, abs=0.025)
