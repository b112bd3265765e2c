"""An instance's distances: the table that a search needs, and the lower bounds that a plan is held against."""

from collections.abc import Callable

import numpy as np

from envs.mapf.instances import Instance
from envs.mapf.routes import guide
from envs.mapf.swaps import Floor

_CELLS_AT_ONCE = 2**22  # agents times cells: a few hundredths of a second


def blank_floor(instance: Instance) -> Floor:
    """The map with a wall round it. Until `fill_distances`, the table is empty and the distances ignore walls."""
    walls = np.pad(instance.walls, 1, constant_values=True)
    width = walls.shape[1]
    step = np.array([0, 1, width, -1, -width], np.int32)
    closer = np.zeros((len(instance.starts), walls.size), np.uint8)  # pages never written take no memory
    starts, goals = (((points + 1) @ [width, 1]).astype(np.int32) for points in (instance.starts, instance.goals))
    manhattan = np.abs(instance.starts - instance.goals).sum(-1, dtype=np.int32)
    return Floor(walls.ravel(), step, closer, starts, goals, manhattan)


def rows_and_cols(floor: Floor, cells: np.ndarray) -> np.ndarray:  # [...] -> [..., 2]
    return np.stack(np.divmod(cells, floor.step[2]), axis=-1).astype(np.int16) - 1


def fill_distances(floor: Floor, is_over: Callable[[], bool]) -> bool:
    """False if the time was over before all agents had theirs."""
    count = max(_CELLS_AT_ONCE // len(floor.walls), 1)
    for first in range(0, len(floor.goals), count):
        if first > 0 and is_over():
            return False
        some = slice(first, first + count)
        starts, goals = floor.starts[some], floor.goals[some]
        floor.distances[some] = guide(floor.walls, floor.step, starts, goals, floor.closer[some])
    return True


def route_lengths(instance: Instance) -> np.ndarray:
    """Each agent's shortest route if it were alone. Their sum and maximum bound the sum of costs and the makespan."""
    floor = blank_floor(instance)
    ends = zip(floor.starts[:, None], floor.goals[:, None], strict=True)
    return np.concatenate([guide(floor.walls, floor.step, start, goal, floor.closer[:1]) for start, goal in ends])
