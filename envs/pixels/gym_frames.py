"""From any picture to the agent's frame."""

import colorsys
from functools import cache
from typing import Any

import numpy as np
from gymnasium import spaces
from PIL import Image

from envs.pixels.interface import FRAME_SHAPE


def value_range(space: spaces.Box) -> list[float]:
    """The values that stand for black and white: the space's bounds, or else 0 and 1."""
    low, high = float(space.low.min()), float(space.high.max())
    return [low, high] if 0 < high - low < 1e9 else [0.0, 1.0]


def to_rgb(picture: np.ndarray, black_and_white: Any) -> np.ndarray:  # [height, width, channels] -> uint8 [..., 3]
    """Channels other than one or three, such as stacked frames or a plane for each object, get a colour each."""
    black, white = black_and_white
    channels = picture.shape[-1]
    if (picture.dtype, black, white) != (np.uint8, 0, 255):
        picture = (picture.astype(np.float32) - black) * (255 / (white - black))
    if channels not in (1, 3):
        picture = picture @ _palette(channels)
    if picture.dtype != np.uint8:
        picture = picture.round().clip(0, 255).astype(np.uint8)
    return picture.repeat(3, -1) if channels == 1 else picture


@cache
def _palette(channels: int) -> np.ndarray:  # [channels, 3]
    """Hues round the circle, so dim that all channels together are at most white."""
    colours = np.array([colorsys.hsv_to_rgb(channel / channels, 1, 1) for channel in range(channels)], np.float32)
    return colours / colours.sum(0).max()


def resized(rgb: np.ndarray, shape: tuple[int, ...] = FRAME_SHAPE) -> np.ndarray:
    """By averaging, so that a small thing fades and never falls between two samples."""
    return np.array(Image.fromarray(rgb).resize((shape[1], shape[0]), Image.Resampling.BOX))
