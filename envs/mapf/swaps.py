"""The swap rule (Okumura 2023, arXiv:2305.03632): where two agents must get past each other in a lane, one backs out
to a junction and the other follows. The search obeys it, and a policy may be told what it says.
"""

from typing import NamedTuple

import numpy as np

from envs.compiled import helper, inline, kernel
from envs.mapf.routes import opposite

_NEEDS_SWAP, _I_BACK_OUT, _IT_BACKS_OUT, _IT_HAS_PRIORITY = range(4)  # said of a way, and of the neighbour there
NUM_SWAP_HINTS = 4 * 4


class Floor(NamedTuple):
    """One instance, in the simulator's terms."""

    walls: np.ndarray  # [C]
    step: np.ndarray  # [5]
    closer: np.ndarray  # [N, C]
    starts: np.ndarray  # [N]
    goals: np.ndarray  # [N]
    distances: np.ndarray  # [N] from the starts


@inline
def _way_on(floor: Floor, occupant: np.ndarray, cell: int, came_by: int) -> int:
    """The action that goes on down a lane: 0 at a dead end, and -1 at a junction. A parked agent closes a pocket."""
    onward = 0
    for action in range(1, 5):
        beyond = cell + floor.step[action]
        if action == opposite(came_by) or floor.walls[beyond]:
            continue
        other = occupant[beyond]
        if other >= 0 and floor.goals[other] == beyond:
            exits = 0
            for way in range(1, 5):
                exits += not floor.walls[beyond + floor.step[way]]
            if exits == 1:
                continue
        onward = -1 if onward else action
    return onward


@helper
def _must_swap(floor: Floor, occupant: np.ndarray, pusher: int, pushed: int, cell: int, action: int) -> bool:
    """Whether pushing from `cell` finds no junction, and leaves the other agent wanting to come back."""
    while floor.closer[pusher, cell] >> action & 1:
        onward = _way_on(floor, occupant, cell + floor.step[action], action)
        if onward < 0:
            return False
        if onward == 0:
            break
        cell, action = cell + floor.step[action], onward
    comes_back = floor.closer[pushed, cell + floor.step[action]] >> opposite(action) & 1
    return comes_back == 1 and (floor.goals[pusher] == cell or floor.closer[pusher, cell] >> action & 1 == 1)


@helper
def _has_junction_behind(floor: Floor, occupant: np.ndarray, start: int, action: int) -> bool:
    cell, action = start, opposite(action)
    while True:
        action = _way_on(floor, occupant, cell, action)
        if action <= 0:
            return action < 0
        cell += floor.step[action]
        if cell == start:
            return False


@inline
def swap_partner(floor: Floor, occupant: np.ndarray, cell: int, best: int, ahead: int) -> int:
    """Whom the agent on `cell` should back out for, rather than take the action `best`; -1 for nobody.

    That is the agent `ahead`, if it must get past that one, or one behind that it would shut out of the lane.
    """
    agent, partner = occupant[cell], ahead
    if best == 0:
        return -1
    if ahead < 0 or not _must_swap(floor, occupant, agent, ahead, cell, best):
        partner = -1
        for action in range(1, 5):
            other = occupant[cell + floor.step[action]]
            if partner < 0 and action != best and other >= 0 and _must_swap(floor, occupant, other, agent, cell, best):
                partner = other
    return partner if partner >= 0 and _has_junction_behind(floor, occupant, cell, best) else -1


@kernel
def draw_swap_hints(
    walls: np.ndarray,
    occupant: np.ndarray,
    closer: np.ndarray,
    step: np.ndarray,
    cells: np.ndarray,
    goals: np.ndarray,
    remaining: np.ndarray,
    urgency: np.ndarray,
    action_maps: np.ndarray,
) -> np.ndarray:
    """Four bytes for each of an agent's four ways, in the order of its view: [B, N, 4, 4]."""
    hints = np.zeros((*cells.shape, 4, 4), np.uint8)
    partners = np.empty((cells.shape[1], 5), np.int32)  # by action
    for world in range(len(cells)):
        floor = Floor(walls[world], step, closer[world], cells[world], goals[world], remaining[world])
        at = occupant[world]
        partners[:] = -1
        for agent, cell in enumerate(cells[world]):
            for action in range(1, 5):
                if floor.closer[agent, cell] >> action & 1:
                    partners[agent, action] = swap_partner(floor, at, cell, action, at[cell + step[action]])

        for agent, cell in enumerate(cells[world]):
            for way in range(4):
                action, out = action_maps[world, agent, way + 1], hints[world, agent, way]
                out[_NEEDS_SWAP] = 255 * (partners[agent, action] >= 0)
                other = at[cell + step[action]]
                if other >= 0:
                    out[_I_BACK_OUT] = 255 * (other in partners[agent])
                    out[_IT_BACKS_OUT] = 255 * (agent in partners[other])
                    out[_IT_HAS_PRIORITY] = 255 * (urgency[world, other] > urgency[world, agent])
    return hints
