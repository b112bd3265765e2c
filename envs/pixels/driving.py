"""One frame of CarRacing: pedals, tyres, and the tiles under the wheels.

The tyre model is gymnasium's, in float64 and rounded in the same order, so that forces agree to the bit.
"""

from typing import Any

import numpy as np

from envs.compiled import kernel
from envs.pixels.chassis import move
from envs.pixels.touching import touches

FRAME_SECONDS = 0.02
FIELD = 2000 / 6  # half the side of the world

# Gymnasium gives these for a car 50 times the size.
_POWER, _ROLL_INERTIA, _ROAD_GRIP, _STIFFNESS = (value * 0.02 * 0.02 for value in (1e8, 4000, 1e6, 205_000))
_RADIUS = 27 * 0.02
_GRASS_GRIP = _ROAD_GRIP * 0.6
_WHEEL_REACH = 0.7  # more than half a wheel's diagonal, with the skins


@kernel
def _roll_on(wheel: Any, brake: float) -> None:
    """The engine adds power, not torque. A hard brake locks the wheel."""
    wheel.roll += FRAME_SECONDS * _POWER * wheel.gas / _ROLL_INERTIA / (abs(wheel.roll) + 5.0)
    if brake >= 0.9:
        wheel.roll = 0.0
    elif brake > 0:
        wheel.roll -= np.sign(wheel.roll) * min(15 * brake, abs(wheel.roll))


@kernel
def _grip(wheel: Any) -> None:
    """The ground opposes the tyre's slip, up to what the surface can hold."""
    sin, cos, vx, vy = np.float64(wheel.sin), np.float64(wheel.cos), np.float64(wheel.vx), np.float64(wheel.vy)
    ahead = (wheel.roll * _RADIUS - (cos * vy - sin * vx)) * _STIFFNESS
    aside = -(cos * vx + sin * vy) * _STIFFNESS
    force, limit = np.sqrt(ahead * ahead + aside * aside), _ROAD_GRIP if wheel.on_road else _GRASS_GRIP
    if force > limit:
        ahead, aside = ahead / force * limit, aside / force * limit
    wheel.roll -= FRAME_SECONDS * ahead * _RADIUS / _ROLL_INERTIA
    wheel.force_x, wheel.force_y = aside * cos - ahead * sin, aside * sin + ahead * cos


@kernel
def _feel_road(hull: Any, wheels: np.ndarray, tiles: np.ndarray, bounds: np.ndarray, visited: np.ndarray) -> int:
    """Note which wheels are on the road, and count the tiles that they touch for the first time."""
    new, reach = 0, 0.0
    for wheel in wheels:
        wheel.on_road = False
        reach = max(reach, abs(wheel.x - hull.x) + _WHEEL_REACH, abs(wheel.y - hull.y) + _WHEEL_REACH)
    for index in range(len(tiles)):
        left, low, right, high = bounds[index, 0], bounds[index, 1], bounds[index, 2], bounds[index, 3]
        if max(left - hull.x, hull.x - right, low - hull.y, hull.y - high) > reach:
            continue
        for wheel in wheels:
            near = max(left - wheel.x, wheel.x - right, low - wheel.y, wheel.y - high) <= _WHEEL_REACH
            if near and not (wheel.on_road and visited[index]) and touches(tiles[index], wheel):
                new += not visited[index]
                wheel.on_road = visited[index] = True
    return new


@kernel
def drive(
    hulls: np.ndarray,  # [1] chassis.HULL
    wheels: np.ndarray,  # [4] chassis.WHEEL
    tiles: np.ndarray,  # of the Track
    bounds: np.ndarray,  # of the Track
    visited: np.ndarray,  # [N] bool
    steer: float,
    gas: float,
    brake: float,
) -> tuple[int, bool]:
    """Advance one frame: (new tiles, whether the car has left the world)."""
    hull = hulls[0]
    for index, wheel in enumerate(wheels):
        front = index < 2
        if not front:
            wheel.gas += min(min(max(gas, 0.0), 1.0) - wheel.gas, 0.1)
        to_turn = (-steer if front else 0.0) - np.float64(wheel.angle - hull.angle)
        wheel.motor_speed = min(max(50.0 * to_turn, -3.0), 3.0)
        _roll_on(wheel, brake)
        _grip(wheel)
    new = _feel_road(hull, wheels, tiles, bounds, visited)  # before moving and after the tyres, so grip lags a frame
    move(hull, wheels)
    return new, max(abs(hull.origin_x), abs(hull.origin_y)) > FIELD
