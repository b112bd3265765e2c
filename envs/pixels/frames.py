"""From a game's own screen to the agent's frame. Importing this file loads neither game."""

from functools import cache, cached_property
from typing import Any

import numpy as np
from gymnasium.spaces import Box
from PIL import Image

from envs.gym.formats import ObservationFormat
from envs.gym.spaces import Spaces, any_array
from envs.pixels.interface import FRAME_SHAPE
from envs.pixels.shrinking import Shrinker

_SCREEN_SHAPE = {"carracing": (96, 96, 3), "doom": (120, 160, 3)}
_ACTION_BOUNDS = {"carracing": ([-1, 0, 0], [1, 1, 1]), "doom": ([-1], [1])}
_DOOM_VIEW_SHAPE = (100, 160)  # the rest is the status bar


def to_frame(env_id: str, screen: np.ndarray) -> np.ndarray:
    """[64, 64, 3], without the dashboard or the status bar. A frame stays as it is."""
    if screen.shape == FRAME_SHAPE:
        return screen
    if env_id == "doom":
        return _doom_shrinker()(screen[: _DOOM_VIEW_SHAPE[0]])
    return without_dashboard(screen, FRAME_SHAPE)


def without_dashboard(window: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """The car's dashboard is the lowest eighth."""
    view = Image.fromarray(window[: len(window) * 7 // 8])
    return np.array(view.resize((shape[1], shape[0]), Image.Resampling.BILINEAR))


@cache
def _doom_shrinker() -> Shrinker:
    return Shrinker(_DOOM_VIEW_SHAPE, FRAME_SHAPE[:2])


def game_spaces(env_id: str) -> Spaces:
    """An observation is the screen of CarRacing-v3 or of ViZDoom, or else a `Game`'s frame."""
    to_frame(env_id, np.zeros(_SCREEN_SHAPE[env_id], np.uint8))  # so that the first step does not wait for the compiler
    low, high = np.array(_ACTION_BOUNDS[env_id], np.float32)
    return _GameSpaces(any_array(_SCREEN_SHAPE[env_id], np.uint8), Box(low, high), rescale=False)


class _GameSpaces(Spaces):
    @cached_property
    def observations(self) -> ObservationFormat:
        return _ScreenOrFrame(self.observation_space)


class _ScreenOrFrame(ObservationFormat):
    _frames = ObservationFormat(any_array(FRAME_SHAPE, np.uint8))

    def encode(self, observation: Any, row: int | None = None) -> tuple[np.ndarray, list[np.ndarray]]:
        is_frame = np.shape(observation)[-3:] == FRAME_SHAPE
        return self._frames.encode(observation, row) if is_frame else super().encode(observation, row)
