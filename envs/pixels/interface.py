"""What all games have in common, and the sizes of the two that are built in."""

import math
from abc import ABC, abstractmethod
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from common.errors import UserError, require

ACTION_SIZE = {"carracing": 3, "doom": 1}
MAX_STEPS = {"carracing": 1000, "doom": 2100}  # the game's own frames, however often an action is repeated
FRAMES_PER_SECOND = {"carracing": 50, "doom": 35}
SCRIPTED = {"carracing": "centre-line", "doom": "blind-sweep"}  # the name of each one's scripted baseline
FRAME_SHAPE = (64, 64, 3)
PICTURE_SHAPE = (240, 320, 3)


class Game(ABC):
    """One episode at a time. Each depends on its seed, options and actions alone. Every frame is a new array."""

    env_id: str

    def __init__(self, action_repeat: int) -> None:
        require(action_repeat >= 1, f"--action-repeat must be at least 1, not {action_repeat}")
        self.action_repeat = action_repeat
        self.steps = 0  # the game's own frames so far in this episode
        self.number = 0  # among the copies that this process plays at once
        self._limit = 0
        self._playing = False

    @property
    def action_size(self) -> int:
        return ACTION_SIZE[self.env_id]

    def reset(
        self, seed: int, *, max_steps: int | None = None, random_start: bool = False, patience: int = 0
    ) -> np.ndarray:
        """Begin an episode and return its first frame. `max_steps` can only lower the car's or Doom's limit.

        The other two options are the car's. `random_start` puts it on a tile that the seed picks. A `patience` above 0
        truncates the episode after so many frames without a new tile, and charges the frames that were left.
        """
        require(seed >= 0, f"a game's seed must not be negative: {seed}")
        require(max_steps is None or max_steps >= 1, f"an episode needs at least 1 step, not {max_steps}")
        require(patience >= 0, f"the patience must be 0 (unlimited) or more, not {patience}")
        self._limit = self._step_limit(max_steps)
        self._begin(int(seed), random_start, patience)
        self.steps, self._playing = 0, True
        return self._frame()

    def step(self, action: ArrayLike) -> tuple[np.ndarray, float, bool, bool]:
        """Hold the action for `action_repeat` frames: (last frame, summed reward, terminated, truncated)."""
        if not self._playing:
            raise RuntimeError("no episode is under way: call reset first")
        numbers = np.asarray(action, np.float64).ravel().tolist()
        if len(numbers) != self.action_size or not math.isfinite(sum(numbers)):
            raise ValueError(f"an action in {self.env_id} is {self.action_size} finite number(s): {numbers}")
        reward, terminated, gave_up = self._advance(numbers, min(self.action_repeat, self._limit - self.steps))
        if not math.isfinite(reward):
            raise UserError(f"{self.env_id} gave the reward {reward} at frame {self.steps}: check the game's rewards")
        truncated = not terminated and (gave_up or self.steps == self._limit)
        self._playing = not (terminated or truncated)
        return self._frame(), reward, terminated, truncated

    @abstractmethod
    def picture(self) -> np.ndarray:
        """The present moment for a person to watch: uint8 of PICTURE_SHAPE."""

    def close(self) -> None:
        self._playing = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _step_limit(self, max_steps: int | None) -> int:
        return min(MAX_STEPS[self.env_id], max_steps or MAX_STEPS[self.env_id])

    @abstractmethod
    def _begin(self, seed: int, random_start: bool, patience: int) -> None:
        """Set up the episode."""

    @abstractmethod
    def _advance(self, action: list[float], frames: int) -> tuple[float, bool, bool]:
        """Play up to so many frames and count them in `steps`: (reward, terminated, cut short)."""

    @abstractmethod
    def _frame(self) -> np.ndarray:
        """The present moment for the agent: uint8 of FRAME_SHAPE."""
