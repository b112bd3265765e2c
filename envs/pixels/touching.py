"""Whether a wheel touches a road tile, by the distance algorithm of Gilbert, Johnson and Keerthi (1988).

A wheel that grazes a tile must get Box2D's verdict, so this too rounds as Box2D does (see chassis.py).
A pair is (tile corner, wheel corner), and its gap is the vector from the first to the second.
"""

from typing import Any

import numpy as np

from envs.compiled import inline, kernel
from envs.pixels.chassis import rotated

WHEEL_OUTLINE = np.array([(0.28, -0.54), (0.28, 0.54), (-0.28, 0.54), (-0.28, -0.54)], np.float32)

_ONE, _EPSILON = np.float32(1), np.finfo(np.float32).eps
_SKINS, _TOLERANCE = np.float32(0.02), np.float32(10) * _EPSILON  # each shape counts as 0.01 larger all round
_MAX_ROUNDS = 20


@inline
def _dot(a: Any, b: Any) -> Any:
    return a[0] * b[0] + a[1] * b[1]


@inline
def _cross(a: Any, b: Any) -> Any:
    return a[0] * b[1] - a[1] * b[0]


@inline
def _minus(a: Any, b: Any) -> Any:
    return a[0] - b[0], a[1] - b[1]


@kernel
def _ends(tile: np.ndarray, wheel: Any, pair: tuple[int, int]) -> Any:
    x, y = rotated(wheel, WHEEL_OUTLINE[pair[1], 0], WHEEL_OUTLINE[pair[1], 1])
    return (tile[pair[0], 0], tile[pair[0], 1]), (x + wheel.x, y + wheel.y)


@kernel
def _gap(tile: np.ndarray, wheel: Any, pair: tuple[int, int]) -> Any:
    on_tile, on_wheel = _ends(tile, wheel, pair)
    return _minus(on_wheel, on_tile)


@kernel
def _farthest(corners: np.ndarray, x: Any, y: Any) -> int:
    best = 0
    for index in range(1, 4):
        if corners[index, 0] * x + corners[index, 1] * y > corners[best, 0] * x + corners[best, 1] * y:
            best = index
    return best


@kernel
def _weights(a: Any, b: Any) -> Any:
    """Those of a and b, up to scale, in the point of their line that is nearest to the origin."""
    edge = _minus(b, a)
    return _dot(b, edge), -_dot(a, edge)


@kernel
def _nearest_of_triangle(a: Any, b: Any, c: Any) -> tuple[int, int]:
    """The ends of the side nearest to the origin, or one corner twice; (-1, -1) if the origin is inside."""
    ab, ac, bc, area = _weights(a, b), _weights(a, c), _weights(b, c), _cross(_minus(b, a), _minus(c, a))
    if ab[1] <= 0 and ac[1] <= 0:
        return 0, 0
    if min(ab) > 0 and area * _cross(a, b) <= 0:
        return 0, 1
    if min(ac) > 0 and area * _cross(c, a) <= 0:
        return 0, 2
    if ab[0] <= 0 and bc[1] <= 0:
        return 1, 1
    if ac[0] <= 0 and bc[0] <= 0:
        return 2, 2
    if min(bc) > 0 and area * _cross(b, c) <= 0:
        return 2, 1
    return -1, -1


@kernel
def _towards_origin(a: Any, b: Any) -> Any:
    if a == b:
        return -a[0], -a[1]
    x, y = _minus(b, a)
    return (-y, x) if _cross((x, y), a) < 0 else (y, -x)


@kernel
def _distance(tile: np.ndarray, wheel: Any, first: tuple[int, int], second: tuple[int, int]) -> Any:
    """Between the nearest points of the two sides, or corners, that these pairs span."""
    gap = _gap(tile, wheel, first)
    if first != second:
        u, v = _weights(gap, _gap(tile, wheel, second))
        u, v = u * (_ONE / (u + v)), v * (_ONE / (u + v))
        (a, b), (c, d) = _ends(tile, wheel, first), _ends(tile, wheel, second)
        gap = _minus((u * a[0] + v * c[0], u * a[1] + v * c[1]), (u * b[0] + v * d[0], u * b[1] + v * d[1]))
    return np.sqrt(_dot(gap, gap))


@kernel
def touches(tile: np.ndarray, wheel: Any) -> bool:
    """`tile` is [4, 2] float32 corners, and `wheel` a chassis.WHEEL."""
    first = second = (0, 0)  # the pairs whose gaps span the nearest side so far; equal for a corner
    tried = (first, first, first)
    for _ in range(_MAX_ROUNDS):
        a, b = _gap(tile, wheel, first), _gap(tile, wheel, second)
        x, y = _towards_origin(a, b)
        if x * x + y * y < _EPSILON * _EPSILON:
            break
        along_wheel = wheel.cos * x + wheel.sin * y, wheel.cos * y - wheel.sin * x
        new = _farthest(tile, -x, -y), _farthest(WHEEL_OUTLINE, along_wheel[0], along_wheel[1])
        if new in tried:
            break
        tried, c = (first, second, new), _gap(tile, wheel, new)
        if first == second:
            old_weight, new_weight = _weights(a, c)
            kept = (0, 0) if new_weight <= 0 else (2, 2) if old_weight <= 0 else (0, 2)
        else:
            kept = _nearest_of_triangle(a, b, c)
        if kept[0] < 0:
            return True
        first, second = tried[kept[0]], tried[kept[1]]
    return _distance(tile, wheel, first, second) - _SKINS < _TOLERANCE
