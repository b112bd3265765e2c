"""Pictures of packed bins, seen from above a corner, with a depth buffer so that any placing order draws correctly."""

import colorsys
import math
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from common.files import replacing

MAX_BINS, MAX_FRAMES = 12, 200  # drawn; with more boxes than frames, a frame adds several

_TOWARDS_EYE = np.array([0.62, 0.58, 0.53])
_RIGHT = np.array([-0.58, 0.62, 0.0]) / math.hypot(0.58, 0.62)
_DOWN = np.cross(_RIGHT, _TOWARDS_EYE) / np.linalg.norm(_TOWARDS_EYE)
_SCREEN = np.array([_DOWN, _RIGHT])
_CORNERS = np.indices((2, 2, 2)).reshape(3, -1).T
_SHADE = np.array([0.7, 0.85, 1.0])  # of the faces that look along x, y and z

Load = tuple[np.ndarray, np.ndarray]  # a bin's size [3] and its placements [n, 6]


def colour_of(placement: np.ndarray) -> tuple[float, float, float]:
    hue = zlib.crc32(np.sort(placement[3:]).tobytes()) / 2**32
    return colorsys.hsv_to_rgb(hue, 0.5, 0.98)


class Canvas:
    """One bin: its floor and far walls, and the boxes added so far. Equal boxes have equal colours."""

    def __init__(self, bin_size: np.ndarray, pixels: int = 420) -> None:
        outline = _CORNERS * bin_size @ _SCREEN.T
        self._scale = 0.94 * pixels / np.ptp(outline, axis=0).max()
        self._origin = pixels / 2 - self._scale * outline.mean(axis=0)
        self.image, self._depth = np.full((pixels, pixels, 3), 255, np.uint8), np.full((pixels, pixels), -np.inf)
        for axis in range(3):
            thin = np.eye(3)[axis] / self._scale
            self._draw(-thin, bin_size * (1 - np.eye(3)[axis]), (1.0, 1.0, 1.0), brightness=0.3)

    def add(self, placement: np.ndarray) -> None:
        self._draw(placement[:3], placement[:3] + placement[3:], colour_of(placement))

    def _draw(self, low: np.ndarray, high: np.ndarray, colour: tuple[float, ...], brightness: float = 1) -> None:
        low, high = low * self._scale, high * self._scale
        outline = np.where(_CORNERS, high, low) @ _SCREEN.T + self._origin
        start, stop = np.floor(outline.min(axis=0)).astype(int), np.ceil(outline.max(axis=0)).astype(int)
        window = np.s_[start[0] : stop[0], start[1] : stop[1]]
        rays = (np.moveaxis(np.mgrid[window], 0, -1) + 0.5 - self._origin) @ _SCREEN
        exits = (high - rays) / _TOWARDS_EYE
        depth = exits.min(axis=-1)
        seen = (depth >= ((low - rays) / _TOWARDS_EYE).max(axis=-1)) & (depth > self._depth[window])
        points = rays[seen] + depth[seen, None] * _TOWARDS_EYE
        on_edge = (np.minimum(points - low, high - points) < 0.9).sum(axis=-1) >= 2
        light = 1 - brightness * (1 - np.where(on_edge, 0.25, _SHADE[exits[seen].argmin(axis=-1)]))
        self.image[window][seen], self._depth[window][seen] = 255 * np.outer(light, colour), depth[seen]


def draw_bin(bin_size: np.ndarray, placements: np.ndarray) -> np.ndarray:
    canvas = Canvas(bin_size)
    for placement in placements:
        canvas.add(placement)
    return canvas.image


def save_picture(path: Path, loads: Sequence[Load]) -> None:
    """The first bins side by side, as PNG."""
    from PIL import Image

    images = [draw_bin(*load) for load in loads[:MAX_BINS]]
    columns = min(len(images), 4)
    images += [np.full_like(images[0], 255)] * (-len(images) % columns)
    sheet = np.vstack([np.hstack(images[start : start + columns]) for start in range(0, len(images), columns)])
    with replacing(path) as scratch:
        Image.fromarray(sheet).save(scratch, "PNG")


def video_frames(loads: Sequence[Load]) -> Iterator[np.ndarray]:
    """The first bins as they fill, each with a pause when it is full."""
    stride = math.ceil(sum(len(placements) for _, placements in loads[:MAX_BINS]) / MAX_FRAMES)
    for bin_size, placements in loads[:MAX_BINS]:
        canvas = Canvas(bin_size)
        for index, placement in enumerate(placements):
            if index % stride == 0:
                yield canvas.image.copy()
            canvas.add(placement)
        yield from [canvas.image] * 6
