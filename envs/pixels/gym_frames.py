"""From any observation to the agent's frame."""

import colorsys
import math
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box
from PIL import Image

from envs.gym.spaces import Spaces
from envs.pixels.interface import FRAME_SHAPE


class Part(NamedTuple):
    shape: tuple[int, ...]
    dtype: str

    @property
    def is_picture(self) -> bool:
        return len(self.shape) == 3

    @property
    def num_bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


class FrameFormat:
    """One picture with bounds makes a frame of FRAME_SHAPE, and numbers alone stay as they are.

    Anything else is the bytes of its `parts`, laid end to end: each picture at 64 x 64, and then the numbers.
    A picture without bounds stays floats, which V scales by the collected data.
    """

    def __init__(self, spaces: Spaces, has_opacity: bool = False) -> None:
        pictures = list(zip(spaces.observations.picture_shapes, spaces.picture_ranges or (), strict=False))
        self._channels = 3 if has_opacity else None
        self.ranges = [bounds for _, bounds in pictures]
        self.num_values = 0 if pictures and spaces.old_rules else spaces.observations.num_values
        self.parts = [
            Part(FRAME_SHAPE, "uint8") if bounds else Part((*FRAME_SHAPE[:2], 1 if shape[2] == 1 else 3), "float32")
            for shape, bounds in pictures
        ]
        if pictures and self.num_values:
            self.parts.append(Part((self.num_values,), "float32"))
        if self.parts == [Part(FRAME_SHAPE, "uint8")]:
            self.parts = []

    def encode(self, values: np.ndarray, pictures: Sequence[np.ndarray]) -> np.ndarray:
        if not self.parts:
            return resized(self.first_rgb(pictures)) if self.ranges else values
        pairs = zip(pictures, self.ranges, strict=True)
        arrays = [resized(to_rgb(picture, bounds)) if bounds else _resized_floats(picture) for picture, bounds in pairs]
        return np.concatenate([array.ravel().view(np.uint8) for array in (*arrays, values)])

    def first_rgb(self, pictures: Sequence[np.ndarray]) -> np.ndarray:
        picture = pictures[0][..., : self._channels]
        return to_rgb(picture, self.ranges[0] or (picture.min(), picture.min() + (np.ptp(picture) or 1)))


def value_range(space: Box) -> list[float] | None:
    """The values that stand for black and white: the space's bounds, if it has any."""
    low, high = float(space.low.min()), float(space.high.max())
    return [low, high] if 0 < high - low < 1e9 else None


def _resized_floats(picture: np.ndarray) -> np.ndarray:
    if picture.shape[-1] not in (1, 3):
        picture = picture @ _palette(picture.shape[-1])
    return np.stack([resized(plane) for plane in picture.astype(np.float32).transpose(2, 0, 1)], -1)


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
