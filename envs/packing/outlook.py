"""The features of --outlook: how well a bin would take later boxes, once the current one lies at a leaf.

The height map is sampled on 10 x 10 cells. A footprint of 2 to 5 cells a side is tried at every position, both ways
round. It stands where it is below the ceiling and is carried in its left, right, front and back halves, which hold
the middle row too. Each of the ten footprints gives three features between 0 and 1:

    headroom   above the lowest position at which it stands, as a share of the bin's height; 0 if there is none
    gap        the root of the least mean gap under it at such a position, likewise; 1 if there is none
    choice     the root of the number of such positions, over the 200 that two turns on all cells would give

A window is a rectangle of cells. Those of one size lie in a flat row, by their first cell, so the loops vectorise.
"""

import numpy as np

from envs.compiled import helper, inline, kernel

_FOOTPRINTS = 10
OUTLOOK_SIZE = 3 * _FOOTPRINTS

_CELLS = 10  # along a side of the floor
_LONGEST = 5  # side of a footprint
_ROW = 16  # cells in a row of the flat map, with the wall that ends it
_CEILING = 1000  # heights are in thousandths


@kernel
def describe_outlook(tiles: np.ndarray, bin_size: np.ndarray, placements: np.ndarray, features: np.ndarray) -> None:
    """Fill `features` [C, 30] for the placements [C, 6] in one bin."""
    before = np.full(_ROW * (_CELLS + _LONGEST), _CEILING, np.int16)
    for x1, y1, z, x2, y2 in tiles:
        _cover(before, bin_size, x1, y1, x2, y2, z)
    tops = np.zeros((_LONGEST + 1, _LONGEST + 1, len(before)), np.int16)  # [length, width, cell] the greatest height
    totals = np.zeros_like(tops)  # the sum of the heights
    for leaf, (x, y, z, length, width, height) in enumerate(placements):
        heights = before.copy()
        _cover(heights, bin_size, x, y, x + length, y + width, z + height)
        _measure_windows(heights, tops, totals)
        for long in range(2, _LONGEST + 1):
            for short in range(2, long + 1):
                lowest, gap, count = _try_footprint(tops, totals, long, short)
                lowest_turned, gap_turned, count_turned = _try_footprint(tops, totals, short, long)
                column = (long - 2) * (long - 1) // 2 + short - 2
                features[leaf, column] = 1 - min(lowest, lowest_turned) / _CEILING
                features[leaf, column + _FOOTPRINTS] = np.sqrt(min(gap, gap_turned) / (_CEILING * long * short))
                features[leaf, column + 2 * _FOOTPRINTS] = np.sqrt((count + count_turned) / (2 * _CELLS**2))


@helper
def _cover(heights: np.ndarray, bin_size: np.ndarray, x1: int, y1: int, x2: int, y2: int, z: int) -> None:
    """Set the cells whose centres lie in this rectangle to z."""
    for i in range(_first_cell(x1, bin_size[0]), _first_cell(x2, bin_size[0])):
        for j in range(_first_cell(y1, bin_size[1]), _first_cell(y2, bin_size[1])):
            heights[i * _ROW + j] = _CEILING * z // bin_size[2]


@inline
def _first_cell(position: int, side: int) -> int:
    """The first cell whose centre is not before this position."""
    return (2 * _CELLS * position + side - 1) // (2 * side)


@helper
def _measure_windows(heights: np.ndarray, tops: np.ndarray, totals: np.ndarray) -> None:
    """A window is a smaller one and a further part. Those with a side of 0 stay 0."""
    for width in range(1, _LONGEST + 1):
        _extend_top(tops[1, width], tops[1, width - 1], heights[width - 1 :])
        _extend_total(totals[1, width], totals[1, width - 1], heights[width - 1 :])
        for length in range(2, _LONGEST + 1):
            last_row = (length - 1) * _ROW
            _extend_top(tops[length, width], tops[length - 1, width], tops[1, width, last_row:])
            _extend_total(totals[length, width], totals[length - 1, width], totals[1, width, last_row:])


@inline
def _extend_top(top: np.ndarray, smaller: np.ndarray, part: np.ndarray) -> None:
    for cell in range(len(part)):
        top[cell] = max(smaller[cell], part[cell])


@inline
def _extend_total(total: np.ndarray, smaller: np.ndarray, part: np.ndarray) -> None:
    for cell in range(len(part)):
        total[cell] = smaller[cell] + part[cell]


@helper
def _try_footprint(tops: np.ndarray, totals: np.ndarray, length: int, width: int) -> tuple[int, int, int]:
    """Of the positions at which it stands: the lowest, the least room lost under it, and their number."""
    left, front = tops[(length + 1) // 2, width], tops[length, (width + 1) // 2]
    right, back = left[length // 2 * _ROW :], front[width // 2 :]
    top, total, area = tops[length, width], totals[length, width], length * width
    ceiling, all_room = np.int16(_CEILING), np.int16(_CEILING * area)
    lowest, least_lost, count = ceiling, all_room, np.int16(0)
    for cell in range(_CELLS * _ROW):
        stands = (top[cell] < ceiling) & (left[cell] == right[cell]) & (front[cell] == back[cell])
        lost = np.int16(top[cell] * area - total[cell])
        lowest = min(lowest, top[cell] if stands else ceiling)
        least_lost = min(least_lost, lost if stands else all_room)
        count = np.int16(count + stands)
    return int(lowest), int(least_lost), int(count)
