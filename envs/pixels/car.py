"""CarRacing, twice: compiled for training, and gymnasium's own for final scores. Their rewards are equal."""

import math
from abc import abstractmethod
from typing import NamedTuple

import numpy as np

from envs.pixels.car_drawing import Canvas
from envs.pixels.chassis import new_car
from envs.pixels.driving import FRAME_SECONDS, drive
from envs.pixels.frames import without_dashboard
from envs.pixels.interface import FRAME_SHAPE, PICTURE_SHAPE, Game
from envs.pixels.stock_car import StockCar, start_tile
from envs.pixels.tracks import Track, make_track

_FRAME_COST, _LAP_REWARD, _FALL_REWARD = 0.1, 1000.0, -100.0


class Pose(NamedTuple):
    """The true state, for scripted drivers. At angle 0 the car points along y; left turns raise the angle."""

    x: float
    y: float
    angle: float
    speed: float


class Car(Game):
    """An action is (steer from -1 for left to 1, gas from 0 to 1, brake from 0 to 1)."""

    env_id = "carracing"
    track: Track
    tiles_visited: int

    @abstractmethod
    def pose(self) -> Pose: ...

    @abstractmethod
    def _place(self, seed: int, random_start: bool) -> None:
        """Put a new car on the track, and let one frame pass without an action."""

    @abstractmethod
    def _drive(self, action: list[float]) -> tuple[float, bool]:
        """One frame: (reward, terminated)."""

    def _begin(self, seed: int, random_start: bool, patience: int) -> None:
        self.track, self._patience, self._last_progress = make_track(seed), patience or math.inf, 0
        self._place(seed, random_start)

    def _advance(self, action: list[float], frames: int) -> tuple[float, bool, bool]:
        total = 0.0
        for _ in range(frames):
            before = self.tiles_visited
            reward, terminated = self._drive(action)
            total += reward
            self.steps += 1
            if terminated:
                return total, True, False
            if self.tiles_visited > before:
                self._last_progress = self.steps
            elif self.steps - self._last_progress >= self._patience:
                return total - _FRAME_COST * (self._limit - self.steps), False, True
        return total, False, False


class FastCar(Car):
    def __init__(self, action_repeat: int) -> None:
        super().__init__(action_repeat)
        self._canvas = Canvas(*FRAME_SHAPE[:2])

    def pose(self) -> Pose:
        x, y, angle, vx, vy = (self._hull[name].item() for name in ("origin_x", "origin_y", "angle", "vx", "vy"))
        return Pose(x, y, angle, math.hypot(vx, vy))

    def picture(self) -> np.ndarray:
        return self._draw(Canvas(*PICTURE_SHAPE[:2]))

    def _place(self, seed: int, random_start: bool) -> None:
        tiles = len(self.track.tiles)
        self._hull, self._wheels = new_car(*self.track.centre_line[start_tile(seed, tiles) if random_start else 0])
        self._visited = np.zeros(tiles, bool)
        self._world = self._hull, self._wheels, self.track.tiles, self.track.bounds, self._visited
        self.tiles_visited, self._score, self._paid = 0, 0.0, 0.0
        self._move([0.0, 0.0, 0.0])  # the tiles under the car are paid with the first action

    def _move(self, action: list[float]) -> bool:
        new_tiles, fell = drive(*self._world, *action)
        for _ in range(new_tiles):
            self._score += _LAP_REWARD / len(self._visited)
            self.tiles_visited += 1
        return fell

    def _drive(self, action: list[float]) -> tuple[float, bool]:
        if self._move(action):
            return _FALL_REWARD, True
        self._score -= _FRAME_COST
        reward, self._paid = self._score - self._paid, self._score  # a difference, to round as gymnasium does
        return reward, self.tiles_visited == len(self._visited)

    def _frame(self) -> np.ndarray:
        return self._draw(self._canvas)

    def _draw(self, canvas: Canvas) -> np.ndarray:
        seconds = (self.steps + 1) * FRAME_SECONDS
        return canvas.draw(self._hull, self._wheels, self.track.quads, self.track.colours, self._visited, seconds)


class ReferenceCar(Car):
    def __init__(self, action_repeat: int) -> None:
        super().__init__(action_repeat)
        self._env = StockCar()

    def pose(self) -> Pose:
        hull = self._env.car.hull
        return Pose(hull.position.x, hull.position.y, hull.angle, math.hypot(*hull.linearVelocity))

    def picture(self) -> np.ndarray:
        return without_dashboard(self._env.draw("rgb_array"), PICTURE_SHAPE)

    def _place(self, seed: int, random_start: bool) -> None:
        self._env.begin(seed, random_start)
        self.tiles_visited = self._env.tile_visited_count

    def _drive(self, action: list[float]) -> tuple[float, bool]:
        _, reward, terminated, _, _ = self._env.step(np.array(action))
        self.tiles_visited = self._env.tile_visited_count
        return reward, terminated

    def _frame(self) -> np.ndarray:
        return without_dashboard(self._env.draw("state_pixels"), FRAME_SHAPE)
