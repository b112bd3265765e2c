"""Filling one bin with blocks of equal boxes, greedily: the moves and the rollouts of the search.

Each step takes the next empty maximal space, and puts into its corner the block that scores best. The score multiplies
the block's value, the share of its surface that touches something, and the share of the space that other boxes could
still fill (Araya, Guerrero and Nunez 2017, "VCS: a new heuristic function for selecting boxes").

A way is a kind of box in one orientation. A move is a row (way, nx, ny, nz, x, y, z): a block, and its low corner.
Shapes: K kinds, W ways, S boxes that were in the bin already.
"""

from typing import NamedTuple

import numpy as np

from envs.compiled import helper, threaded_kernel
from envs.packing.geometry import Box, Sides, cut_spaces, overlap
from envs.packing.limits import CAPACITY, FLOOR_ONLY, STOP, WEIGHT, box_at, permits, record, shared_area, support
from envs.packing.stability import stands

NEAREST_CORNER, LOWEST, LOWEST_IN_ROWS, BACK_TO_FRONT = range(4)  # which space is next
_MAX_WAYS = 400  # tried in one space, the most valuable first
_SHARES = 1024  # the sums of sides are tabulated for so many lengths at most

Rectangle = tuple[int, int, int, int]  # x1, y1, x2, y2


class Puzzle(NamedTuple):
    """A bin, and the boxes that may go into it."""

    size: np.ndarray  # [3]
    max_weight: float  # that may still be added
    ways: np.ndarray  # [W, 4] the kind and its sides, by falling value
    counts: np.ndarray  # [K]
    values: np.ndarray  # [K] the search maximises their sum
    masses: np.ndarray  # [K]
    labels: np.ndarray  # [K, 4] see limits.py
    has_limits: bool
    density: float  # the mean weight of a unit of volume
    min_side: int
    fillable: np.ndarray  # [3, _SHARES + 1] from `fillable_lengths`
    start_boxes: np.ndarray  # [S, 6]
    start_masses: np.ndarray  # [S]
    start_labels: np.ndarray  # [S, 4]


class Style(NamedTuple):
    """What the greedy rule prefers."""

    next_space: int
    support: float  # the least share of each box's base that is carried; above 0
    contact_power: float
    fill_power: float
    count_power: float  # against using up many small boxes
    reach: float  # a gap of up to this share of a box's side counts as contact


class _Load(NamedTuple):
    """A bin as it fills."""

    left: np.ndarray  # [K] boxes of each kind
    blocks: np.ndarray  # [rows, 6]
    boxes: np.ndarray  # [rows, 6] kept only if there are limits
    labels: np.ndarray  # [rows, 4]
    num_blocks: int
    num_boxes: int
    max_weight: float  # that may still be added


