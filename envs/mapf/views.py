"""What an agent sees: nine planes around it, and a vector.

Hints may turn or mirror a view: `action_map[a]` is the world's action that the agent calls `a`, and otherwise `a`.
"""

from typing import Any

import numpy as np

from envs.compiled import inline, kernel

NUM_PLANES, VECTOR_SIZE = 9, 7
OFFSETS = np.array([(0, 0), (0, 1), (1, 0), (0, -1), (-1, 0)])  # of each action
_GUIDED = 2  # guidance reaches so many rows and columns
_GUIDANCE_ORDER = (4, 2, 3, 1)


@inline
def offset_in_view(cell: Any, origin: Any, width: int, action_map: np.ndarray) -> tuple[int, int]:
    rows, cols = cell // width - origin // width, cell % width - origin % width
    down, right = action_map[2], action_map[1]
    return rows * OFFSETS[down, 0] + cols * OFFSETS[down, 1], rows * OFFSETS[right, 0] + cols * OFFSETS[right, 1]


@kernel
def draw_planes(
    walls: np.ndarray,
    occupant: np.ndarray,
    closer: np.ndarray,
    step: np.ndarray,
    cells: np.ndarray,
    goals: np.ndarray,
    svo: np.ndarray,
    action_maps: np.ndarray,
    radius: int,
) -> np.ndarray:
    """[B, N, 9, V, V]: walls, agents, own goal, their goals, the more selfish, and moves that lead no closer."""
    planes = np.zeros((*cells.shape, NUM_PLANES, 2 * radius + 1, 2 * radius + 1), np.uint8)
    for world, agent in np.ndindex(len(cells), cells.shape[1]):
        view, centre, action_map = planes[world, agent], cells[world, agent], action_maps[world, agent]
        view.ravel()[5 * (2 * radius + 1) ** 2 :] = 1
        for row in range(2 * radius + 1):
            for col in range(2 * radius + 1):
                cell = centre + (row - radius) * step[action_map[2]] + (col - radius) * step[action_map[1]]
                view[0, row, col], view[2, row, col] = walls[world, cell], cell == goals[world, agent]
                other = occupant[world, cell]
                if other >= 0:
                    view[1, row, col], view[4, row, col] = 1, svo[world, other] < svo[world, agent]
                if other >= 0 and other != agent:
                    down, right = offset_in_view(goals[world, other], centre, step[2], action_map)
                    view[3, radius + min(max(down, -radius), radius), radius + min(max(right, -radius), radius)] = 1
                if abs(row - radius) <= _GUIDED and abs(col - radius) <= _GUIDED:
                    for plane in range(4):
                        view[5 + plane, row, col] = 1 - (
                            closer[world, agent, cell] >> action_map[_GUIDANCE_ORDER[plane]] & 1
                        )
    return planes


@kernel
def draw_vectors(
    width: int, cells: np.ndarray, goals: np.ndarray, back: np.ndarray, action_maps: np.ndarray
) -> np.ndarray:
    """[B, N, 7]: the goal's direction, its distance d as d / (d + 10), and which move would undo the last."""
    vectors = np.zeros((*cells.shape, VECTOR_SIZE), np.float32)
    for world, agent in np.ndindex(len(cells), cells.shape[1]):
        vector, action_map = vectors[world, agent], action_maps[world, agent]
        down, right = offset_in_view(goals[world, agent], cells[world, agent], width, action_map)
        distance = np.sqrt(down**2 + right**2)
        vector[0], vector[1], vector[2] = down / max(distance, 1), right / max(distance, 1), distance / (distance + 10)
        for action in range(1, 5):
            vector[2 + action] = action_map[action] == back[world, agent]
    return vectors
