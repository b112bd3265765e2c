"""What a box's label forbids: too much weight on top, a place off the floor, or one in the way of an earlier stop.

A label is a row of four floats. Weights are whole millionths of the user's unit, so that their sums are exact.
"""

import math
from decimal import Decimal
from typing import NamedTuple

import numpy as np

from envs.compiled import inline, kernel
from envs.packing.geometry import Box, overlap

WEIGHT, CAPACITY, FLOOR_ONLY, STOP = range(4)  # the capacity is the weight that may still be put on the box


class Limits(NamedTuple):
    """For B bins and N offers."""

    placed: np.ndarray  # [B, rows, 4] labels
    offered: np.ndarray  # [N, 4], or no rows if the boxes have no labels
    least_support: float


def make_label(
    weight: Decimal | None = None, max_load: Decimal | None = None, floor_only: bool = False, stop: int | None = None
) -> tuple[float, float, float, float]:
    """A box without a stop is unloaded last."""
    capacity = -1.0 if max_load == 0 else weight_limit(max_load)  # -1 bears not even a box that weighs nothing
    return float(math.ceil((weight or 0) * 10**6)), capacity, float(floor_only), math.inf if stop is None else stop


def weight_limit(limit: Decimal | None) -> float:
    return math.inf if limit is None else float(math.floor(limit * 10**6))


@inline
def box_at(boxes: np.ndarray, i: int) -> Box:
    return boxes[i, 0], boxes[i, 1], boxes[i, 2], boxes[i, 3], boxes[i, 4], boxes[i, 5]


@inline
def shared_area(one: Box, other: Box) -> float:
    """Seen from above."""
    length = overlap(one[0], one[3], other[0], other[3])
    width = overlap(one[1], one[4], other[1], other[4])
    return float(max(length, 0)) * max(width, 0)


@kernel
def support(boxes: np.ndarray, box: Box) -> float:
    """The share of a box's base that is carried."""
    if box[2] == 0:
        return 1.0
    area = 0.0
    for i in range(len(boxes)):
        if boxes[i, 5] == box[2]:
            area += shared_area(box, box_at(boxes, i))
    return area / shared_area(box, box)


@inline
def _is_in_the_way(box: Box, of: Box) -> bool:
    """Above the other, or between it and the door, which is at the far end of x."""
    is_above = box[2] >= of[5] and overlap(box[0], box[3], of[0], of[3]) > 0
    is_in_front = box[0] >= of[3] and overlap(box[2], box[5], of[2], of[5]) > 0
    return (is_above or is_in_front) and overlap(box[1], box[4], of[1], of[4]) > 0


@kernel
def _carriers(boxes: np.ndarray, box: Box) -> list[int]:
    """The boxes that this one rests on, directly or not. Each counts as bearing all of its weight."""
    found, carried = [0 for _ in range(0)], [box]
    for i in range(len(boxes) - 1, -1, -1):  # a box rests only on earlier ones
        lower = box_at(boxes, i)
        for upper in carried:
            if upper[2] == lower[5] and shared_area(upper, lower) > 0:
                found.append(i)
                carried.append(lower)
                break
    return found


@kernel
def permits(boxes: np.ndarray, labels: np.ndarray, box: Box, label: np.ndarray) -> bool:
    if label[FLOOR_ONLY] and box[2] > 0:
        return False
    may_crush = False
    for i in range(len(boxes)):
        if labels[i, STOP] < label[STOP] and _is_in_the_way(box, box_at(boxes, i)):
            return False
        if labels[i, STOP] > label[STOP] and _is_in_the_way(box_at(boxes, i), box):
            return False
        may_crush |= labels[i, CAPACITY] < label[WEIGHT]
    if may_crush:
        for i in _carriers(boxes, box):
            if labels[i, CAPACITY] < label[WEIGHT]:
                return False
    return True


@kernel
def record(boxes: np.ndarray, labels: np.ndarray, box: Box, label: np.ndarray) -> None:
    """Add the label of the box that follows `boxes`, and take its weight off the capacities beneath it."""
    for i in _carriers(boxes, box):
        labels[i, CAPACITY] -= label[WEIGHT]
    for column in range(4):
        labels[len(boxes), column] = label[column]


@inline
def within_limits(limits: Limits, offer: int, bin_index: int, boxes: np.ndarray, box: Box) -> bool:
    if limits.least_support > 0 and support(boxes, box) < limits.least_support - 1e-9:
        return False
    return len(limits.offered) == 0 or permits(boxes, limits.placed[bin_index], box, limits.offered[offer])
