"""Gymnasium's CarRacing-v3, changed only so that it draws when asked and can start anywhere on the track."""

import warnings
from typing import Any

import numpy as np

with warnings.catch_warnings():
    warnings.simplefilter("ignore", DeprecationWarning)  # Box2D warns while loading, and crashes if that raises
    from gymnasium.envs.box2d.car_racing import CarRacing


def start_tile(seed: int, tiles: int) -> int:
    """Where a random start puts the car. The track's own generator is left alone."""
    return int(np.random.default_rng([seed, tiles]).integers(tiles))


class StockCar(CarRacing):
    car: Any
    road: Any

    def begin(self, seed: int, random_start: bool = False) -> None:
        self._start_seed = seed if random_start else None
        self.reset(seed=seed)

    def draw(self, mode: str) -> np.ndarray:
        return super()._render(mode)

    def _render(self, mode: str) -> None:
        """`step` and `reset` call this for their observation, which takes nearly all of their time."""

    def _create_track(self) -> bool:
        closed = super()._create_track()
        if closed and self._start_seed is not None:
            first = start_tile(self._start_seed, len(self.track))
            self.track: list[Any] = self.track[first:] + self.track[:first]  # the car is put on the first point
            self.road[0].idx = -1  # no finish line: as from the usual start, a lap is every tile
        return closed
