"""Scripted players. Each is made for one episode, after the reset, and called once for each step."""

import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, cast

import numpy as np

from common.errors import require
from envs.pixels.interface import Game

if TYPE_CHECKING:
    from envs.pixels.car import Car
    from envs.pixels.gym_game import GymGame

BASELINES = {"carracing": ("random", "sticky", "centre-line"), "doom": ("random", "sticky", "blind-sweep")}

_SWEEP_TICS = 70
_TOP_SPEED, _CORNERING, _BRAKING = 100.0, 130.0, 110.0  # the scripted driver's; the last two are accelerations
_TILE_LENGTH = 3.5


def make_baseline(name: str, game: Game, rng: np.random.Generator) -> Callable[[], np.ndarray]:
    """Actions are float32, in the game's own terms."""
    if game.env_id not in BASELINES:
        return cast("GymGame", game).baseline(name, rng)
    names = BASELINES[game.env_id]
    require(name in names, f"--env-id {game.env_id} has no policy {name}: choose from {', '.join(names)}")
    if name == "random":
        actions = _uniform(game, rng)
    elif name == "sticky":
        actions = _sticky_strafing(game, rng) if game.env_id == "doom" else _sticky_driving(cast("Car", game), rng)
    else:
        actions = _blind_sweep(game) if game.env_id == "doom" else _centre_line(cast("Car", game))
    return lambda: np.array(next(actions), np.float32)


def play_baseline(name: str, game: Game, rng: np.random.Generator) -> Iterator[float]:
    """The rewards of the episode that the game has just begun."""
    act, ended = make_baseline(name, game, rng), False
    while not ended:
        _, reward, terminated, truncated = game.step(act())
        ended = terminated or truncated
        yield reward


def _uniform(game: Game, rng: np.random.Generator) -> Iterator[list[float]]:
    lowest = [-1.0] if game.env_id == "doom" else [-1.0, 0.0, 0.0]
    while True:
        yield rng.uniform(lowest, 1.0).tolist()


def _sticky_strafing(game: Game, rng: np.random.Generator) -> Iterator[list[float]]:
    """The paper's collection policy: a new action, and a new period of 1 to 10, whenever the period divides the tic."""
    period = 1
    while True:
        for tic in range(game.steps, game.steps + game.action_repeat):  # so that holds last as long under any repeat
            if period == 1 or tic % period == 0:
                action, period = rng.uniform(-1, 1), int(rng.integers(1, 11))
        yield [action]


def _blind_sweep(game: Game) -> Iterator[list[float]]:
    """From the middle to one side, then from side to side."""
    while True:
        yield [1.0 if (game.steps + _SWEEP_TICS // 2) // _SWEEP_TICS % 2 else -1.0]


def _centre_line(car: "Car", pace: float = 1.0) -> Iterator[list[float]]:
    """Reads the true track and pose: aims at a point ahead, as fast as the coming bends allow."""
    heading, points = car.track.centre_line[:, 0], car.track.centre_line[:, 1:]
    turn = abs((np.roll(heading, -2) - np.roll(heading, 2) + np.pi) % (2 * np.pi) - np.pi)
    bend_speed_squared = _CORNERING * 4 * _TILE_LENGTH / np.maximum(turn, 1e-3)
    ahead, nearest = np.arange(20), int(np.argmin(np.hypot(*(points - car.pose()[:2]).T)))
    while True:
        x, y, angle, speed = car.pose()
        nearby = (nearest + ahead - 5) % len(points)  # another stretch of road may pass closer
        nearest = nearby[np.argmin(np.hypot(*(points[nearby] - (x, y)).T))]
        aim_x, aim_y = points[(nearest + 2 + int(speed / 25)) % len(points)]
        error = (math.atan2(x - aim_x, aim_y - y) - angle + math.pi) % (2 * math.pi) - math.pi
        room = bend_speed_squared[(nearest + ahead) % len(points)] + 2 * _BRAKING * _TILE_LENGTH * ahead
        wanted = pace * min(_TOP_SPEED, math.sqrt(room.min()))
        gas = max(0.1, 1 - 5 * abs(error)) if speed < wanted else 0.0
        yield [min(max(-0.6 * error, -1), 1), gas, min(max((speed - wanted) / 15, 0), 0.8)]


def _sticky_driving(car: "Car", rng: np.random.Generator) -> Iterator[list[float]]:
    """Random actions, each held for up to 20 frames, between spells of following the road.

    Blind driving soon shows only grass. This sees bends at speed, skids, the verge and the way back.
    """
    follower, blind_share = _centre_line(car, pace=rng.uniform(0.5, 1.1)), rng.uniform(0.1, 0.6)
    while True:
        until, blind = car.steps + rng.integers(1, 21), rng.random() < blind_share
        held = [rng.uniform(-1, 1) * rng.random(), rng.random(), rng.random() if rng.random() < 0.2 else 0.0]
        while car.steps < until:
            guided = next(follower)
            yield held if blind else guided
