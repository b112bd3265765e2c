"""The free room in one bin, kept in two forms whose rows are both (x1, y1, z, x2, y2).

Tiles are the height map: rectangles that cover the floor without overlap, each as high as what lies on it.
Spaces are the empty maximal spaces (EMS): the largest boxes that fit between the height map and the ceiling.
"""

import numpy as np

from envs.compiled import inline, kernel

Box = tuple[int, int, int, int, int, int]
Sides = tuple[int, int, int]

# Which of a box's sides lie along x, y and z. A set of allowed orientations is a mask with one bit for each.
ORIENTATIONS = np.array([(0, 1, 2), (1, 0, 2), (1, 2, 0), (2, 1, 0), (0, 2, 1), (2, 0, 1)])
STANDING_ON = (0b001100, 0b110000, 0b000011)  # the orientations in which side 0, 1 or 2 is vertical
UPRIGHT, ANY_WAY = STANDING_ON[2], sum(STANDING_ON)

MAX_SPACES = 512  # reached only by bins of many hundred boxes, where more would make the time per box quadratic


@kernel
def orient(size: np.ndarray, turns: int, bin_size: np.ndarray) -> list[Sides]:
    """The distinct allowed orientations that fit an empty bin."""
    found = [(0, 0, 0) for _ in range(0)]
    for turn in range(6):
        sides = size[ORIENTATIONS[turn, 0]], size[ORIENTATIONS[turn, 1]], size[ORIENTATIONS[turn, 2]]
        fits = sides[0] <= bin_size[0] and sides[1] <= bin_size[1] and sides[2] <= bin_size[2]
        if turns >> turn & 1 and fits and sides not in found:
            found.append(sides)
    return found


@inline
def overlap(low: int, high: int, other_low: int, other_high: int) -> int:
    """The length that two intervals share; if they are apart, minus the gap."""
    return min(high, other_high) - max(low, other_low)


@inline
def drop(tiles: np.ndarray, x: int, y: int, sides: Sides) -> Box:
    """Lower a box straight down at (x, y)."""
    x2, y2, z = x + sides[0], y + sides[1], 0
    for i in range(len(tiles)):
        under = (tiles[i, 0] < x2) & (x < tiles[i, 3]) & (tiles[i, 1] < y2) & (y < tiles[i, 4])
        z = max(z, tiles[i, 2] * under)
    return x, y, z, x2, y2, z + sides[2]


@inline
def volume_under(tiles: np.ndarray, x1: int, y1: int, x2: int, y2: int) -> float:
    """The height map's integral over a rectangle."""
    total = 0.0
    for i in range(len(tiles)):
        dx, dy = overlap(x1, x2, tiles[i, 0], tiles[i, 3]), overlap(y1, y2, tiles[i, 1], tiles[i, 4])
        total += float(max(dx, 0)) * max(dy, 0) * tiles[i, 2]
    return total


@inline
def _append(rows: np.ndarray, count: int, row: tuple[int, int, int, int, int], min_side: int) -> int:
    if min(row[3] - row[0], row[4] - row[1]) < min_side:
        return count
    rows[count, 0], rows[count, 1], rows[count, 2], rows[count, 3], rows[count, 4] = row
    return count + 1


@inline
def _row(rows: np.ndarray, i: int) -> tuple[int, int, int, int, int]:
    return rows[i, 0], rows[i, 1], rows[i, 2], rows[i, 3], rows[i, 4]


@kernel
def cover_tiles(tiles: np.ndarray, box: Box) -> np.ndarray:
    """The tiles once a box is placed."""
    left, front, _, right, back, top = box
    result = np.empty((4 * len(tiles) + 1, 5), np.int64)
    count = _append(result, 0, (left, front, top, right, back), 1)
    for i in range(len(tiles)):
        x1, y1, z, x2, y2 = _row(tiles, i)
        if overlap(x1, x2, left, right) <= 0 or overlap(y1, y2, front, back) <= 0:
            count = _append(result, count, (x1, y1, z, x2, y2), 1)
            continue
        low, high = max(x1, left), min(x2, right)
        for part in (
            (x1, y1, z, left, y2),
            (right, y1, z, x2, y2),
            (low, y1, z, high, front),
            (low, back, z, high, y2),
        ):
            count = _append(result, count, part, 1)
    return result[:count]


