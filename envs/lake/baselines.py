"""Scripted walkers. In hard mode they are told their true position and the swap, so they are optimistic there."""

import numpy as np

from envs.compiled import kernel
from envs.lake.lakes import (
    ATTEMPT,
    CRACK,
    DOWN,
    HOLE,
    LEFT,
    MET,
    MOVES,
    RIGHT,
    STAY,
    SUCCESSES,
    SWAPPED,
    UP,
    Lakes,
    X,
    Y,
    distances,
)

NAMES = ("two-route", "explorer", "oracle")


@kernel
def _shortest_moves(blocked: np.ndarray, walkers: np.ndarray) -> np.ndarray:
    size, moves = blocked.shape[1], np.full(len(walkers), STAY)
    for lake in range(len(walkers)):
        distance, best = distances(blocked[lake]), size * size
        # Of equal ways it takes the one nearer the diagonal, where a detour crosses the fewest new cells.
        for move in (DOWN, RIGHT, UP, LEFT) if walkers[lake, X] <= walkers[lake, Y] else (RIGHT, DOWN, LEFT, UP):
            x, y = walkers[lake, X] + MOVES[move, 0], walkers[lake, Y] + MOVES[move, 1]
            if 0 <= x < size and 0 <= y < size and 0 <= distance[x, y] < best:
                moves[lake], best = move, distance[x, y]
    return moves


def scripted_actions(name: str, lakes: Lakes) -> np.ndarray:
    """An action for each lake.

    two-route: one way round the edge, and the other after a failure; this needs no memory beyond the last step.
    explorer: a shortest way round the holes that it has met; near the best that is possible without the map.
    oracle: a shortest way on the map.
    """
    walkers, last = lakes.walkers, lakes.rules.lake_size - 1
    if name == "two-route":
        right_first = (walkers[:, ATTEMPT] - walkers[:, SUCCESSES]) % 2 == 1
        moves = np.where(np.where(right_first, walkers[:, Y] == last, walkers[:, X] < last), DOWN, RIGHT)
    else:
        moves = _shortest_moves(lakes.ice & {"explorer": MET, "oracle": HOLE | CRACK}[name], walkers)
    return np.where(walkers[:, SWAPPED] & moves % 2, DOWN + RIGHT - moves, moves)
