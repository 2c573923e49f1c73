"""The page that explains an artifact: one file, with no scripts and nothing to fetch."""

import base64
import io
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from shear_lmeval.build.analyses import BINS, Points
from shear_lmeval.editing.artifact import Info

BLUE, ORANGE, GREY = "#0072b2", "#d55e00", "#8c8c8c"
SCORES = {"probe": "Probe score", "token": "Token confidence"}
CLASSES = {"wrong": ORANGE, "correct": BLUE}
# Each signal's name, and its AUC in the paper's Table 1.
SIGNALS = {
    "token": ("Token confidence", 0.563),
    "position": ("Step position", 0.577),
    "token_features": ("Token features", 0.716),
    "pca_5": ("Hidden state, PCA 5", 0.766),
    "pca_10": ("Hidden state, PCA 10", 0.853),
    "pca_50": ("Hidden state, PCA 50", 0.935),
    "linear": ("Hidden state, linear", 0.945),
    "mlp": ("Hidden state, MLP (the probe)", 0.983),
}
STYLE: Any = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 9,
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans"],
    "legend.frameon": False,
    "svg.hashsalt": "shear",
    "text.usetex": False,
}


def render(info: Info, points: Points) -> str:
    figures = info.figures
    names = list(points.scores)
    with matplotlib.rc_context(STYLE):
        charts = {
            "layers": _chart(_layers, figures["auc_by_layer"], info.layer),
            "problems": _chart(_problems, figures["auc_by_problems"]),
            "around": _chart(_around, figures["around_stability"]),
            "distributions": [_chart(_distribution, name, figures["distributions"][name]) for name in names],
            "variances": [_chart(_variances, name, points) for name in names],
            "maps": [_chart(draw, points) for draw in (_map_of_labels, _map_of_scores, _map_of_offsets)],
            "cosines": _chart(_cosines, figures["shift_cosines"]["counts"]),
        }
    source = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    template = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    return template.render(info=info, f=figures, charts=charts, signals=SIGNALS, scores=SCORES, points=points)


def _chart(draw: Any, *data: Any) -> str:
    figure, file = Figure((4.4, 3), layout="constrained"), io.BytesIO()
    draw(figure.subplots(), *data)
    figure.savefig(file, format="svg", dpi=160, metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(file.getvalue()).decode()


def _aucs(axes: Axes, x: Any, rows: list[dict[str, float]]) -> None:
    auc, low, high = ([row[key] for row in rows] for key in ("auc", "low", "high"))
    axes.plot(x, auc, "o-", color=BLUE, markersize=3)
    axes.fill_between(x, low, high, color=BLUE, alpha=0.15, lw=0)
    axes.axhline(0.5, color=GREY, linestyle=":")
    axes.set(ylabel="Held-out AUC", ylim=(None, 1))
    axes.locator_params("x", integer=True)


def _layers(axes: Axes, rows: list[dict[str, float]], layer: int) -> None:
    _aucs(axes, range(len(rows)), rows)
    axes.axvline(layer, color=ORANGE, label="The artifact's layer")
    axes.set_xlabel("Layer")
    axes.legend(loc="upper left")


def _problems(axes: Axes, rows: list[dict[str, float]]) -> None:
    _aucs(axes, [row["problems"] for row in rows], rows)
    axes.set_xlabel("Labelled problems")


def _around(axes: Axes, signals: dict[str, Any]) -> None:
    for (name, signal), colour in zip(signals.items(), (BLUE, GREY), strict=False):
        rows = [row for row in signal["by_offset"] if row["traces"] >= 3]
        x, mean, margin = (
            np.array([row[key] for row in rows], float) for key in ("offset", "mean", "margin")
        )
        axes.plot(x, mean, "o-", color=colour, markersize=3, label=SCORES[name])
        axes.fill_between(x, mean - margin, mean + margin, color=colour, alpha=0.15, lw=0)
    axes.axvline(0, color=GREY, linestyle=":")
    axes.set(xlabel="Steps after s*", ylabel="Mean", ylim=(0, 1))
    axes.legend()


def _distribution(axes: Axes, name: str, classes: dict[str, Any]) -> None:
    for label, colour in CLASSES.items():
        counts = np.array(classes[label]["counts"])
        legend = f"{label.title()} ({counts.sum():,})"
        edges = np.linspace(0, 1, BINS + 1)
        axes.stairs(counts / counts.sum(), edges, fill=True, color=colour, alpha=0.5, label=legend)
    axes.set(xlabel=SCORES[name], ylabel="Share of the class's steps")
    axes.legend()


def _dots(axes: Axes, x: np.ndarray, y: np.ndarray, **style: Any) -> Any:
    return axes.scatter(x, y, s=9, linewidths=0, alpha=0.8, rasterized=True, **style)


def _by_class(axes: Axes, x: np.ndarray, y: np.ndarray, correct: np.ndarray) -> None:
    for (label, colour), rows in zip(CLASSES.items(), (~correct, correct), strict=True):
        _dots(axes, x[rows], y[rows], color=colour, label=label.title())
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, markerscale=2)


def _variances(axes: Axes, name: str, points: Points) -> None:
    _by_class(axes, points.scores[name], points.variances[name], points.correct)
    axes.set(xlabel=SCORES[name], ylabel="Variance over the window", xlim=(-0.02, 1.02))


def _map_of_labels(axes: Axes, points: Points) -> None:
    _by_class(axes, points.places[:, 0], points.places[:, 1], points.correct)
    axes.set_axis_off()


def _map_of_scores(axes: Axes, points: Points) -> None:
    _shaded_map(axes, points, points.scores["probe"], SCORES["probe"], cmap="viridis", vmin=0)


def _map_of_offsets(axes: Axes, points: Points) -> None:
    _dots(axes, *points.places[np.isnan(points.from_stable)].T, color="#e4e4e4")
    _shaded_map(axes, points, points.from_stable, "Steps after s*", cmap="plasma", vmin=-5, vmax=5)


def _shaded_map(axes: Axes, points: Points, values: np.ndarray, label: str, **scale: Any) -> None:
    axes.figure.colorbar(_dots(axes, *points.places.T, c=values, **scale), label=label)
    axes.set_axis_off()


def _cosines(axes: Axes, counts: list[int]) -> None:
    axes.stairs(counts, np.linspace(-1, 1, BINS + 1), fill=True, color=BLUE)
    axes.axvline(0, color=GREY, linestyle=":")
    axes.set(xlabel="Cosine of a trace's shift with v", ylabel="Traces")
    axes.locator_params("y", integer=True)
