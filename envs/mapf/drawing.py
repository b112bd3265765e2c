"""Pictures of an episode: goals, each agent's SVO level, and its partner."""

import colorsys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

_SELFISH, _PROSOCIAL = np.array([255, 190, 60]), np.array([255, 255, 255])
_MAX_PICTURES, _MAX_PIXELS = 300, 2 * 10**8
_LEGEND = "Square: goal. Line: to the partner.\nNumber and fill: SVO, 0 selfish (amber) to 9 (white)."
_FOOTER = 50


class Scene(NamedTuple):
    """One world at one time."""

    positions: np.ndarray  # [N, 2]
    goals: np.ndarray  # [N, 2]
    level: np.ndarray  # [N] the mean SVO level
    partner: np.ndarray  # [N]


def draw_episode(walls: np.ndarray, scenes: Sequence[Scene]) -> Iterator[np.ndarray]:
    """A long episode is thinned out. The last picture is held for a moment."""
    size = int(np.clip(1024 // max(walls.shape), 1, 26))
    floor = np.where(walls[..., None], (70, 74, 82), (240, 240, 236)).astype(np.uint8).repeat(size, 0).repeat(size, 1)
    background = Image.new("RGB", (max(floor.shape[1], 320), floor.shape[0] + _FOOTER), "white")
    background.paste(Image.fromarray(floor))
    count = min(len(scenes), _MAX_PICTURES, _MAX_PIXELS // (background.width * background.height))
    for time in [*np.linspace(0, len(scenes) - 1, count).round().astype(int), *[len(scenes) - 1] * 6]:
        picture = background.copy()
        pen = ImageDraw.Draw(picture)
        _draw_agents(pen, scenes[time], size)
        pen.text((4, floor.shape[0] + 3), f"Step {time}\n{_LEGEND}", "black", ImageFont.load_default(12), spacing=2)
        yield np.asarray(picture)


def _draw_agents(pen: ImageDraw.ImageDraw, scene: Scene, size: int) -> None:
    hues = np.arange(len(scene.level)) * 0.618 % 1
    colours = [tuple(int(255 * x) for x in colorsys.hsv_to_rgb(hue, 0.85, 0.8)) for hue in hues]
    centres, goals = (((cells[:, ::-1] + 0.5) * size).tolist() for cells in (scene.positions, scene.goals))
    half, line, font = 0.45 * size, max(size // 8, 1), ImageFont.load_default(max(0.55 * size, 1))
    for (x, y), colour in zip(goals, colours, strict=True):
        pen.rectangle((x - half, y - half, x + half, y + half), outline=colour, width=max(line - 1, 1))
    for centre, partner, colour in zip(centres, scene.partner, colours, strict=True):
        pen.line((*centre, *centres[partner]), colour)
    for (x, y), level, colour in zip(centres, scene.level, colours, strict=True):
        fill = tuple((_SELFISH + (_PROSOCIAL - _SELFISH) * round(level) // 9).tolist())
        pen.ellipse((x - half, y - half, x + half, y + half), fill, colour, line)
        if size >= 14:
            pen.text((x, y), str(round(level)), "black", font, anchor="mm")
