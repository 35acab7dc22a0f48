"""Predicted against measured step times."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from step_scores import StepScore

_BAND = 1.1


def draw(scores: Sequence[StepScore], path: Path) -> None:
    figure = Figure(figsize=(11, 4), layout="constrained")
    panels = {
        "Transformers": [each for each in scores if each.case.kind == "transformer"],
        "Image models, training": [each for each in scores if each.case.kind == "image" and each.case.trains],
        "Image models, inference": [each for each in scores if each.case.kind == "image" and not each.case.trains],
    }
    for at, (title, chosen) in enumerate(panels.items(), 1):
        _panel(figure.add_subplot(1, len(panels), at), title, chosen)
    figure.axes[0].set_ylabel("Predicted step (ms)")
    figure.axes[0].legend(loc="upper left", frameon=False)
    figure.savefig(path, dpi=110)


def _panel(axes: Axes, title: str, scores: Sequence[StepScore]) -> None:
    measured_ms = [1e3 * each.case.seconds for each in scores]
    low, high = min(measured_ms) / 2, max(measured_ms) * 2
    axes.fill_between([low, high], [low / _BAND, high / _BAND], [low * _BAND, high * _BAND], color="0.85", label="±10%")
    for label, unseen in (("Model left out", False), ("GPU left out", True)):
        chosen = [each for each in scores if each.case.unseen_device == unseen]
        points = [1e3 * each.case.seconds for each in chosen], [1e3 * each.seconds for each in chosen]
        axes.scatter(*points, s=9, alpha=0.7, linewidths=0, label=label)
    axes.set(xscale="log", yscale="log", xlim=(low, high), ylim=(low, high), xlabel="Measured step (ms)")
    axes.set_title(f"{title} ({len(scores):,})")
