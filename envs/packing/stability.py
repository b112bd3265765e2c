"""Whether a box stands, and what it does to the boxes beneath it.

A box's stack is its own mass plus the loads handed down to it, kept as (mass, x moment, y moment) about the box's
centre. The stack's centre of mass must lie strictly inside the hull of the box's contacts, shrunk by a tenth. A box
rests only on earlier ones, so one pass from the newest to the oldest carries a new load down to the floor.
"""

import numpy as np

from envs.compiled import inline, kernel
from envs.packing.geometry import Box, overlap

STABILITY_RULES = ("none", "conserving", "original", "support")
NONE, CONSERVING, ORIGINAL, SUPPORT = range(4)

_SHRINK = 0.9
_TIE = 1e-9  # of a box's size: nearer to an edge than this is on it, whatever the rounding

Stack = tuple[float, float, float]
Point = tuple[float, float]


@kernel
def stands(
    rule: int, min_support: float, boxes: np.ndarray, stacks: np.ndarray, box: Box, mass: float, change: np.ndarray
) -> bool:
    """Test a box at its landing height. If it stands, `change` [n, 3] is what it adds to the n earlier stacks."""
    change[:] = 0.0
    if rule == NONE or box[2] == 0:
        return True
    if rule == SUPPORT:
        contacts = _contacts(boxes, len(boxes), box)
        carried = sum([(x2 - x1) * (y2 - y1) for _, x1, y1, x2, y2 in contacts])
        return carried >= (min_support - _TIE) * (box[3] - box[0]) * (box[4] - box[1])
    if not _hand_down(rule, boxes, len(boxes), box, (0.0, 0.0, 0.0), (mass, 0.0, 0.0), change):
        return False
    for i in range(len(boxes) - 1, -1, -1):
        if boxes[i, 2] > 0 and (change[i, 0] != 0 or change[i, 1] != 0 or change[i, 2] != 0):
            old = stacks[i, 0], stacks[i, 1], stacks[i, 2]
            new = old[0] + change[i, 0], old[1] + change[i, 1], old[2] + change[i, 2]
            loaded = boxes[i, 0], boxes[i, 1], boxes[i, 2], boxes[i, 3], boxes[i, 4], boxes[i, 5]
            if not _hand_down(rule, boxes, i, loaded, old, new, change):
                return False
    return True


Contact = tuple[int, float, float, float, float]  # the support, and x1, y1, x2, y2 from the carried box's centre


@inline
def _contacts(boxes: np.ndarray, count: int, box: Box) -> list[Contact]:
    x1, y1, z, x2, y2, _ = box
    x, y = (x1 + x2) / 2, (y1 + y2) / 2
    return [
        (i, max(x1, boxes[i, 0]) - x, max(y1, boxes[i, 1]) - y, min(x2, boxes[i, 3]) - x, min(y2, boxes[i, 4]) - y)
        for i in range(count)
        if boxes[i, 5] == z and overlap(x1, x2, boxes[i, 0], boxes[i, 3]) > 0
        if overlap(y1, y2, boxes[i, 1], boxes[i, 4]) > 0
    ]


@kernel
def _hand_down(rule: int, boxes: np.ndarray, count: int, box: Box, old: Stack, new: Stack, change: np.ndarray) -> bool:
    """If the new stack is balanced, add to each support's change its share of that, less its share of the old."""
    contacts, tie = _contacts(boxes, count, box), _TIE * max(box[3] - box[0], box[4] - box[1])
    if not _balanced(contacts, (new[1] / new[0], new[2] / new[0]), tie):
        return False
    for sign, (mass, moment_x, moment_y) in ((1.0, new), (-1.0, old)):
        if mass != 0:
            shares = _split(rule, contacts, (moment_x / mass, moment_y / mass), tie)
            for j, contact in enumerate(contacts):
                i = contact[0]
                change[i, 0] += sign * mass * shares[j, 0]
                for axis in range(2):
                    offset = (box[axis] + box[axis + 3] - boxes[i, axis] - boxes[i, axis + 3]) / 2
                    change[i, 1 + axis] += sign * mass * (shares[j, 1 + axis] + shares[j, 0] * offset)
    return True


@kernel
def _corners(contacts: list[Contact]) -> list[Point]:
    return [corner for _, x1, y1, x2, y2 in contacts for corner in ((x1, y1), (x2, y1), (x1, y2), (x2, y2))]


@inline
def _turn(a: Point, b: Point, c: Point) -> float:
    """Positive if c lies left of the line from a to b."""
    return (b[0] - a[0]) * (c[1] - a[1]) - (b[1] - a[1]) * (c[0] - a[0])


