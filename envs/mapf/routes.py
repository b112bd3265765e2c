"""Shortest routes, and what follows from them: guidance, detours and partners.

A step on a grid changes the distance to a goal by exactly one. So one byte per agent and cell says all that is needed:
bit `a` of `closer[agent, cell]` is set if action `a` leads closer. `step[a]` is what that action adds to a cell.
"""

import numpy as np

from envs.compiled import inline, kernel

HORIZON = 256  # steps of a route that count for its overlaps; by then the weight is 2e-6
_DECAY = 0.95
_UNSEEN, _WALL = -2, -3  # in place of a distance; neither is one less than the goal's


@inline
def opposite(action: int) -> int:
    return (action + 1) % 4 + 1


@inline
def first_move(bits: int) -> int:
    """The action that a route takes where these are closer; 0 at the goal."""
    return 1 if bits & 2 else 2 if bits & 4 else 3 if bits & 8 else 4 if bits & 16 else 0


@kernel
def guide(walls: np.ndarray, step: np.ndarray, starts: np.ndarray, goals: np.ndarray, closer: np.ndarray) -> np.ndarray:
    """Fill `closer` [N, C] by a breadth-first search from each goal. Returns the starts' distances, or -1."""
    blank = np.where(walls, np.int32(_WALL), np.int32(_UNSEEN))
    queue = np.empty(len(walls), np.uint32)  # an unsigned index is quicker, since it cannot count from the end
    lengths = np.empty(len(goals), np.int32)
    for agent in range(len(goals)):
        closer[agent] = 0
        distance = blank.copy()
        queue[0], distance[goals[agent]], head, tail = goals[agent], 0, 0, 1
        while head < tail:
            cell = queue[head]
            head += 1
            here, bits = distance[cell], 0
            for action in range(1, 5):
                neighbour = np.uint32(cell + step[action])
                bits |= (distance[neighbour] == here - 1) << action
                if distance[neighbour] == _UNSEEN:
                    distance[neighbour], queue[tail] = here + 1, neighbour
                    tail += 1
            closer[agent, cell] = bits
        lengths[agent] = max(distance[starts[agent]], -1)
    return lengths


@kernel
def backward_steps(
    closed: np.ndarray, closer: np.ndarray, step: np.ndarray, start: int, most: int, scratch: np.ndarray
) -> int:
    """The fewest steps away from the goal on any way to it around the `closed` cells, or -1 if over `most`.

    Each makes the way two longer than the free one. This is A* with the exact free distance: it follows closer moves
    depth first, and turns to the others only when those run out. `scratch` is [3, 4 C]; `closed` is left as it came.
    """
    stack, later, seen = scratch[0], scratch[1], scratch[2]
    stack[0], height, waiting, count, backward, found = start, 1, 0, 0, 0, -1
    while height > 0 and backward <= most:
        height -= 1
        cell = stack[height]
        if not closed[cell]:
            if closer[cell] == 0:
                found = backward
                break
            closed[cell], seen[count] = True, cell
            count += 1
            for action in range(1, 5):
                if closed[cell + step[action]]:
                    continue
                if closer[cell] >> action & 1:
                    stack[height] = cell + step[action]
                    height += 1
                else:
                    later[waiting] = cell + step[action]
                    waiting += 1
        if height == 0:
            stack, later, height, waiting, backward = later, stack, waiting, 0, backward + 1
    for index in range(count):
        closed[seen[index]] = False
    return found


@kernel
def _list_visits(
    closer: np.ndarray, step: np.ndarray, cells: np.ndarray, remaining: np.ndarray, last: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """All routes as rows (cell, agent, time, action, the row before with this cell), and each agent's first row."""
    first = np.zeros(len(cells) + 1, np.int64)
    for agent in range(len(cells)):
        first[agent + 1] = first[agent] + min(remaining[agent], HORIZON) + 1
    visits = np.empty((first[-1], 5), np.int32)
    for agent in range(len(cells)):
        cell = cells[agent]
        for row in range(first[agent], first[agent + 1]):
            action = first_move(closer[agent, cell])
            visits[row, 0], visits[row, 1], visits[row, 2] = cell, agent, row - first[agent]
            visits[row, 3], visits[row, 4], last[cell] = action, last[cell], row
            cell += step[action]
    return visits, first


@inline
def _add_overlaps(visits: np.ndarray, first: np.ndarray, last: np.ndarray, agent: int, overlap: np.ndarray) -> None:
    for row in range(first[agent], first[agent + 1]):
        other = last[visits[row, 0]]
        while other >= 0:
            if visits[other, 3] != visits[row, 3]:
                overlap[visits[other, 1]] += _WEIGHTS[visits[row, 2]] + _WEIGHTS[visits[other, 2]]
            other = visits[other, 4]


_WEIGHTS = _DECAY ** np.arange(HORIZON + 1.0)


@kernel
def overlaps(closer: np.ndarray, step: np.ndarray, cells: np.ndarray, remaining: np.ndarray) -> np.ndarray:
    """W_ij = sum of 0.95^t_i + 0.95^t_j over the cells that two routes leave in different directions. One world."""
    last, result = np.full(closer.shape[1], -1, np.int32), np.zeros((len(cells), len(cells)))
    visits, first = _list_visits(closer, step, cells, remaining, last)
    for agent in range(len(cells)):
        _add_overlaps(visits, first, last, agent, result[agent])
    return result


@inline
def _cross(visits: np.ndarray, first: np.ndarray, one: int, other: int, marks: np.ndarray) -> bool:
    """Whether W is positive for this pair."""
    for row in range(first[one], first[one + 1]):
        marks[visits[row, 0]] = visits[row, 3]
    found = False
    for row in range(first[other], first[other + 1]):
        mark = marks[visits[row, 0]]
        found |= mark >= 0 and mark != visits[row, 3]
    for row in range(first[one], first[one + 1]):
        marks[visits[row, 0]] = -1
    return found


@kernel
def choose_partners(
    closer: np.ndarray,
    step: np.ndarray,
    cells: np.ndarray,
    remaining: np.ndarray,
    luck: np.ndarray,
    partner: np.ndarray,
) -> None:
    """Each agent keeps its partner while they overlap, and else takes whom it overlaps most, or itself. All worlds."""
    last, marks = np.full(closer.shape[2], -1, np.int32), np.full(closer.shape[2], -1, np.int8)
    overlap = np.zeros(cells.shape[1])
    for world in range(len(cells)):
        visits, first = _list_visits(closer[world], step, cells[world], remaining[world], last)
        for agent in range(cells.shape[1]):
            if _cross(visits, first, agent, partner[world, agent], marks):
                continue
            _add_overlaps(visits, first, last, agent, overlap)
            best, most = agent, 0.0
            for row in range(first[agent], first[agent + 1]):  # only those met on the route, not all N
                visit = last[visits[row, 0]]
                while visit >= 0:
                    other, visit = visits[visit, 1], visits[visit, 4]
                    if overlap[other] > most or (overlap[other] == most > 0 and luck[world, other] > luck[world, best]):
                        best, most = other, overlap[other]
                    overlap[other] = 0.0
            partner[world, agent] = best
        for row in range(len(visits)):
            last[visits[row, 0]] = -1
