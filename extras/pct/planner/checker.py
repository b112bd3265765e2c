"""Checks a packing from first principles. It shares no code with the simulator, and so can catch its mistakes."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from common.errors import UserError

_VERTICAL_SIDE = (2, 2, 0, 0, 1, 1)  # for each bit of a mask of orientations


class InvalidPlan(UserError):
    """A plan that must not be carried out, for the fault of the box that has this index in its bin."""

    def __init__(self, index: int, fault: str) -> None:
        super().__init__(f"box number {index + 1} of its bin {fault}")
        self.index, self.fault = index, fault


def check_bin(
    bin_size: np.ndarray,  # [3]
    placements: np.ndarray,  # [n, 6] in placing order
    sizes: np.ndarray,  # [n, 3] each box as it arrived
    turns: np.ndarray,  # [n]
    masses: np.ndarray | None = None,  # [n] if given, the finished stack must be in equilibrium
    min_support: np.ndarray | float = 0.0,  # [n], or one for all
) -> None:
    """Every box keeps its size and a permitted side up, lies inside, and has come to rest from straight above."""
    low, high, contacts = placements[:, :3], placements[:, :3] + placements[:, 3:], []
    for i, (sides, size) in enumerate(zip(placements[:, 3:].tolist(), sizes.tolist(), strict=True)):
        may_be_vertical = [size[side] for bit, side in enumerate(_VERTICAL_SIDE) if turns[i] >> bit & 1]
        demand(sorted(sides) == sorted(size) and sides[2] in may_be_vertical, i, "is resized or wrongly turned")
        demand(low[i].min() >= 0 and (high[i] <= bin_size).all(), i, "sticks out of the bin")
        near, far = np.maximum(low[:i, :2], low[i, :2]), np.minimum(high[:i, :2], high[i, :2])
        below = np.flatnonzero((near[:, 0] < far[:, 0]) & (near[:, 1] < far[:, 1]))
        landing = high[below, 2].max(initial=0)
        demand(low[i, 2] >= landing, i, "overlaps an earlier box, or lies under one")
        demand(low[i, 2] <= landing, i, "floats")
        carriers = below[high[below, 2] == landing]
        carried = (far[carriers] - near[carriers]).prod(axis=1, dtype=float).sum() / sides[0] / sides[1]
        is_carried = landing == 0 or carried >= np.broadcast_to(min_support, len(low))[i] - 1e-9
        demand(is_carried, i, f"has {carried:.0%} of its base supported, under --min-support")
        contacts += [(i, j, *near[j], *far[j]) for j in carriers]
    is_steady = masses is None or not contacts or in_equilibrium(placements, masses, np.array(contacts))
    demand(is_steady, 0, "is in a bin whose stack no forces can hold in equilibrium")


def demand(condition: object, index: int, fault: str) -> None:
    if not condition:
        raise InvalidPlan(index, fault)


def check_limits(placements: np.ndarray, items: Sequence[Any]) -> None:
    """Each box's `floor_only`, `stop` and `max_load` hold. The placements have passed `check_bin`."""
    low, high = placements[:, :3], placements[:, :3] + placements[:, 3:]
    stops = np.array([np.inf if item.stop is None else item.stop for item in items])
    has_max_load = np.array([item.max_load is not None for item in items], bool)
    borne: dict[int, Any] = defaultdict(int)
    beneath: list[set[int]] = []  # for each box, those with a max_load that it rests on, directly or not
    for i, item in enumerate(items):
        demand(not item.floor_only or low[i, 2] == 0, i, "is floor_only, and not on the floor")
        along_x, along_y, along_z = ((low < high[i]) & (low[i] < high)).T
        covered = along_x & along_y & (high[:, 2] <= low[i, 2])
        behind = along_y & along_z & (high[:, 0] <= low[i, 0])
        demand(not (stops[covered | behind] < stops[i]).any(), i, "is in the way of a box of an earlier stop")

        carriers = np.flatnonzero(covered & (high[:, 2] == low[i, 2]))
        beneath.append(set(carriers[has_max_load[carriers]].tolist()).union(*(beneath[j] for j in carriers)))
        for j in beneath[i]:
            borne[j] += item.weight or 0
            demand(items[j].max_load > 0 and borne[j] <= items[j].max_load, j, "bears more than its max_load")


def in_equilibrium(placements: np.ndarray, masses: np.ndarray, contacts: np.ndarray) -> bool:
    """A linear programme: can pushing forces at the corners of the contacts balance every box that is off the floor?

    A contact is (upper box, lower box, x1, y1, x2, y2).
    """
    from scipy.optimize import linprog
    from scipy.sparse import coo_array

    centre, sides = placements[:, :2] + placements[:, 3:5] / 2, placements[:, 3:5]
    corners = contacts[:, [[2, 3], [4, 3], [2, 5], [4, 5]]].reshape(-1, 2)
    entries = defaultdict(list)
    for sign, box in ((1, contacts[:, 0].repeat(4)), (-1, contacts[:, 1].repeat(4))):
        effects = np.column_stack([np.ones(len(box)), (corners - centre[box]) / sides[box]])  # force and two moments
        entries["value"].append(sign * effects.ravel())
        entries["row"].append((3 * box[:, None] + np.arange(3)).ravel())
        entries["column"].append(np.arange(len(box)).repeat(3))
    value, row, column = map(np.concatenate, entries.values())
    matrix = coo_array((value, (row, column)), shape=(3 * len(placements), len(corners))).tocsr()
    weights = np.outer(masses / (masses.max() or 1), [1, 0, 0]).ravel()
    raised = (placements[:, 2] > 0).repeat(3)
    return linprog(np.zeros(len(corners)), A_eq=matrix[raised], b_eq=weights[raised], bounds=(0, None)).status == 0
