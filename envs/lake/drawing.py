"""Pictures of a trial, and of how success grows from attempt to attempt."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from common.files import replacing
from envs.lake.lakes import ATTEMPT, CRACK, HOLE, MET, SUCCESSES, LakeRules, Lakes, X, Y

_SIDE, _BAR, _MAX_FRAMES = 256, 24, 2000
_COLOURS = {0: "#e8f4fa", HOLE: "#b9cfdc", HOLE | MET: "#16324f", CRACK: "#8fb3c9", CRACK | MET: "#16324f"}


def picture(lakes: Lakes, index: int = 0) -> np.ndarray:
    """Holes are pale until the walker has met them; it sees neither kind."""
    size, walker = lakes.rules.lake_size, lakes.walkers[index]
    image, cell = Image.new("RGB", (_SIDE, _SIDE + _BAR), "white"), _SIDE / size
    pen = ImageDraw.Draw(image)

    def box(x: int, y: int, margin: float) -> tuple[float, float, float, float]:
        return (y + margin) * cell, _BAR + (x + margin) * cell, (y + 1 - margin) * cell, _BAR + (x + 1 - margin) * cell

    for (x, y), bits in np.ndenumerate(lakes.ice[index]):
        pen.rectangle(box(x, y, 0.03), "#4caf6e" if x + y == 2 * size - 2 else _COLOURS[int(bits)])
    pen.ellipse(box(walker[X], walker[Y], 0.22), "#e4572e")
    attempt = min(walker[ATTEMPT] + 1, lakes.rules.k_episodes)
    pen.text((4, 3), f"attempt {attempt} of {lakes.rules.k_episodes}, won {walker[SUCCESSES]}", "black", font_size=15)
    return np.asarray(image)


def video_frames(rules: LakeRules, seeds: np.ndarray, actions: np.ndarray) -> Iterator[np.ndarray]:
    """Play a trial again, with a picture for each of its first 2,000 steps."""
    lakes, only = Lakes(rules, 1), np.arange(1)
    lakes.reset(only, seeds)
    yield picture(lakes)
    for action in actions[:_MAX_FRAMES, None]:
        lakes.step(only, action)
        yield picture(lakes)


def plot_success(path: Path, results: Mapping[str, Mapping[str, Any]], measure: str = "success") -> None:
    """Each policy's success, or another `measure`, by attempt, with 95% intervals. The first stands out."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    for index, (name, result) in enumerate(results.items()):
        rate = np.array(result[f"{measure}_by_attempt"])
        margin = 1.96 * np.array(result[f"{measure}_by_attempt_sem"])
        attempts = np.arange(1, len(rate) + 1)
        axes.plot(
            attempts,
            rate,
            (".--" if len(rate) == 1 else "--") if index else "o-",
            label=f"{name} (return {result['score']:.2f})",
        )
        axes.fill_between(attempts, rate - margin, rate + margin, alpha=0.2)
    axes.set(xlabel="attempt", ylabel=measure, ylim=(0, 1.03) if measure == "success" else None)
    axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    with replacing(path) as scratch:
        figure.savefig(scratch, dpi=110, format="png")
