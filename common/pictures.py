"""Learning curves and GIFs, drawn without a display."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from common.files import replacing
from common.logs import learning_curve, plain_name, read_metrics

__all__ = ["save_curve", "save_gif"]


def save_curve(run_dir: Path, tag: str, title: str) -> None:
    """Draw one metric of a run against steps or generations, as curve.png in its folder."""
    from matplotlib.figure import Figure

    unit, points = learning_curve(read_metrics(run_dir), tag)
    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    if len(points):
        axes.plot(*points.T, ".", color="C0", alpha=0.25, markersize=3)
        means = np.array([part.mean(axis=0) for part in np.array_split(points, min(len(points), 50))])
        axes.plot(*means.T, color="C0")
    label_axes(axes, title, unit, plain_name(tag))
    with replacing(run_dir / "curve.png") as scratch:
        figure.savefig(scratch, dpi=110)


def label_axes(axes: Any, title: str, x_label: str, y_label: str) -> None:
    """Name a learning curve's axes. Large counts read 200k or 1.5M."""
    from matplotlib.ticker import EngFormatter, MaxNLocator

    axes.set_title(title, parse_math=False)
    axes.set_xlabel(x_label)
    axes.set_ylabel(y_label, parse_math=False)
    axes.grid(alpha=0.3)
    if x_label != "minutes":
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def save_gif(path: Path, frames: Iterable[np.ndarray], frames_per_second: float = 10) -> None:
    """Write [height, width, 3] uint8 frames as a looping GIF."""
    from PIL import Image

    first, *rest = map(Image.fromarray, frames)
    with replacing(path) as scratch:
        first.save(scratch, "GIF", save_all=True, append_images=rest, duration=1000 / frames_per_second, loop=0)
