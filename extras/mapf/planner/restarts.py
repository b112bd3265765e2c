"""LaCAM with restarts, since its time has a heavy tail: now and then a few agents get into a knot that takes it seconds
to undo, and that a start with other random ties avoids.

One search goes on to its end, so the whole stays complete. It takes turns with short ones, which each begin anew.
"""

import numpy as np

from extras.mapf.planner.lacam import Lacam
from extras.mapf.planner.pibt import Floor


class RestartingLacam:
    """It is used like `Lacam`."""

    def __init__(self, floor: Floor, rng: np.random.Generator) -> None:
        self._floor, self._rng = floor, rng
        self._search = self._complete = Lacam(floor, rng)
        self._turn_length = 100 + 5 * int(floor.distances.max())  # enough for a crowd that meets no knot
        self._left = self._turn_length

    @property
    def is_solved(self) -> bool:
        return self._search.is_solved

    def plan(self) -> np.ndarray:
        return self._search.plan()

    def advance(self, iterations: int) -> bool:
        while iterations:
            if not self._left:
                self._next_turn()
            count = min(iterations, self._left)
            if self._search.advance(count):
                return True
            iterations, self._left = iterations - count, self._left - count
        return False

    def _next_turn(self) -> None:
        self._left = self._turn_length
        if self._search is self._complete:
            self._search = Lacam(self._floor, self._rng, max_nodes=self._turn_length + 1)
        else:
            self._search = self._complete
