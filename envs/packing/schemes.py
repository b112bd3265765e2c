"""The five leaf expansion schemes, which propose where a box might go (Zhao et al. 2022, section 3.1).

A proposal is (x, y, k): the box's low corner, and which of its orientations. It is not yet known to be legal.
"""

import numpy as np

from envs.compiled import inline, kernel
from envs.packing.geometry import Sides, fits_space

SCHEMES = ("ems", "ev", "cp", "ep", "fc")
EMS, EV, CP, EP, FC = range(5)

Proposal = tuple[int, int, int]
Point = tuple[int, int]


@kernel
def propose(scheme: int, bin_size: np.ndarray, boxes: np.ndarray, spaces: np.ndarray, ways: list[Sides]) -> np.ndarray:
    """Distinct proposals [P, 3] inside the walls, for a box with the orientations `ways`."""
    if scheme == EMS:
        return _distinct(space_corners(spaces, bin_size[2], ways))
    if scheme == EV:
        return _distinct(_event_points(bin_size, boxes, spaces, ways))
    if scheme == FC:
        return _distinct(every_position(bin_size, ways))
    found = [
        (x, y, k)
        for x, y, level in _level_points(scheme, bin_size, boxes)
        for k, (sx, sy, sz) in enumerate(ways)
        if x + sx <= bin_size[0] and y + sy <= bin_size[1] and level + sz <= bin_size[2]
    ]
    return _distinct(found)


@kernel
def space_corners(spaces: np.ndarray, ceiling: int, ways: list[Sides]) -> list[Proposal]:
    """EMS: flush with each corner of the floor of each space that is large enough."""
    found = []
    for i in range(len(spaces)):
        for k, sides in enumerate(ways):
            if fits_space(spaces, i, sides, ceiling):
                x1, y1, x2, y2 = spaces[i, 0], spaces[i, 1], spaces[i, 3] - sides[0], spaces[i, 4] - sides[1]
                for x, y in ((x1, y1), (x2, y1), (x1, y2), (x2, y2)):
                    found.append((x, y, k))
    return found


@kernel
def every_position(bin_size: np.ndarray, ways: list[Sides]) -> list[Proposal]:
    """FC: in the order x, y, orientation."""
    return [
        (x, y, k)
        for x in range(bin_size[0])
        for y in range(bin_size[1])
        for k, (sx, sy, _) in enumerate(ways)
        if x + sx <= bin_size[0] and y + sy <= bin_size[1]
    ]


@kernel
def _event_points(bin_size: np.ndarray, boxes: np.ndarray, spaces: np.ndarray, ways: list[Sides]) -> list[Proposal]:
    """EV: on the floor of a space, flush on each axis with an edge of a box that begins or ends on that level."""
    found = []
    for i in range(len(spaces)):
        for k, sides in enumerate(ways):
            ys = _events(bin_size, boxes, spaces[i], 1, sides[1])
            for x in _events(bin_size, boxes, spaces[i], 0, sides[0]):
                for y in ys:
                    found.append((x, y, k))
    return found


@kernel
def _events(bin_size: np.ndarray, boxes: np.ndarray, space: np.ndarray, axis: int, side: int) -> list[int]:
    level, found = space[2], [0, bin_size[axis] - side] if space[2] == 0 else [0 for _ in range(0)]
    for box in boxes:
        if box[5] == level:  # on top of it
            found.extend((box[axis], box[axis + 3] - side))
        if box[2] == level:  # beside it
            found.extend((box[axis + 3], box[axis] - side))
    return [low for i, low in enumerate(found) if space[axis] <= low <= space[axis + 3] - side and low not in found[:i]]


@kernel
def _level_points(scheme: int, bin_size: np.ndarray, boxes: np.ndarray) -> list[tuple[int, int, int]]:
    """CP and EP: on each level the points of a 2D rule, among the boxes that reach higher, that are new there."""
    order = _order_by(-boxes[:, 4], -boxes[:, 3]) if scheme == CP else _order_by(boxes[:, 1], boxes[:, 3])
    found, below, level = [(0, 0, 0) for _ in range(0)], [(0, 0) for _ in range(0)], 0
    while level < bin_size[2]:
        higher = [(boxes[i, 0], boxes[i, 1], boxes[i, 3], boxes[i, 4]) for i in order if boxes[i, 5] > level]
        points = _corner_points(higher) if scheme == CP else _extreme_points(higher)
        found.extend([(x, y, level) for x, y in points if (x, y) not in below])
        below, next_level = points, bin_size[2]
        for top in boxes[:, 5]:
            if level < top < next_level:
                next_level = top
        level = next_level
    return found


@kernel
def _order_by(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    order = np.arange(len(first))
    for i in range(len(order)):  # a stable insertion sort; numba's own sorts take long to compile
        j = i
        while j > 0 and (first[order[j - 1]], second[order[j - 1]]) > (first[i], second[i]):
            order[j], j = order[j - 1], j - 1
        order[j] = i
    return order


@kernel
def _corner_points(footprints: list[tuple[int, int, int, int]]) -> list[Point]:
    """The inner corners of the staircase around footprints that come by falling y2 (Martello et al. 2000)."""
    points, reach = [], 0
    for _, _, x2, y2 in footprints:
        if x2 > reach:
            points.append((reach, y2))
            reach = x2
    points.append((reach, 0))
    return points


@kernel
def _extreme_points(footprints: list[tuple[int, int, int, int]]) -> list[Point]:
    """Two corners of each footprint, slid towards the origin until they meet an earlier one (Crainic et al. 2008)."""
    points = [(0, 0) for _ in range(0 if footprints else 1)]
    for i, (x1, y1, x2, y2) in enumerate(footprints):
        points = [(x, y) for x, y in points if not (x1 <= x < x2 and y1 <= y < y2)]
        left = front = 0
        for _, _, other_x2, other_y2 in footprints[:i]:
            if other_x2 <= x1 and other_y2 > y2:
                left = max(left, other_x2)
            if other_y2 <= y1 and other_x2 > x2:
                front = max(front, other_y2)
        points.extend(((left, y2), (x2, front)))
    return points


@inline
def scramble(key: int) -> int:
    """SplitMix64's output function, as a non-negative number: a hash, and on a counter a random generator."""
    bits = np.uint64(key) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64((bits ^ (bits >> np.uint64(31))) >> np.uint64(2))  # type: ignore[return-value]


@kernel
def _distinct(proposals: list[Proposal]) -> np.ndarray:
    slots = 16
    while slots < 2 * len(proposals):
        slots *= 2
    table, rows, count = np.full(slots, -1, np.int32), np.empty((len(proposals), 3), np.int64), 0
    for x, y, k in proposals:
        slot = scramble((x * 1_000_003 + y) * 8 + k) & (slots - 1)
        while table[slot] >= 0 and (rows[table[slot], 0], rows[table[slot], 1], rows[table[slot], 2]) != (x, y, k):
            slot = (slot + 1) & (slots - 1)
        if table[slot] < 0:
            table[slot], rows[count, 0], rows[count, 1], rows[count, 2] = count, x, y, k
            count += 1
    return rows[:count]