@kernel
def cut_spaces(spaces: np.ndarray, box: Box, ceiling: int, min_side: int) -> np.ndarray:
    """The spaces once a box is placed, less those with a side under `min_side`, and the smallest beyond MAX_SPACES."""
    left, front, _, right, back, top = box
    result, parts = np.empty((5 * len(spaces), 5), np.int64), np.empty((5 * len(spaces), 5), np.int64)
    count = num_parts = 0
    for i in range(len(spaces)):
        x1, y1, z, x2, y2 = _row(spaces, i)
        if overlap(x1, x2, left, right) <= 0 or overlap(y1, y2, front, back) <= 0 or top <= z:
            count = _append(result, count, (x1, y1, z, x2, y2), 1)
            continue
        for part in ((x1, y1, z, left, y2), (right, y1, z, x2, y2), (x1, y1, z, x2, front), (x1, back, z, x2, y2)):
            num_parts = _append(parts, num_parts, part, min_side)
        if ceiling - top >= min_side:
            num_parts = _append(parts, num_parts, (x1, y1, top, x2, y2), min_side)
    for i in range(num_parts):  # a space that was not cut is still maximal
        part = _row(parts, i)
        if not _within_any(part, result, 0, count) and not _within_any(part, parts, i + 1, num_parts):
            count = _append(result, count, part, 1)
    while count > MAX_SPACES:
        smallest = 0
        for i in range(count):
            if space_volume(result, i, ceiling) < space_volume(result, smallest, ceiling):
                smallest = i
        count -= 1
        _append(result, smallest, _row(result, count), 1)
    return result[:count]


@kernel
def space_volume(spaces: np.ndarray, i: int, ceiling: int) -> float:
    return float(spaces[i, 3] - spaces[i, 0]) * (spaces[i, 4] - spaces[i, 1]) * (ceiling - spaces[i, 2])


@inline
def _within_any(space: tuple[int, int, int, int, int], rows: np.ndarray, start: int, stop: int) -> bool:
    found = False
    for i in range(start, stop):
        x1, y1, z, x2, y2 = _row(rows, i)
        found |= (x1 <= space[0]) & (y1 <= space[1]) & (z <= space[2]) & (space[3] <= x2) & (space[4] <= y2)
    return found


@inline
def fits_space(spaces: np.ndarray, i: int, sides: Sides, ceiling: int) -> bool:
    x1, y1, z, x2, y2 = _row(spaces, i)
    return sides[0] <= x2 - x1 and sides[1] <= y2 - y1 and sides[2] <= ceiling - z


SNUGNESS_SIZE = 6


@inline
def snugness(tiles: np.ndarray, bin_size: np.ndarray, box: Box) -> tuple[float, float, float, float, float, float]:
    """How well a box sits, in six numbers of order 1.

    They are: the room lost under it; the share of its base that is carried; the share of its sides that is touched;
    the share of its top edge that is level with a neighbour or the ceiling; and its play along x and along y.
    """
    x1, y1, z1, x2, y2, z2 = box
    sx, sy, sz = float(x2 - x1), float(y2 - y1), float(z2 - z1)
    left, front, right, back = x1, y1, bin_size[0] - x2, bin_size[1] - y2
    touched = sz * (sy * (int(left == 0) + int(right == 0)) + sx * (int(front == 0) + int(back == 0)))
    lost = carried = level = 0.0
    for i in range(len(tiles)):
        z = tiles[i, 2]
        dx, dy = overlap(x1, x2, tiles[i, 0], tiles[i, 3]), overlap(y1, y2, tiles[i, 1], tiles[i, 4])
        if dx > 0 and dy > 0:
            lost += float(dx) * dy * (z1 - z)
            carried += float(dx) * dy * (z == z1)
        elif z > z1 and max(dx, dy) > 0:
            if min(dx, dy) == 0:
                touched += float(max(dx, dy)) * (min(z, z2) - z1)
                level += max(dx, dy) * (z == z2)
            if dy > 0:
                left, right = (min(left, -dx), right) if tiles[i, 0] < x1 else (left, min(right, -dx))
            else:
                front, back = (min(front, -dy), back) if tiles[i, 1] < y1 else (front, min(back, -dy))
    edge, room = 2 * (sx + sy), float(bin_size[0]) * bin_size[1] * bin_size[2]
    level = edge if z2 == bin_size[2] else level
    return (
        4 * np.sqrt(lost / room), carried / (sx * sy), touched / (edge * sz), level / edge,
        np.sqrt((left + right) / bin_size[0]), np.sqrt((front + back) / bin_size[1]),
    )  # fmt: skip
