"""The seven hand-made rules that the PCT paper compares with, and one for boxes that are all alike.

Each gives every candidate a pair of costs, and takes the first legal candidate with the least.
"""

from collections.abc import Sequence

import numpy as np

from envs.compiled import inline, kernel
from envs.packing.episodes import Choice, Chooser
from envs.packing.geometry import (
    Box,
    Sides,
    cut_spaces,
    drop,
    fits_space,
    orient,
    space_volume,
    volume_under,
)
from envs.packing.limits import Limits, within_limits
from envs.packing.schemes import every_position, scramble, space_corners
from envs.packing.simulator import Bins, Contents, Offers
from envs.packing.stability import stands
from envs.packing.streams import Stream

HEURISTICS = ("random", "dbl", "hm", "onlinebph", "lsah", "br", "macs", "grid")
QUICK_HEURISTICS = ("grid", "dbl", "hm", "lsah", "onlinebph", "br")
_RANDOM, _DBL, _HM, _ONLINEBPH, _LSAH, _BR, _MACS, _GRID = range(8)
_MAX_SCAN = 1024  # floor cells; on a finer floor, rules that would try every position try the spaces' corners


def heuristic(name: str) -> Chooser:
    def choose(bins: Bins, offers: Offers, streams: Sequence[Stream]) -> Choice:
        placements, rule = np.zeros((len(offers.bin), 6), np.int64), HEURISTICS.index(name)
        limits, offers = bins.limits(offers), Offers(*offers)
        for n, b in enumerate(offers.bin):
            placements[n] = _choose(rule, bins.contents, offers, n, bins.stability, limits, streams[b].types)
        return Choice(placements, np.where(placements[:, 3] > 0, 0.0, -np.inf))

    return choose


@kernel
def _choose(
    rule: int, bins: Contents, offers: Offers, n: int, stability: tuple[int, float], limits: Limits, types: np.ndarray
) -> Box:
    b = offers.bin[n]
    size, (num_boxes, num_spaces, num_tiles) = bins.size[b], bins.counts[b]
    boxes, stacks = bins.boxes[b, :num_boxes], bins.stacks[b, :num_boxes]
    spaces, tiles = bins.spaces[b, :num_spaces], bins.tiles[b, :num_tiles]
    ways, change = orient(offers.size[n], offers.turns[n], size), np.empty((num_boxes, 3))
    mass = offers.density[n] * offers.size[n, 0] * offers.size[n, 1] * offers.size[n, 2]
    hull = 0, 0, 0, 0  # x1, y1, x2, y2 around all placed boxes
    if num_boxes:
        hull = boxes[:, 0].min(), boxes[:, 1].min(), boxes[:, 3].max(), boxes[:, 4].max()
    best, least, key = (0, 0, 0, 0, 0, 0), (np.inf, np.inf), scramble(offers.key[n])
    pattern = _best_pattern(size, ways) if rule == _GRID else ((1, 1, 1), 0, 0)
    for i, (x, y, k, space) in enumerate(_candidates(rule, size, spaces, ways)):
        box = drop(tiles, x, y, ways[k])
        if box[5] > size[2]:
            continue
        if rule == _RANDOM:
            cost = float(scramble(key + i)), 0.0
        elif rule == _DBL:  # deepest, bottom, left
            cost = x + y + 100.0 * box[2], 0.0
        elif rule == _HM:  # the least growth of the height map
            grown = float(ways[k][0]) * ways[k][1] * box[5] - volume_under(tiles, x, y, box[3], box[4])
            cost = x + y + 100 * grown, 0.0
        elif rule == _ONLINEBPH:  # the first space by (z, y, x)
            cost = float(spaces[space, 2]), float(y) * size[0] + x
        elif rule == _LSAH:
            cost = _surface_cost(hull if num_boxes else (x, y, x, y), box, spaces[space], size[2])
        elif rule == _BR:
            cost = -_space_worth(spaces, space, size[2], types), 0.0
        elif rule == _MACS:
            cost = -_accessible_volume(cut_spaces(spaces, box, size[2], 1), size[2]), 0.0
        else:  # layer by layer and row by row
            cost = 1.0 - _on_pattern(pattern, ways[k], x, y), (float(box[2]) * size[1] + y) * size[0] + x
        is_better = cost < least and within_limits(limits, n, b, boxes, box)
        if is_better and stands(*stability, boxes, stacks, box, mass, change):
            best, least = (x, y, box[2], *ways[k]), cost
    return best


