"""The collision shield CS-PIBT (arXiv:2403.20300), which turns any order of each agent's actions into a safe step."""

import numpy as np

from envs.compiled import kernel
from envs.mapf.worlds import NUM_ACTIONS, Worlds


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
