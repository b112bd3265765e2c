"""An instance of the problem, and the limits of its size."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from common.errors import require

MAX_SIDE, MAX_AGENTS = 2048, 10_000
MAX_TABLE = 2**31  # agents times cells: the simulator keeps a byte for each pair


class Instance(NamedTuple):
    walls: np.ndarray  # [H, W] bool
    starts: np.ndarray  # [N, 2]
    goals: np.ndarray  # [N, 2]


def components(walls: np.ndarray) -> np.ndarray:
    """Numbers the connected free regions from 1; walls are 0."""
    return ndimage.label(~walls)[0]


def check_size(shape: tuple[int, ...], num_agents: int) -> None:
    require(1 <= num_agents <= MAX_AGENTS, f"{num_agents} agents are outside the limit of 1 to {MAX_AGENTS:,}")
    most = MAX_TABLE // (shape[0] * shape[1])
    require(num_agents <= most, f"the limit on a map of {shape[1]} x {shape[0]} is {most} agents: lower --num-agents")
