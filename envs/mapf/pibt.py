"""One step of all agents by PIBT (Okumura et al. 2022), around moves that a search has already fixed.

An agent without a ranking of its own tries closer cells first, and among equals the one that hinders its neighbours
least (Okumura and Nagai 2025, arXiv:2505.12623). Where two such agents meet in a lane, one backs out to a junction and
pulls the other along (Okumura 2023, arXiv:2305.03632).
"""

from typing import NamedTuple

import numpy as np

from envs.compiled import helper, inline
from envs.mapf.routes import opposite
from envs.mapf.worlds import NUM_ACTIONS, Worlds

__all__ = ["UNRANKED", "Crowd", "Floor", "claim", "complete_step", "floor_of"]

UNRANKED = -1  # in place of an agent's ranking


class Floor(NamedTuple):
    """One instance, in the simulator's terms."""

    walls: np.ndarray  # [C]
    step: np.ndarray  # [5]
    closer: np.ndarray  # [N, C]
    starts: np.ndarray  # [N]
    goals: np.ndarray  # [N]
    distances: np.ndarray  # [N] from the starts


def floor_of(worlds: Worlds, world: int = 0) -> Floor:
    """The instance that starts where a world's agents are now."""
    starts, distances = worlds.cells[world].copy(), worlds.remaining[world].copy()
    return Floor(worlds.walls[world], worlds.offsets, worlds.closer[world], starts, worlds.goals[world], distances)


class Crowd(NamedTuple):
    """The step that is being made. -1 stands for no agent, or for no cell yet."""

    cells: np.ndarray  # [N]
    targets: np.ndarray  # [N]
    occupant: np.ndarray  # [C] who is on a cell
    claimant: np.ndarray  # [C] who has it as a target
    choices: np.ndarray  # [N, 5] actions, the best first
    tried: np.ndarray  # [N]
    pulled: np.ndarray  # [N] whom an agent is backing out for
    askers: np.ndarray  # [N] the chain of agents that wait for the next one to make way


@inline
def _way_on(floor: Floor, crowd: Crowd, cell: int, came_by: int) -> int:
    """The action that goes on down a lane: 0 at a dead end, and -1 at a junction. A parked agent closes a pocket."""
    onward = 0
    for action in range(1, NUM_ACTIONS):
        beyond = cell + floor.step[action]
        if action == opposite(came_by) or floor.walls[beyond]:
            continue
        other = crowd.occupant[beyond]
        if other >= 0 and floor.goals[other] == beyond:
            exits = 0
            for way in range(1, NUM_ACTIONS):
                exits += not floor.walls[beyond + floor.step[way]]
            if exits == 1:
                continue
        onward = -1 if onward else action
    return onward


@helper
def _must_swap(floor: Floor, crowd: Crowd, pusher: int, pushed: int, cell: int, action: int) -> bool:
    """Whether pushing from `cell` finds no junction, and leaves the other agent wanting to come back."""
    while floor.closer[pusher, cell] >> action & 1:
        onward = _way_on(floor, crowd, cell + floor.step[action], action)
        if onward < 0:
            return False
        if onward == 0:
            break
        cell, action = cell + floor.step[action], onward
    comes_back = floor.closer[pushed, cell + floor.step[action]] >> opposite(action) & 1
    return comes_back == 1 and (floor.goals[pusher] == cell or floor.closer[pusher, cell] >> action & 1 == 1)


@helper
def _has_junction_behind(floor: Floor, crowd: Crowd, start: int, action: int) -> bool:
    cell, action = start, opposite(action)
    while True:
        action = _way_on(floor, crowd, cell, action)
        if action <= 0:
            return action < 0
        cell += floor.step[action]
        if cell == start:
            return False


