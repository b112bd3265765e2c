"""CarRacing's view without the dashboard, painted row by row at twice the wanted size and then halved.

A pixel of the canvas is one uint32, with red in its lowest byte. A view is the affine map from the world to the canvas,
as (column per x, column per y, column at 0, row per x, row per y, row at 0), with pixel centres at whole numbers.
"""

from typing import Any

import numpy as np

from envs.compiled import inline, kernel
from envs.pixels.chassis import rotated
from envs.pixels.driving import FIELD
from envs.pixels.touching import WHEEL_OUTLINE

_DIMMING = 2  # pygame's smooth scaling rounds down, once along each axis
_LAWN = FIELD / 20  # the side of a light square of grass
_QUAD_REACH = 20.0  # no quad has a corner this far from its first
_HULL_PARTS = 0.02 * np.array([  # convex quads: front wing, nose, three for the body, rear wing
    [(-60, 110), (60, 110), (60, 130), (-60, 130)],
    [(-20, 20), (20, 20), (15, 120), (-15, 120)],
    [(-50, -10), (50, -10), (25, 20), (-25, 20)],
    [(-50, -40), (50, -40), (50, -10), (-50, -10)],
    [(-20, -90), (20, -90), (50, -40), (-50, -40)],
    [(-50, -120), (50, -120), (50, -90), (-50, -90)],
])  # fmt: skip


class Canvas:
    """Work space for pictures of one size."""

    def __init__(self, height: int, width: int) -> None:
        self._shape = (height, width, 3)
        self._pixels = np.empty((2 * height + 2, 2 * width + 2), np.uint32)  # with a margin for the filter

    def draw(
        self,
        hull: np.ndarray,
        wheels: np.ndarray,
        quads: np.ndarray,
        colours: np.ndarray,
        visited: np.ndarray,
        t: float,
    ) -> np.ndarray:
        """The scene `t` seconds into an episode."""
        picture = np.empty(self._shape, np.uint8)
        _draw(picture, self._pixels, hull, wheels, quads, colours, visited, t)
        return picture


@inline
def _colour(red: int, green: int, blue: int) -> Any:
    return np.uint32(max(red - _DIMMING, 0) | max(green - _DIMMING, 0) << 8 | max(blue - _DIMMING, 0) << 16)


@inline
def _project(view: Any, x: float, y: float) -> tuple[float, float]:
    return view[0] * x + view[1] * y + view[2], view[3] * x + view[4] * y + view[5]


@inline
def _quad(view: Any, corners: np.ndarray) -> Any:
    return (
        _project(view, corners[0, 0], corners[0, 1]),
        _project(view, corners[1, 0], corners[1, 1]),
        _project(view, corners[2, 0], corners[2, 1]),
        _project(view, corners[3, 0], corners[3, 1]),
    )


@inline
def _square(view: Any, x: float, y: float, side: float) -> Any:
    far_x, far_y = x + side, y + side
    return _project(view, x, y), _project(view, far_x, y), _project(view, far_x, far_y), _project(view, x, far_y)


@inline
def _view_from(view: Any, body: Any, x: float, y: float) -> Any:
    """The view for points in the axes of a body that stands at (x, y)."""
    column, row = _project(view, x, y)
    across, down = rotated(body, view[0], -view[1]), rotated(body, view[3], -view[4])
    return across[0], -across[1], column, down[0], -down[1], row


@inline
def _clamp(value: float, size: int) -> int:
    """The first pixel at or after a coordinate."""
    return int(np.ceil(min(max(value, 0.0), size)))


@kernel
def _fill(pixels: np.ndarray, edges: np.ndarray, quad: Any, colour: Any) -> None:
    """Paint the pixels whose centres lie in a convex quad. `edges` is [2, rows] of work space."""
    height, width = pixels.shape
    (x0, y0), (x1, y1), (x2, y2), (x3, y3) = quad
    top, bottom = _clamp(min(y0, y1, y2, y3), height), _clamp(max(y0, y1, y2, y3), height)
    if top == bottom or max(x0, x1, x2, x3) < 0 or min(x0, x1, x2, x3) > width:
        return
    for corner in range(4):
        (x, y), (to_x, to_y) = quad[corner], quad[(corner + 1) & 3]
        slope, side = (to_x - x) / (to_y - y), np.uint64(to_y > y)
        for row in range(np.uint64(_clamp(min(y, to_y), height)), np.uint64(_clamp(max(y, to_y), height))):
            edges[side, row] = _clamp(x + (row - y) * slope, width)
    for row in range(np.uint64(top), np.uint64(bottom)):  # unsigned, so that no index is checked for being negative
        a, b = np.uint64(edges[0, row]), np.uint64(edges[1, row])
        for column in range(min(a, b), max(a, b)):
            pixels[row, column] = colour