@threaded_kernel
def fillable_lengths(size: np.ndarray, ways: np.ndarray) -> np.ndarray:
    """For each axis and length, in coarse steps, the longest row of boxes that fits in it: a knapsack problem."""
    longest = np.zeros((3, _SHARES + 1), np.int64)
    for axis in range(3):
        step = size[axis] // _SHARES + 1
        is_sum = np.zeros(_SHARES + 1, np.bool_)
        is_sum[0] = True
        for way in range(len(ways)):
            side = max(ways[way, 1 + axis] // step, 1)
            if side <= _SHARES and not is_sum[side]:
                for length in range(side, _SHARES + 1):
                    is_sum[length] |= is_sum[length - side]
        for length in range(1, _SHARES + 1):
            longest[axis, length] = length * step if is_sum[length] else longest[axis, length - 1]
    return longest


@threaded_kernel
def roll_out(puzzle: Puzzle, style: Style, first_moves: np.ndarray, width: int) -> tuple[np.ndarray, float, np.ndarray]:
    """Go on greedily after `first_moves`. Returns all moves, their value, and the best `width` choices for the next."""
    num_start = len(puzzle.start_boxes)
    rows = num_start + puzzle.counts.sum()
    box_rows = rows if puzzle.has_limits else 0
    left, blocks, moves = puzzle.counts.copy(), np.empty((rows, 6), np.int64), np.empty((rows, 7), np.int64)
    load = _Load(left, blocks, np.empty((box_rows, 6), np.int64), np.empty((box_rows, 4)), 0, 0, puzzle.max_weight)
    spaces = np.array([[0, 0, 0, puzzle.size[0], puzzle.size[1]]])
    for i in range(num_start):
        box = box_at(puzzle.start_boxes, i)
        load = _with_block(load, box, (1, 1, 1), puzzle.start_labels[i], 0.0)
        spaces = cut_spaces(spaces, box, puzzle.size[2], puzzle.min_side)

    value, stop, num_moves = 0.0, np.inf, 0
    choices, next_choices = np.empty((width, 7), np.int64), np.empty((0, 7), np.int64)
    footings = np.empty((0, 4), np.int64)
    while True:
        move = first_moves[num_moves] if num_moves < len(first_moves) else choices[0]
        if num_moves >= len(first_moves):
            is_next = num_moves == len(first_moves)
            if is_next:
                footings = _footings(load, spaces, spaces[:0], footings)
            found, stop = _choose(puzzle, style, load, spaces, footings, stop, choices if is_next else choices[:1])
            if found == 0:
                return moves[:num_moves].copy(), value, next_choices
            if is_next:
                next_choices = choices[:found].copy()

        kind, counts = puzzle.ways[move[0], 0], (move[1], move[2], move[3])
        count, block = move[1] * move[2] * move[3], _block(puzzle, move)
        left[kind] -= count
        value += puzzle.values[kind] * count
        stop = puzzle.labels[kind, STOP]
        load = _with_block(load, block, counts, puzzle.labels[kind], puzzle.labels[kind, WEIGHT] * count)
        old_spaces, spaces = spaces, cut_spaces(spaces, block, puzzle.size[2], puzzle.min_side)
        if num_moves >= len(first_moves):
            footings = _footings(load, spaces, old_spaces, footings)
        for column in range(7):
            moves[num_moves, column] = move[column]
        num_moves += 1


@threaded_kernel
def carry_out(
    puzzle: Puzzle, moves: np.ndarray, stability: tuple[int, float], least_support: float
) -> tuple[np.ndarray, np.ndarray]:
    """The kinds [n] and the boxes [n, 6] of these moves, less those that the true rule of stability refuses."""
    num_start = len(puzzle.start_boxes)
    rows = num_start + puzzle.counts.sum()
    kinds, boxes = np.empty(rows, np.int64), np.empty((rows, 6), np.int64)
    stacks, change = np.zeros((rows, 3)), np.empty((rows, 3))
    for n in range(num_start):
        box = box_at(puzzle.start_boxes, n)
        is_standing = stands(*stability, boxes[:n], stacks[:n], box, puzzle.start_masses[n], change[:n])
        _stack(boxes, stacks, n, box, puzzle.start_masses[n], change[: n if is_standing else 0])

    n = num_start
    for move in moves:
        kind, counts, block = puzzle.ways[move[0], 0], (move[1], move[2], move[3]), _block(puzzle, move)
        for i in range(move[1] * move[2] * move[3]):
            box = _box_of(block, counts, i)
            share = support(boxes[:n], box)
            is_carried = share > 0 and share >= least_support - 1e-9
            if is_carried and stands(*stability, boxes[:n], stacks[:n], box, puzzle.masses[kind], change[:n]):
                _stack(boxes, stacks, n, box, puzzle.masses[kind], change[:n])
                kinds[n] = kind
                n += 1
    return kinds[num_start:n], boxes[num_start:n]


@helper
def _stack(boxes: np.ndarray, stacks: np.ndarray, n: int, box: Box, mass: float, change: np.ndarray) -> None:
    _write(boxes, n, box)
    stacks[n, 0] = mass
    for i in range(len(change)):
        for column in range(3):
            stacks[i, column] += change[i, column]


@helper
def _write(rows: np.ndarray, i: int, row: tuple[int, ...]) -> None:
    for column in range(len(row)):
        rows[i, column] = row[column]


@helper
def _block(puzzle: Puzzle, move: np.ndarray) -> Box:
    way, x, y, z = puzzle.ways[move[0]], move[4], move[5], move[6]
    return x, y, z, x + move[1] * way[1], y + move[2] * way[2], z + move[3] * way[3]


@helper
def _box_of(block: Box, counts: Sides, i: int) -> Box:
    """A block's boxes are numbered layer by layer."""
    nx, ny, nz = counts
    sx, sy, sz = (block[3] - block[0]) // nx, (block[4] - block[1]) // ny, (block[5] - block[2]) // nz
    x, y, z = block[0] + i // ny % nx * sx, block[1] + i % ny * sy, block[2] + i // (nx * ny) * sz
    return x, y, z, x + sx, y + sy, z + sz


@helper
def _with_block(load: _Load, block: Box, counts: Sides, label: np.ndarray, weight: float) -> _Load:
    _write(load.blocks, load.num_blocks, block)
    n = load.num_boxes
    for i in range(counts[0] * counts[1] * counts[2] if len(load.boxes) else 0):
        box = _box_of(block, counts, i)
        record(load.boxes[:n], load.labels, box, label)
        _write(load.boxes, n, box)
        n += 1
    return _Load(load.left, load.blocks, load.boxes, load.labels, load.num_blocks + 1, n, load.max_weight - weight)


@helper
def _permits_block(load: _Load, block: Box, counts: Sides, label: np.ndarray) -> bool:
    count = counts[0] * counts[1] * counts[2]
    labels = load.labels[: load.num_boxes + count].copy()
    for i in range(count):
        n, box = load.num_boxes + i, _box_of(block, counts, i)
        if not permits(load.boxes[:n], labels, box, label):
            return False
        record(load.boxes[:n], labels, box, label)
        _write(load.boxes, n, box)  # past the rows in use
    return True


# ----------------------------------------------------------------------------------------------- choosing a space


@helper
def _footings(load: _Load, spaces: np.ndarray, old_spaces: np.ndarray, old_footings: np.ndarray) -> np.ndarray:
    """For each space the rectangle around what could carry a box there. It is empty if no block is known to fit."""
    footings, blocks, old = np.empty((len(spaces), 4), np.int64), load.blocks, 0
    new_level = blocks[load.num_blocks - 1, 5] if load.num_blocks else 0
    for i in range(len(spaces)):
        x1, y1, z, x2, y2 = space = _space_at(spaces, i)
        while old < len(old_spaces) and _space_at(old_spaces, old) != space:  # those that were not cut come first
            old += 1
        if old < len(old_spaces) and z != new_level:
            footing = old_footings[old, 0], old_footings[old, 1], old_footings[old, 2], old_footings[old, 3]
        elif z == 0:
            footing = x1, y1, x2, y2
        else:
            left, front, right, back = x2, y2, x1, y1
            for j in range(load.num_blocks):
                if blocks[j, 5] == z and shared_area(box_at(blocks, j), (x1, y1, z, x2, y2, z)) > 0:
                    left, front = min(left, blocks[j, 0]), min(front, blocks[j, 1])
                    right, back = max(right, blocks[j, 3]), max(back, blocks[j, 4])
            footing = max(left, x1), max(front, y1), min(right, x2), min(back, y2)
        _write(footings, i, footing)
    return footings


@helper
def _space_at(spaces: np.ndarray, i: int) -> tuple[int, int, int, int, int]:
    return spaces[i, 0], spaces[i, 1], spaces[i, 2], spaces[i, 3], spaces[i, 4]


@helper
def _next_space(style: Style, size: np.ndarray, spaces: np.ndarray, footings: np.ndarray) -> int:
    best, least = -1, (np.inf, 0.0, 0.0, 0.0)
    for i in range(len(spaces)):
        x1, y1, x2, y2 = footings[i, 0], footings[i, 1], footings[i, 2], footings[i, 3]
        if x1 >= x2:
            continue
        z, area = float(spaces[i, 2]), float(x2 - x1) * (y2 - y1)
        from_end, from_side = float(min(x1, size[0] - x2)), float(min(y1, size[1] - y2))
        if style.next_space == NEAREST_CORNER:
            cost = from_end + from_side + z, -area * (size[2] - z), 0.0, 0.0
        elif style.next_space == LOWEST:
            cost = z, from_end + from_side, -area, 0.0
        elif style.next_space == LOWEST_IN_ROWS:
            cost = z, float(x1), float(y1), -area
        else:
            cost = float(x1), z, from_side, -area
        if cost < least:
            best, least = i, cost
    return best


@helper
def _choose(
    puzzle: Puzzle, style: Style, load: _Load, spaces: np.ndarray, footings: np.ndarray, stop: float, out: np.ndarray
) -> tuple[int, float]:
    """Fill `out` with the best moves in the next space that has any. Returns their number, and the stop being loaded.

    A stop's boxes are loaded only when none of a later stop has a place.
    """
    latest = _latest_stop(puzzle, load.left, stop)
    while latest >= 0:
        if latest != stop:
            stop, renewed = latest, _footings(load, spaces, spaces[:0], footings)
            for i in range(len(spaces)):
                _write(footings, i, (renewed[i, 0], renewed[i, 1], renewed[i, 2], renewed[i, 3]))
        i = _next_space(style, puzzle.size, spaces, footings)
        if i < 0:
            latest = _latest_stop(puzzle, load.left, min(stop - 1, 1e300))
            continue
        x1, y1, z, x2, y2 = _space_at(spaces, i)
        footing = footings[i, 0], footings[i, 1], footings[i, 2], footings[i, 3]
        found = _best_moves(puzzle, style, load, (x1, y1, z, x2, y2, puzzle.size[2]), footing, stop, out)
        if found:
            return found, stop
        footings[i, 2] = footings[i, 0]
    return 0, stop


@helper
def _latest_stop(puzzle: Puzzle, left: np.ndarray, at_most: float) -> float:
    latest, labels = -1.0, puzzle.labels
    for kind in range(len(left)):
        if left[kind] > 0 and latest < labels[kind, STOP] <= at_most:
            latest = labels[kind, STOP]
            if latest == at_most:
                break
    return latest


# ----------------------------------------------------------------------------------------------- choosing a block


@helper
def _best_moves(
    puzzle: Puzzle, style: Style, load: _Load, space: Box, footing: Rectangle, stop: float, out: np.ndarray
) -> int:
    """Scores are logarithms. Every term but the value is at most 0, which rules most blocks out at once."""
    ways, labels, left = puzzle.ways, puzzle.labels, load.left
    room = space[3] - space[0], space[4] - space[1], space[5] - space[2]
    ground = footing[2] - footing[0], footing[3] - footing[1]
    tops, neighbours = _surroundings(load, space)
    scores, found, tried = np.full(len(out), -np.inf), 0, 0
    terms = np.empty((3, 64))
    for way in range(len(ways)):
        kind, sides = ways[way, 0], (ways[way, 1], ways[way, 2], ways[way, 3])
        if left[kind] == 0 or sides[0] > room[0] or sides[1] > room[1] or sides[2] > room[2]:
            continue
        if labels[kind, STOP] != stop or (labels[kind, FLOOR_ONLY] and space[2] > 0):
            continue
        weight, capacity = labels[kind, WEIGHT], labels[kind, CAPACITY]
        most = int(min(left[kind], load.max_weight / weight)) if weight else left[kind]
        layers = 1 if labels[kind, FLOOR_ONLY] or capacity < weight else int(min(most, 1 + capacity / (weight or 1e-9)))
        most_x = min(most, room[0] // sides[0], int(ground[0] / sides[0] + 1.000001 - style.support))
        most_y = min(most, room[1] // sides[1], int(ground[1] / sides[1] + 1.000001 - style.support))
        limits = most_x, most_y, min(layers, room[2] // sides[2])
        if min(limits) <= 0:
            continue
        tried += 1
        if tried > _MAX_WAYS and found:
            break
        worth = np.log(puzzle.values[kind]) + 3.0 * labels[kind, FLOOR_ONLY]
        if worth + np.log(min(most, limits[0] * limits[1] * limits[2])) <= scores[-1]:
            continue

        for axis in range(3):
            for i in range(min(limits[axis], 64)):
                count = _nth_count(limits[axis], i)
                extent = room[axis] if axis == 2 or style.support < 1 else ground[axis % 2]
                share = _fillable_share(puzzle, axis, extent, count * sides[axis])
                terms[axis, i] = (1 - style.count_power) * np.log(count) + style.fill_power * np.log(share)
        for k in range(min(limits[2], 64)):
            nz = _nth_count(limits[2], k)
            spare = max(capacity - (nz - 1) * weight, 0.0) / (puzzle.density * sides[0] * sides[1])  # as a height
            term = terms[2, k] + (3 * np.log(min((nz * sides[2] + spare) / room[2], 1.0)) if capacity < np.inf else 0)
            for j in range(min(limits[1], 64)):
                for i in range(min(limits[0], 64)):
                    score = worth + term + terms[1, j] + terms[0, i]
                    counts = _nth_count(limits[0], i), _nth_count(limits[1], j), nz
                    if score <= scores[-1] or counts[0] * counts[1] * nz > most:
                        continue
                    block = _position(style, puzzle.size, space, footing, tops, sides, counts)
                    if block[0] < 0:
                        continue
                    score += style.contact_power * np.log(_contact(style, puzzle.size, neighbours, block))
                    if score <= scores[-1]:
                        continue
                    if not puzzle.has_limits or _permits_block(load, block, counts, labels[kind]):
                        _insert(scores, out, score, (way, counts[0], counts[1], nz, block[0], block[1], block[2]))
                        found = min(found + 1, len(out))
    return found


@helper
def _nth_count(most: int, i: int) -> int:
    """At most 64 counts are tried along an axis, from the most down to 1."""
    return most - i if most <= 64 else most - (most - 1) * i // 63


@helper
def _fillable_share(puzzle: Puzzle, axis: int, extent: int, length: int) -> float:
    rest = puzzle.fillable[axis, max(extent - length, 0) // (puzzle.size[axis] // _SHARES + 1)]
    return min((length + rest) / extent, 1.0)


@helper
def _insert(scores: np.ndarray, moves: np.ndarray, score: float, move: tuple[int, ...]) -> None:
    i = len(scores) - 1
    while i > 0 and scores[i - 1] < score:
        scores[i] = scores[i - 1]
        for column in range(7):
            moves[i, column] = moves[i - 1, column]
        i -= 1
    scores[i] = score
    _write(moves, i, move)


@helper
def _surroundings(load: _Load, space: Box) -> tuple[list[Box], list[Box]]:
    """The blocks that form the space's floor, and all that reach that floor or higher near the space."""
    tops, neighbours = [space for _ in range(0)], [space for _ in range(0)]
    margin_x, margin_y = (space[3] - space[0]) // 8, (space[4] - space[1]) // 8
    around = space[0] - margin_x - 1, space[1] - margin_y - 1, 0, space[3] + margin_x + 1, space[4] + margin_y + 1, 0
    for i in range(load.num_blocks):
        block = box_at(load.blocks, i)
        if block[5] >= space[2] and shared_area(block, around) > 0:
            neighbours.append(block)
            if block[5] == space[2] and shared_area(block, space) > 0:
                tops.append(block)
    return tops, neighbours


@helper
def _position(
    style: Style, size: np.ndarray, space: Box, footing: Rectangle, tops: list[Box], sides: Sides, counts: Sides
) -> Box:
    """In the space's corner if the block is carried there, or else in a corner of the footing. Else x is -1."""
    length, width, z = counts[0] * sides[0], counts[1] * sides[1], space[2]
    is_far_x = style.next_space <= LOWEST and size[0] - footing[2] < footing[0]
    is_far_y = style.next_space != LOWEST_IN_ROWS and size[1] - footing[3] < footing[1]
    for attempt in range(5):
        x1, y1, x2, y2 = footing if attempt else (space[0], space[1], space[3], space[4])
        x = x2 - length if is_far_x != (attempt > 2) else x1
        y = y2 - width if is_far_y != (attempt == 2 or attempt == 4) else y1
        x, y = max(space[0], min(x, space[3] - length)), max(space[1], min(y, space[4] - width))
        block = x, y, z, x + length, y + width, z + counts[2] * sides[2]
        if z == 0 or _is_carried(style, tops, block, counts):
            return block
    return -1, 0, 0, 0, 0, 0


@helper
def _is_carried(style: Style, tops: list[Box], block: Box, counts: Sides) -> bool:
    share = _share_on(tops, block)
    if share == 1 or share < style.support:
        return share == 1
    for i in range(counts[0] * counts[1]):  # noqa: SIM110 (numba has no generator expressions)
        if _share_on(tops, _box_of(block, counts, i)) < style.support:
            return False
    return True


@helper
def _share_on(tops: list[Box], box: Box) -> float:
    area = 0.0
    for top in tops:
        area += shared_area(top, box)
    return area / shared_area(box, box)


@helper
def _contact(style: Style, size: np.ndarray, neighbours: list[Box], block: Box) -> float:
    """The share of a block's surface that is at or near a wall or a block, or on top is level with a block."""
    x1, y1, z1, x2, y2, z2 = block
    sx, sy, sz = float(x2 - x1), float(y2 - y1), float(z2 - z1)
    reach_x, reach_y = style.reach * sx, style.reach * sy
    ends = int(x1 <= reach_x) + int(size[0] - x2 <= reach_x)
    flanks = int(y1 <= reach_y) + int(size[1] - y2 <= reach_y)
    touched, level = sz * (sy * ends + sx * flanks) + sx * sy * (z1 == 0), 0.0
    for other in neighbours:
        dx, dy = overlap(x1, x2, other[0], other[3]), overlap(y1, y2, other[1], other[4])
        if dx > 0 and dy > 0:
            touched += float(dx) * dy * (other[5] == z1)
        elif (dy > 0 and -dx <= reach_x) or (dx > 0 and -dy <= reach_y):
            touched += float(max(dx, dy)) * max(overlap(z1, z2, other[2], other[5]), 0)
            level += max(dx, dy) * (other[5] == z2)
    top = 1.0 if size[2] - z2 <= style.reach * sz else min(level / (sx + sy), 1.0)
    return min((touched + top * sx * sy) / (2 * (sx * sy + sy * sz + sz * sx)), 1.0)
