"""The Passive T-Maze of Ni et al. 2023 (arXiv:2307.03864), with AMAGO's penalty: a test of long recall."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

from common.errors import require
from envs.trial_rows import MAX_TRIAL_STEPS

FORWARD, UP, BACK, DOWN = range(4)


class PassiveTMaze(gymnasium.Env):
    """The first observation says which way to turn at the end of the corridor. There is no step to spare.

    Observation: whether the agent is at the junction, and the cue on the first step (later the side that it is on).
    Reward: 1 for ending on the cued side, and -1 / corridor_length for any other action than FORWARD before that.
    """

    def __init__(self, corridor_length: int = 100) -> None:
        fits = isinstance(corridor_length, int) and 1 <= corridor_length < MAX_TRIAL_STEPS
        require(fits, f"--env-kwargs: corridor_length must be a whole number from 1 to {MAX_TRIAL_STEPS - 1:,}")
        self.observation_space = Box(-1, 1, (2,))
        self.action_space = Discrete(4)
        self._length = corridor_length
        self._max_episode_steps = corridor_length + 1  # as Gymnasium's TimeLimit declares it
        self._cue = self._x = self._y = self._time = 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._cue = 1 if self.np_random.random() < 0.5 else -1
        self._x = self._y = self._time = 0
        return np.array([0, self._cue], np.float32), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self._time += 1
        if action in (FORWARD, BACK):
            self._x = max(0, min(self._x + (1 if action == FORWARD else -1), self._length))
        elif self._x == self._length:
            self._y = 1 if action == UP else -1
        is_over = self._time > self._length
        success = self._y == self._cue
        reward = float(success) if is_over else -float(action != FORWARD) / self._length
        return np.array([self._x == self._length, self._y], np.float32), reward, is_over, False, {"success": success}

    def scripted_action(self) -> int:
        """It remembers the cue."""
        if self._x < self._length:
            return FORWARD
        return UP if self._cue == 1 else DOWN