@kernel
def _paint_ground(pixels: np.ndarray, edges: np.ndarray, view: Any, x: float, y: float, reach: float) -> None:
    """Nothing farther than `reach` from (x, y) can be seen."""
    if max(abs(x), abs(y)) + reach < FIELD:
        pixels.ravel()[:] = _colour(102, 204, 102)
    else:
        pixels.ravel()[:] = 0
        _fill(pixels, edges, _square(view, -FIELD, -FIELD, 2 * FIELD), _colour(102, 204, 102))
    for i in range(-20, 20, 2):
        if abs((i + 0.5) * _LAWN - x) < reach + _LAWN / 2:
            for j in range(-20, 20, 2):
                if abs((j + 0.5) * _LAWN - y) < reach + _LAWN / 2:
                    _fill(pixels, edges, _square(view, i * _LAWN, j * _LAWN, _LAWN), _colour(102, 230, 102))


@kernel
def _halve(picture: np.ndarray, pixels: np.ndarray) -> None:
    """Bilinear reduction: weights 1, 3, 3, 1 along each axis."""
    channels, flat = pixels.view(np.uint8), picture.reshape(len(picture), -1)
    sums = np.empty(channels.shape[1], np.uint16)
    wide = sums.view(np.uint64)  # a pixel's channels side by side, so that one addition serves all three
    for row in range(len(picture)):
        a, b, c, d, out = (
            channels[2 * row],
            channels[2 * row + 1],
            channels[2 * row + 2],
            channels[2 * row + 3],
            flat[row],
        )
        for at in range(len(sums)):
            sums[at] = a[at] + 3 * (b[at] + c[at]) + d[at] + 4  # eight of these fours round the result
        for at in range(picture.shape[1]):
            total = wide[2 * at] + np.uint64(3) * (wide[2 * at + 1] + wide[2 * at + 2]) + wide[2 * at + 3]
            out[3 * at] = total >> np.uint64(6)
            out[3 * at + 1] = total >> np.uint64(22)
            out[3 * at + 2] = total >> np.uint64(38)


@kernel
def _draw(
    picture: np.ndarray,
    pixels: np.ndarray,
    hulls: np.ndarray,
    wheels: np.ndarray,
    quads: np.ndarray,
    colours: np.ndarray,
    visited: np.ndarray,
    t: float,
) -> None:
    """Gymnasium's window, cropped, is 1000 x 700, with the car at (500, 600) and pointing up."""
    hull, edges = hulls[0], np.empty((2, len(pixels)), np.int32)
    x, y, sin, cos = np.float64(hull.origin_x), np.float64(hull.origin_y), np.float64(hull.sin), np.float64(hull.cos)
    zoom = 0.6 * max(1 - t, 0) + 16.2 * min(t, 1)
    wide, tall = 2 * picture.shape[1] / 1000, 2 * picture.shape[0] / 700
    a, b, c, d = wide * zoom * cos, wide * zoom * sin, tall * zoom * sin, -tall * zoom * cos
    view = (a, b, 500 * wide + 0.5 - a * x - b * y, c, d, 600 * tall + 0.5 - c * x - d * y)
    middle_x, middle_y, reach = x - 250 / zoom * sin, y + 250 / zoom * cos, 625 / zoom
    _paint_ground(pixels, edges, view, middle_x, middle_y, reach)
    for index in range(len(quads)):
        if max(abs(quads[index, 0, 0] - middle_x), abs(quads[index, 0, 1] - middle_y)) < reach + _QUAD_REACH:
            colour = _colour(colours[index, 0], colours[index, 1], colours[index, 2])
            touched = index < len(visited) and visited[index]
            _fill(pixels, edges, _quad(view, quads[index]), _colour(102, 102, 102) if touched else colour)
    for wheel in wheels:
        _fill(pixels, edges, _quad(_view_from(view, wheel, wheel.x, wheel.y), WHEEL_OUTLINE), _colour(0, 0, 0))
    for part in _HULL_PARTS:
        _fill(pixels, edges, _quad(_view_from(view, hull, x, y), part), _colour(204, 0, 0))
    _halve(picture, pixels)
