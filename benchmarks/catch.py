"""Catch (Mnih et al. 2014) in pictures of Atari's size. It costs next to nothing to play, so it times the learner."""

from typing import Any

import gymnasium
import numpy as np

_CELLS = 12
_CELL_PIXELS = 7


class Catch(gymnasium.Env):
    """A ball falls straight down. Move the paddle under it for 1, or miss it for -1."""

    observation_space = gymnasium.spaces.Box(0, 255, (84, 84, 3), np.uint8)
    action_space = gymnasium.spaces.Discrete(3)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._ball, self._paddle = self.np_random.integers(_CELLS, size=2).tolist()
        self._height = 0
        return self._picture(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self._paddle = min(max(self._paddle + int(action) - 1, 0), _CELLS - 1)
        self._height += 1
        has_landed = self._height == _CELLS - 1
        reward = 1.0 if self._paddle == self._ball else -1.0
        return self._picture(), reward * has_landed, has_landed, False, {}

    def _picture(self) -> np.ndarray:
        cells = np.zeros((_CELLS, _CELLS, 3), np.uint8)
        cells[self._height, self._ball] = 255
        cells[-1, self._paddle] = 255
        return cells.repeat(_CELL_PIXELS, axis=0).repeat(_CELL_PIXELS, axis=1)
