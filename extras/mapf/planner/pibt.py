"""One step of all agents by PIBT (Okumura et al. 2022), around moves that a search has already fixed.

An agent tries closer cells first, and among equals the one that hinders its neighbours least (Okumura and Nagai 2025,
arXiv:2505.12623). It also follows the swap rule of envs/mapf/swaps.py.
"""

from typing import NamedTuple

import numpy as np

from envs.compiled import helper, inline
from envs.mapf.swaps import Floor, swap_partner
from envs.mapf.worlds import NUM_ACTIONS, Worlds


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

    ahead = crowd.occupant[cell + floor.step[choices[0]]]
    is_undecided = ahead >= 0 and crowd.targets[ahead] < 0
    crowd.pulled[agent] = swap_partner(floor, crowd.occupant, cell, choices[0], ahead if is_undecided else -1)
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
def complete_step(floor: Floor, crowd: Crowd, order: np.ndarray) -> bool:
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
