"""Our addition to the observation: where the neighbours want to go, and what lies down each way.

It also turns and mirrors each view so that the agent's route leads to the right, which makes eight situations one.
Every hint is a byte, with 255 for 1.
"""

import numpy as np

from envs.compiled import inline, kernel
from envs.mapf.conflicts import REACH, agents_around
from envs.mapf.routes import backward_steps, first_move, opposite
from envs.mapf.views import offset_in_view

_NEAR = np.array([(row, col) for row in range(-2, 3) for col in range(-2, 3) if abs(row) + abs(col) <= 2])
_PER_CELL, _PER_WAY = 10, 12
NUM_HINTS = _PER_CELL * len(_NEAR) + 4 * _PER_WAY

_TRAFFIC = np.rint(160 * 0.8 ** np.arange(10)).astype(np.int32)  # what a route adds to a cell, by steps until there
_LANE_SIGHT = 12
_DETOUR_SIGHT = 6


@inline
def _squash(count: int, half: int) -> int:
    return 255 * count // (count + half)


@inline
def _add_route(traffic: np.ndarray, closer: np.ndarray, step: np.ndarray, cell: int, sign: int) -> None:
    for weight in _TRAFFIC:
        action = first_move(closer[cell])
        traffic[cell, 0] += sign * weight
        if action == 0:
            break
        traffic[cell, action] += sign * weight
        cell += step[action]


@inline
def _turn_view(
    walls: np.ndarray, traffic: np.ndarray, step: np.ndarray, cell: int, goal: int, bits: int, action_map: np.ndarray
) -> None:
    """Face along the route or, on the goal, towards the most oncoming traffic. The goal, or else a wall, lies below."""
    ahead, most = first_move(bits), -1
    for action in range(1, 5 if bits == 0 else 0):
        oncoming = 0 if walls[cell + step[action]] else 1 + traffic[cell + step[action], opposite(action)]
        if oncoming > most:
            ahead, most = action, oncoming
    action_map[1], action_map[2], action_map[3], action_map[4] = (
        ahead,
        ahead % 4 + 1,
        opposite(ahead),
        opposite(ahead % 4 + 1),
    )
    down = offset_in_view(goal, cell, step[2], action_map)[0]
    if down < 0 or (down == 0 and walls[cell + step[action_map[4]]]):
        action_map[2], action_map[4] = action_map[4], action_map[2]


@inline
def _look_down_lane(
    walls: np.ndarray,
    occupant: np.ndarray,
    closer: np.ndarray,
    step: np.ndarray,
    cell: int,
    action: int,
    agent: int,
    hints: np.ndarray,
) -> None:
    """Follow a lane to its first fork: how far that is, whether it is a dead end, and who is in it."""
    length, ways, oncoming, parked, leaving, nearest, goal = 0, 1, 0, 0, 0, 0, False
    while ways == 1 and length < _LANE_SIGHT:
        cell, length, back, ways = cell + step[action], length + 1, opposite(action), 0
        goal |= closer[agent, cell] == 0
        other = occupant[cell]
        if other >= 0 and other != agent:
            nearest = nearest or length
            oncoming += closer[other, cell] >> back & 1
            parked += closer[other, cell] == 0
            leaving += closer[other, cell] & ~(1 << back) != 0
        for onward in range(1, 5):
            if onward != back and not walls[cell + step[onward]]:
                action, ways = onward, ways + 1
    hints[0], hints[1], hints[2], hints[3] = _squash(length - 1, 2), 255 * (ways == 0), 255 * goal, _squash(oncoming, 1)
    hints[4], hints[5], hints[6] = _squash(parked, 1), _squash(leaving, 1), 255 // nearest if nearest else 0


@kernel
def draw_hints(
    walls: np.ndarray,
    occupant: np.ndarray,
    closer: np.ndarray,
    step: np.ndarray,
    cells: np.ndarray,
    goals: np.ndarray,
    remaining: np.ndarray,
    stalled: np.ndarray,
    back: np.ndarray,
    partner: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """The hints [B, N, NUM_HINTS] and action maps [B, N, 5]."""
    hints, action_maps = np.zeros((*cells.shape, NUM_HINTS), np.uint8), np.zeros((*cells.shape, 5), np.int8)
    traffic = np.zeros((walls.shape[1], 5), np.int32)  # by the action that leaves the cell; 0 holds the total
    near, scratch = np.empty((2 * REACH + 1) ** 2, np.int32), np.empty((3, 4 * walls.shape[1]), np.int32)
    for world in range(len(cells)):
        wall, at, tables, closed = walls[world], occupant[world], closer[world], walls[world].copy()
        for agent in range(cells.shape[1]):
            _add_route(traffic, tables[agent], step, cells[world, agent], 1)
        for agent in range(cells.shape[1]):
            centre, table, action_map, out = (
                cells[world, agent],
                tables[agent],
                action_maps[world, agent],
                hints[world, agent],
            )
            _add_route(traffic, table, step, centre, -1)
            _turn_view(wall, traffic, step, centre, goals[world, agent], table[centre], action_map)

            for index in range(len(_NEAR)):
                cell = centre + _NEAR[index, 0] * step[action_map[2]] + _NEAR[index, 1] * step[action_map[1]]
                base, other = _PER_CELL * index, at[cell]
                out[base] = min(traffic[cell, 0], 255)
                if other >= 0:
                    for action in range(1, 5):
                        out[base + action] = 255 * (tables[other, cell] >> action_map[action] & 1)
                    out[base + 5], out[base + 6] = 255 * (tables[other, cell] == 0), 255 * (back[world, other] == 0)
                    out[base + 7], out[base + 8] = (
                        _squash(remaining[world, other], 4),
                        _squash(stalled[world, other], 6),
                    )
                    out[base + 9] = 255 * (other == partner[world, agent])

            others = near[: agents_around(at, step[2], centre, near) if table[centre] else 0]
            for other in others:
                closed[cells[world, other]] = remaining[world, other] == 0
            for action in range(1, 5):
                move, way = action_map[action], out[_PER_CELL * len(_NEAR) + _PER_WAY * (action - 1) :]
                cell = centre + step[move]
                if wall[cell]:
                    continue
                way[0] = 255
                way[1], way[2] = min(traffic[centre, move], 255), min(traffic[cell, opposite(move)], 255)
                backward = backward_steps(closed, table, step, cell, _DETOUR_SIGHT, scratch)
                if backward >= 0:  # this way leads around the agents that are parked nearby
                    way[3], way[4] = 255, 255 // (2 + backward - (table[centre] >> move & 1))
                _look_down_lane(wall, at, tables, step, centre, move, agent, way[5:])
            for other in others:
                closed[cells[world, other]] = False
            _add_route(traffic, table, step, centre, 1)
        for agent in range(cells.shape[1]):
            _add_route(traffic, tables[agent], step, cells[world, agent], -1)
    return hints, action_maps
