"""What happens when all agents move at once: who moves, who is blamed, and who stands in whose way."""

import numpy as np

from envs.compiled import kernel
from envs.mapf.routes import backward_steps

REACH = 4  # an agent can block those within so many rows and columns
_MAX_DETOUR = 10


@kernel
def resolve(
    occupant: np.ndarray,  # [B, C]
    step: np.ndarray,
    cells: np.ndarray,  # [B, N]
    targets: np.ndarray,  # [B, N] an agent's own cell if it waits or hits a wall
    svo: np.ndarray,  # [B, N] the mean level
    luck: np.ndarray,  # [B, N] decides among equal levels
) -> tuple[np.ndarray, np.ndarray]:
    """Who moves, and who is blamed. The more prosocial of two rivals both gives way and takes the blame."""
    moves, blamed = targets != cells, np.zeros(cells.shape, np.bool_)
    follower = np.empty(cells.shape[1], np.int32)
    for world in range(len(cells)):
        at, cell, target, level, moving = occupant[world], cells[world], targets[world], svo[world], moves[world]
        follower[:] = -1
        for agent in range(len(cell)):
            if target[agent] == cell[agent]:
                continue
            for action in range(1, 5):
                rival = at[target[agent] + step[action]]
                if rival >= 0 and rival != agent and target[rival] == target[agent]:
                    blamed[world, agent] |= level[agent] >= level[rival]
                    if (level[agent], luck[world, rival], agent) > (level[rival], luck[world, agent], rival):
                        moving[agent] = False
            ahead = at[target[agent]]
            if ahead >= 0 and target[ahead] == cell[agent]:
                moving[agent] = False
            if ahead >= 0 and moving[agent]:
                follower[ahead] = agent
        for agent in range(len(cell)):
            behind = -1 if moving[agent] else follower[agent]
            while behind >= 0 and moving[behind]:
                moving[behind] = False
                behind = follower[behind]
        for agent in range(len(cell)):
            ahead = at[target[agent]]
            if ahead >= 0 and ahead != agent and not moving[ahead]:
                blamed[world, agent] |= level[agent] >= level[ahead]
                blamed[world, ahead] |= level[ahead] >= level[agent]
    return moves, blamed


@kernel
def agents_around(occupant: np.ndarray, width: int, cell: int, found: np.ndarray) -> int:
    """List in `found` the other agents within REACH of a cell, and count them."""
    count = 0
    for row in range(cell - REACH * width, cell + (REACH + 1) * width, width):
        for other in range(row - REACH, row + REACH + 1):
            if occupant[other] >= 0 and other != cell:
                found[count] = occupant[other]
                count += 1
    return count


@kernel
def count_blocked(
    walls: np.ndarray, occupant: np.ndarray, closer: np.ndarray, step: np.ndarray, cells: np.ndarray, asked: np.ndarray
) -> np.ndarray:
    """For each asked agent, how many nearby ones it cuts off from their goals or sends on a long detour. [B, N]"""
    blocked, near = np.zeros(cells.shape, np.int32), np.empty((2 * REACH + 1) ** 2, np.int32)
    scratch = np.empty((3, 4 * walls.shape[1]), np.int32)
    for world in range(len(cells)):
        closed, cell = walls[world].copy(), cells[world]
        for agent in np.flatnonzero(asked[world]):
            others = near[: agents_around(occupant[world], step[2], cell[agent], near)]
            for other in others:
                closed[cell[other]] = True
            for other in others:
                table, start = closer[world, other], cell[other]
                if table[start] == 0:
                    continue
                closed[start] = False
                without = backward_steps(closed, table, step, start, len(closed), scratch)
                if without >= 0:
                    closed[cell[agent]] = True
                    if backward_steps(closed, table, step, start, without + _MAX_DETOUR // 2, scratch) < 0:
                        blocked[world, agent] += 1
                    closed[cell[agent]] = False
                closed[start] = True
            for other in others:
                closed[cell[other]] = False
    return blocked