@inline
def _swap_partner(floor: Floor, crowd: Crowd, agent: int, best: int) -> int:
    """The agent ahead that this one must get past, or one behind that it would shut out of the lane; else -1."""
    cell = crowd.cells[agent]
    if best == 0:
        return -1
    partner = crowd.occupant[cell + floor.step[best]]
    if partner < 0 or crowd.targets[partner] >= 0 or not _must_swap(floor, crowd, agent, partner, cell, best):
        partner = -1
        for action in range(1, NUM_ACTIONS):
            other = crowd.occupant[cell + floor.step[action]]
            if partner < 0 and action != best and other >= 0 and _must_swap(floor, crowd, other, agent, cell, best):
                partner = other
    return partner if partner >= 0 and _has_junction_behind(floor, crowd, cell, best) else -1


@inline
def _rank_by_distance(floor: Floor, crowd: Crowd, agent: int, costs: np.ndarray) -> None:
    cell, choices = crowd.cells[agent], crowd.choices[agent]
    costs[0] = 8
    for action in range(1, NUM_ACTIONS):
        costs[action] = 16 * (1 - (floor.closer[agent, cell] >> action & 1)) + np.random.random()
        costs[action] += 32 * floor.walls[cell + floor.step[action]]
    for side in range(1, NUM_ACTIONS):
        other = crowd.occupant[cell + floor.step[side]]
        for action in range(1, NUM_ACTIONS if other >= 0 else 0):
            costs[action] += action != side and floor.closer[other, cell] >> action & 1 == 1
    for action in range(NUM_ACTIONS):  # an insertion sort
        place = action
        while place > 0 and costs[choices[place - 1]] > costs[action]:
            choices[place] = choices[place - 1]
            place -= 1
        choices[place] = action

    crowd.pulled[agent] = _swap_partner(floor, crowd, agent, choices[0])
    if crowd.pulled[agent] >= 0:
        for place in range(2):
            choices[place], choices[4 - place] = choices[4 - place], choices[place]


@inline
def claim(crowd: Crowd, agent: int, target: int) -> bool:
    """Give an agent this target, unless it is taken or that would be a swap."""
    other = crowd.occupant[target]
    if crowd.claimant[target] >= 0 or (other >= 0 and crowd.targets[other] == crowd.cells[agent]):
        return False
    crowd.targets[agent], crowd.claimant[target] = target, agent
    return True


@inline
def _pull(floor: Floor, crowd: Crowd, agent: int) -> None:
    """If the agent got its first choice, its partner follows."""
    partner, cell = crowd.pulled[agent], crowd.cells[agent]
    if partner >= 0 and crowd.targets[partner] < 0:
        for place in range(crowd.tried[agent] - 1):
            if not floor.walls[cell + floor.step[crowd.choices[agent, place]]]:
                return
        claim(crowd, partner, cell)


@helper
def complete_step(floor: Floor, crowd: Crowd, order: np.ndarray, rankings: np.ndarray) -> bool:
    """Give a target to each agent that has none, in this `order`. False if the fixed ones leave an agent no cell."""
    costs = np.empty(NUM_ACTIONS)
    for agent in order:
        crowd.tried[agent] = -1
    for first in order:
        crowd.askers[0], depth = first, 0 if crowd.targets[first] < 0 else -1
        while depth >= 0:
            agent = crowd.askers[depth]
            cell = crowd.cells[agent]
            if crowd.tried[agent] < 0:
                crowd.tried[agent], crowd.pulled[agent] = 0, -1
                for place in range(NUM_ACTIONS):
                    crowd.choices[agent, place] = rankings[agent, place]
                if rankings[agent, 0] == UNRANKED:
                    _rank_by_distance(floor, crowd, agent, costs)

            if crowd.tried[agent] == NUM_ACTIONS:  # it stays, and its asker tries on
                if depth == 0:
                    return False
                crowd.targets[agent], crowd.claimant[cell], depth = cell, agent, depth - 1
                continue
            target = cell + floor.step[crowd.choices[agent, crowd.tried[agent]]]
            crowd.tried[agent] += 1
            if floor.walls[target] or not claim(crowd, agent, target):
                continue
            other = crowd.occupant[target]
            if other >= 0 and crowd.targets[other] < 0:
                depth += 1
                crowd.askers[depth] = other
                continue
            while depth >= 0:  # the whole chain moves
                _pull(floor, crowd, crowd.askers[depth])
                depth -= 1
    return True
