"""Dark Key-To-Door of Laskin et al. 2022 (arXiv:2210.14215), as AMAGO plays it: find two unseen cells, and return."""

from itertools import product
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

from common.errors import require

Cell = tuple[int, int]

MOVES = (0, -1), (-1, 0), (0, 1), (1, 0), (0, 0)
_CLOCK_STEPS = 50  # the observation's clock shows 1 after so many steps of an attempt


class DarkKeyToDoor(gymnasium.Env):
    """A task is a start, a key and a door, each on a uniformly drawn cell. The agent sees neither the key nor the door.

    Observation: its position, whether it holds the key, and the time within the attempt.
    Reward: 1 for the first step that ends on the key, and 1 for a later one that ends on the door and the attempt.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012 (Gymnasium's own attribute)

    def __init__(self, size: int = 8, render_mode: str | None = None) -> None:
        require(isinstance(size, int) and 2 <= size <= 64, "--env-kwargs: size must be a whole number from 2 to 64")
        self.observation_space = Box(0, np.inf, (4,))
        self.action_space = Discrete(len(MOVES))
        self.render_mode = render_mode
        self._size = size
        self.reset_task()
        self.reset()

    def reset_task(self) -> None:
        cells = self.np_random.integers(self._size, size=(3, 2)).tolist()
        self.start, self.key, self.door = ((x, y) for x, y in cells)
        # Where the key and the door may still be, for all that the agent has seen. The script reads nothing else.
        self._candidates = [set(product(range(self._size), repeat=2)) for _ in ("key", "door")]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._position, self._has_key, self._time = self.start, False, 0
        return self._observation(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self._time += 1
        self._position = self._moved(action)
        found = self._position == (self.door if self._has_key else self.key)
        if found:
            self._candidates[self._has_key] = {self._position}
        else:
            self._candidates[self._has_key].discard(self._position)
        is_over = found and self._has_key
        self._has_key |= found
        return self._observation(), float(found), is_over, False, {}

    def scripted_action(self) -> int:
        """A searcher with a perfect memory: it heads for the nearest cell that may hold what it needs next."""
        candidates = self._candidates[self._has_key]

        def steps_left(action: int) -> int:
            x, y = self._moved(action)
            return min(abs(x - to_x) + abs(y - to_y) for to_x, to_y in candidates)

        return min(range(len(MOVES)), key=steps_left)

    def render(self) -> Any:
        """Cells that may hold what the agent needs next are dark. The key is yellow, the door green, the agent red."""
        picture = np.full((self._size, self._size, 3), 235, np.uint8)
        for cell in self._candidates[self._has_key]:
            picture[cell] = 40
        picture[self.door] = 76, 175, 110
        if not self._has_key:
            picture[self.key] = 240, 200, 60
        picture[self._position] = 228, 87, 46
        pixels = 256 // self._size
        return picture.repeat(pixels, 0).repeat(pixels, 1)

    def _moved(self, action: int) -> Cell:
        (x, y), (dx, dy), last = self._position, MOVES[action], self._size - 1
        return max(0, min(x + dx, last)), max(0, min(y + dy, last))

    def _observation(self) -> np.ndarray:
        x, y = self._position
        return np.array([x / self._size, y / self._size, self._has_key, self._time / _CLOCK_STEPS], np.float32)
