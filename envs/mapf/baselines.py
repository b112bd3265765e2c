"""Scripted policies, and the collision shield. A policy ranks the actions; without a shield the best is tried."""

from collections.abc import Callable

import numpy as np

from common.errors import require
from envs.compiled import kernel
from envs.mapf.worlds import NUM_ACTIONS, Worlds

__all__ = ["Policy", "by_distance", "merits_of", "noisy_greedy", "random_moves", "shield", "shield_and_tries"]

Policy = Callable[[Worlds, np.random.Generator], tuple[np.ndarray, np.ndarray]]
"""Gives a merit for each action [B, N, 5], and a distribution over SVO levels [B, N, 10]."""

_NOISE = 0.2


def merits_of(policy: Policy, worlds: Worlds, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """What the policy gives, unless that is NaN."""
    merit, svo = policy(worlds, rng)
    has_nan = np.isnan(merit).any() or np.isnan(svo).any()
    require(not has_nan, "the policy's output is not finite: check the weights of --checkpoint")
    return merit, svo


def random_moves(worlds: Worlds, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    return rng.random((*worlds.cells.shape, NUM_ACTIONS)), np.full_like(worlds.svo, 0.1)


def by_distance(worlds: Worlds, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Closer moves, then waiting, then the rest, with random ties. Behind the shield, this is PIBT."""
    noise, svo = random_moves(worlds, rng)
    bits = np.take_along_axis(worlds.closer, worlds.cells[..., None], axis=-1)
    return noise + 2 * (bits >> np.arange(NUM_ACTIONS) & 1) + (np.arange(NUM_ACTIONS) == 0), svo


def noisy_greedy(worlds: Worlds, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """A move along a shortest route, but one time in five a random action, which also makes parked agents give way."""
    (merit, svo), (noise, _) = by_distance(worlds, rng), random_moves(worlds, rng)
    strays = rng.random(worlds.cells.shape) < _NOISE
    return np.where(strays[..., None], noise, merit), svo


def shield(worlds: Worlds, merit: np.ndarray) -> np.ndarray:
    """Actions [B, N] without any conflict, by PIBT (Okumura et al. 2022) on the given order of moves."""
    return shield_and_tries(worlds, np.argsort(-merit, axis=-1))[0]


def shield_and_tries(worlds: Worlds, ranking: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The same for actions in order [B, N, 5]. Also says how many each agent tried [B, N]: the rest had no effect."""
    turns = np.argsort(-worlds.urgency, axis=-1)
    return _pibt(worlds.walls, worlds.occupant, worlds.offsets, worlds.cells, turns, ranking)


@kernel
def _pibt(
    walls: np.ndarray, occupant: np.ndarray, step: np.ndarray, cells: np.ndarray, turns: np.ndarray, choices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each agent in turn reserves a cell, and its occupant chooses next. One that finds nothing stays, and its asker
    tries on. The chain of askers is a stack, since it can be as long as there are agents."""
    actions, tried = np.full(cells.shape, -1, np.int64), np.zeros(cells.shape, np.int64)
    askers = np.empty(cells.shape[1], np.int64)
    for world in range(len(cells)):
        taken, cell, action = walls[world].copy(), cells[world], actions[world]
        for first in turns[world]:
            askers[0], depth = first, 0 if action[first] < 0 else -1
            while depth >= 0:
                agent = askers[depth]
                if tried[world, agent] == NUM_ACTIONS:
                    action[agent], taken[cell[agent]], depth = 0, True, depth - 1
                    continue
                move = choices[world, agent, tried[world, agent]]
                tried[world, agent] += 1
                target = cell[agent] + step[move]
                other = occupant[world, target] if move else -1
                if taken[target] or (other >= 0 and action[other] > 0 and step[action[other]] == -step[move]):
                    continue
                action[agent], taken[target] = move, True
                if other >= 0 and action[other] < 0:
                    depth += 1
                    askers[depth] = other
                else:
                    depth = -1
    return actions, tried
