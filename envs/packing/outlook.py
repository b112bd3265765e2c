"""The features of --outlook: how well a bin would take later boxes, once the current one lies at a leaf.

The height map is sampled on 10 x 10 cells. A footprint of 2 to 5 cells a side is tried at every position, both ways
round. Each of the ten footprints gives two features, as shares of the bin's height:

    headroom   above the lowest position at which half of the footprint is carried; 0 if there is none
    gap        the least mean gap under the footprint, at a position below the ceiling; 1 if there is none

A window is a rectangle of cells. Its columns are TOP (the greatest height), COUNT (of cells that high) and TOTAL (of
the heights). Windows at all positions grow together in flat rows, which the compiler vectorises.
"""

import numpy as np

from envs.compiled import helper, inline, kernel

__all__ = ["OUTLOOK_SIZE", "describe_outlook"]

OUTLOOK_SIZE = 20

_CELLS = 10  # along a side of the floor
_LONGEST = 5  # side of a footprint
_ROW = 16  # cells in a row of the flat map, with the wall that ends it
_CEILING = 1000  # heights are in thousandths
_TOP, _COUNT, _TOTAL = range(3)


@kernel
def describe_outlook(tiles: np.ndarray, bin_size: np.ndarray, placements: np.ndarray, features: np.ndarray) -> None:
    """Fill `features` [C, 20] for the placements [C, 6] in one bin: ten headrooms, and then the roots of ten gaps."""
    before = np.full(_ROW * (_CELLS + _LONGEST), _CEILING, np.int16)
    for x1, y1, z, x2, y2 in tiles:
        _cover(before, bin_size, x1, y1, x2, y2, z)
    cells = np.ones((3, len(before)), np.int16)  # the windows of one cell
    strips, windows = np.empty_like(cells), np.empty_like(cells)
    for leaf, (x, y, z, length, width, height) in enumerate(placements):
        heights = before.copy()
        _cover(heights, bin_size, x, y, x + length, y + width, z + height)
        for cell in range(len(heights)):
            cells[_TOP, cell] = cells[_TOTAL, cell] = heights[cell]
        _try_footprints(cells, strips, windows, features[leaf])


@helper
def _cover(heights: np.ndarray, bin_size: np.ndarray, x1: int, y1: int, x2: int, y2: int, z: int) -> None:
    """Raise the cells whose centres lie in this rectangle to z."""
    for i in range(_first_cell(x1, bin_size[0]), _first_cell(x2, bin_size[0])):
        for j in range(_first_cell(y1, bin_size[1]), _first_cell(y2, bin_size[1])):
            heights[i * _ROW + j] = _CEILING * z // bin_size[2]


@inline
def _first_cell(position: int, side: int) -> int:
    """The first cell whose centre is not before this position."""
    return (2 * _CELLS * position + side - 1) // (2 * side)


@helper
def _try_footprints(cells: np.ndarray, strips: np.ndarray, windows: np.ndarray, features: np.ndarray) -> None:
    headrooms, gaps = features[: OUTLOOK_SIZE // 2], features[OUTLOOK_SIZE // 2 :]
    headrooms[:], gaps[:] = 0, 1
    _clear(strips)
    for width in range(1, _LONGEST + 1):
        _grow(strips, cells, width - 1)
        _clear(windows)
        for length in range(1, _LONGEST + 1 if width > 1 else 0):
            _grow(windows, strips, (length - 1) * _ROW)
            if length > 1:
                short, long = min(length, width) - 2, max(length, width) - 2
                footprint = long * (long + 1) // 2 + short
                headroom, gap = _best_positions(windows, length * width)
                headrooms[footprint] = max(headrooms[footprint], headroom)
                gaps[footprint] = min(gaps[footprint], np.sqrt(gap))


@inline
def _clear(windows: np.ndarray) -> None:
    for column in range(3):  # assigning to a slice is many times slower
        for i in range(windows.shape[1]):
            windows[column, i] = 0


@inline
def _grow(windows: np.ndarray, parts: np.ndarray, offset: int) -> None:
    """Add to each window the part that begins `offset` cells further on. As one loop, this would not be vectorised."""
    shift, size = np.uint64(offset), np.uint64(windows.shape[1] - offset)  # unsigned, so no index can wrap around
    for i in range(size):
        top, part_top = windows[_TOP, i], parts[_TOP, i + shift]
        windows[_COUNT, i] = windows[_COUNT, i] * (top >= part_top) + parts[_COUNT, i + shift] * (part_top >= top)
    for i in range(size):
        windows[_TOP, i] = max(windows[_TOP, i], parts[_TOP, i + shift])
    for i in range(size):
        windows[_TOTAL, i] += parts[_TOTAL, i + shift]


@inline
def _best_positions(windows: np.ndarray, area: int) -> tuple[float, float]:
    lowest, least_gap = np.int16(_CEILING), np.int16(_CEILING * area)
    no_gap, half = least_gap, np.int16((area + 1) // 2)
    for i in range(_CELLS * _ROW):
        top = windows[_TOP, i]
        gap = np.int16(top * area - windows[_TOTAL, i])
        lowest = min(lowest, top if windows[_COUNT, i] >= half else np.int16(_CEILING))
        least_gap = min(least_gap, gap if top < _CEILING else no_gap)
    return 1 - lowest / _CEILING, least_gap / no_gap