@kernel
def _balanced(contacts: list[Contact], centre: Point, tie: float) -> bool:
    if len(contacts) == 1:
        _, x1, y1, x2, y2 = contacts[0]
        inside_x = abs(centre[0] - (x1 + x2) / 2) < _SHRINK * (x2 - x1) / 2 - tie
        return inside_x and abs(centre[1] - (y1 + y2) / 2) < _SHRINK * (y2 - y1) / 2 - tie
    hull = _hull(_corners(contacts))
    x, y = sum([x for x, _ in hull]) / len(hull), sum([y for _, y in hull]) / len(hull)
    pushed_out = x + (centre[0] - x) / _SHRINK, y + (centre[1] - y) / _SHRINK  # instead of shrinking the hull
    for i, b in enumerate(hull):
        a = hull[i - 1]
        if not _turn(a, b, pushed_out) > tie * (abs(b[0] - a[0]) + abs(b[1] - a[1])):
            return False
    return True


@kernel
def _hull(points: list[Point]) -> list[Point]:
    """The vertices anticlockwise, by gift wrapping."""
    hull = [min(points)]
    for _ in points:
        a = b = hull[-1]
        for c in points:
            turn = _turn(a, b, c)
            if turn < 0 or (turn == 0 and abs(c[0] - a[0]) + abs(c[1] - a[1]) > abs(b[0] - a[0]) + abs(b[1] - a[1])):
                b = c
        if b == hull[0]:
            break
        hull.append(b)
    return hull


@kernel
def _split(rule: int, contacts: list[Contact], centre: Point, tie: float) -> np.ndarray:
    """For a unit mass at `centre`, each contact's mass and its two moments about the carried box's centre."""
    shares = np.zeros((len(contacts), 3))
    for j, (_, x1, y1, x2, y2) in enumerate(contacts):
        if len(contacts) == 1 or (x1 + tie < centre[0] < x2 - tie and y1 + tie < centre[1] < y2 - tie):
            shares[j, 0], shares[j, 1], shares[j, 2] = 1.0, centre[0], centre[1]
            return shares
    if rule == CONSERVING:
        points = _corners(contacts)
        weights = _spread(points, centre)
    else:
        points = [((x1 + x2) / 2, (y1 + y2) / 2) for _, x1, y1, x2, y2 in contacts]
        weights = _levers(points, centre, tie)
    for i, (x, y) in enumerate(points):
        j = i * len(contacts) // len(points)
        shares[j, 0] += weights[i]
        shares[j, 1] += weights[i] * x
        shares[j, 2] += weights[i] * y
    return shares


@kernel
def _spread(points: list[Point], centre: Point) -> np.ndarray:
    """The most even positive weights, by entropy, that sum to 1 and have their mean at `centre`.

    They are a softmax of tilt . (point - centre), and Newton's method finds the tilt. It exists because the centre is
    strictly inside the points' hull. So an accepted stack comes with forces that hold it in equilibrium.
    """
    weights = np.full(len(points), 1 / len(points))
    for _ in range(100):
        mean_x = mean_y = xx = xy = yy = 0.0
        for i, (x, y) in enumerate(points):
            x, y, w = x - centre[0], y - centre[1], weights[i]
            mean_x, mean_y, xx, xy, yy = mean_x + w * x, mean_y + w * y, xx + w * x * x, xy + w * x * y, yy + w * y * y
        xx, xy, yy = xx - mean_x * mean_x, xy - mean_x * mean_y, yy - mean_y * mean_y
        determinant = xx * yy - xy * xy
        tilt_x, tilt_y = (xy * mean_y - yy * mean_x) / determinant, (xy * mean_x - xx * mean_y) / determinant
        error = np.sqrt(abs(tilt_x * mean_x + tilt_y * mean_y))  # the mean's distance, in standard deviations
        if not error > 1e-13:
            break
        total = 0.0
        for i, (x, y) in enumerate(points):
            weights[i] *= np.exp((tilt_x * (x - centre[0]) + tilt_y * (y - centre[1])) / (1 + error))
            total += weights[i]
        weights /= total
    return weights


@kernel
def _levers(points: list[Point], centre: Point, tie: float) -> np.ndarray:
    """The original's weights on the contacts' centres. They need not sum to 1, so it gains and loses mass."""
    count = len(points)
    rows, wanted, row = np.zeros((count * (count - 1) // 2 + 1, count)), np.zeros(count * (count - 1) // 2 + 1), 1
    rows[0], wanted[0] = 1.0, 1.0
    for i in range(count):
        for j in range(i + 1, count):
            (xi, yi), (xj, yj) = points[i], points[j]
            arm_i = (centre[0] - xi) * (xi - xj) + (centre[1] - yi) * (yi - yj)
            arm_j = (centre[0] - xj) * (xi - xj) + (centre[1] - yj) * (yi - yj)
            if count == 2:
                return np.array([abs(arm_j), abs(arm_i)]) / ((xi - xj) ** 2 + (yi - yj) ** 2)
            if abs(arm_i) > tie * (abs(xi - xj) + abs(yi - yj)):
                rows[row, i], rows[row, j] = 1.0, -abs(arm_j) / arm_i
            row += 1
    return np.linalg.lstsq(rows, wanted, 1e-13)[0]