@kernel
def _candidates(rule: int, size: np.ndarray, spaces: np.ndarray, ways: list[Sides]) -> list[tuple[int, int, int, int]]:
    """(x, y, orientation, space), the last only for the rules that judge spaces."""
    if rule in (_ONLINEBPH, _LSAH, _BR):
        return [
            (spaces[i, 0], spaces[i, 1], k, i)
            for i in range(len(spaces))
            for k, sides in enumerate(ways)
            if spaces[i, 0] + sides[0] <= size[0] and spaces[i, 1] + sides[1] <= size[1]
            if rule == _ONLINEBPH or fits_space(spaces, i, sides, size[2])
        ]
    scan = rule in (_RANDOM, _DBL, _HM) and float(size[0]) * size[1] <= _MAX_SCAN
    return [(x, y, k, -1) for x, y, k in (every_position(size, ways) if scan else space_corners(spaces, size[2], ways))]


@inline
def _surface_cost(hull: tuple[int, int, int, int], box: Box, space: np.ndarray, ceiling: int) -> tuple[float, float]:
    """LSAH: half the surface of a block around all footprints, as high as this box; then the least slack."""
    a, b = float(max(hull[2], box[3]) - min(hull[0], box[0])), float(max(hull[3], box[4]) - min(hull[1], box[1]))
    slack = min(space[3] - box[3], space[4] - box[4], ceiling - space[2] - (box[5] - box[2]))
    return a * b + (a + b) * box[5], float(slack)


@inline
def _space_worth(spaces: np.ndarray, i: int, ceiling: int, types: np.ndarray) -> float:
    """BR: a space's volume, plus the number of box types that fit it unturned, plus 10 if all do."""
    fitting = 0
    for j in range(len(types)):
        fitting += fits_space(spaces, i, (types[j, 0], types[j, 1], types[j, 2]), ceiling)
    return space_volume(spaces, i, ceiling) + fitting + 10 * (fitting == len(types))


@kernel
def _accessible_volume(spaces: np.ndarray, ceiling: int) -> float:
    """MACS: the area of the largest free rectangle, summed over all heights."""
    total, level = 0.0, 0
    while level < ceiling:
        largest, next_level = 0.0, ceiling
        for i in range(len(spaces)):
            if spaces[i, 2] <= level:
                largest = max(largest, float(spaces[i, 3] - spaces[i, 0]) * (spaces[i, 4] - spaces[i, 1]))
            else:
                next_level = min(next_level, spaces[i, 2])
        total, level = total + largest * (next_level - level), next_level
    return total


@kernel
def _best_pattern(size: np.ndarray, ways: list[Sides]) -> tuple[Sides, int, int]:
    """Grid: the layers that hold the most copies of a box, as (sides, axis, split).

    Up to `split` along that axis the boxes have these sides, and beyond it they are turned, as on a pallet.
    """
    best, most = ((1, 1, 1), 0, 0), 0.0
    for sides in ways:
        for axis in range(2):
            along, across = sides[axis], sides[1 - axis]
            for turned in range(min(size[axis] // across, 64) + 1):
                rows = (size[axis] - turned * across) // along
                layer = float(rows) * (size[1 - axis] // across) + float(turned) * (size[1 - axis] // along)
                if layer * (size[2] // sides[2]) > most:
                    best, most = (sides, axis, rows * along), layer * (size[2] // sides[2])
    return best


@kernel
def _on_pattern(pattern: tuple[Sides, int, int], sides: Sides, x: int, y: int) -> bool:
    (a, b, c), axis, split = pattern
    if (x, y)[axis] < split:
        return sides == (a, b, c) and x % a == 0 and y % b == 0
    return sides == (b, a, c) and (x - split * (1 - axis)) % b == 0 and (y - split * axis) % a == 0
