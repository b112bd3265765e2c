"""Scripted policies. A policy ranks the actions; without a shield the best is tried."""

from collections.abc import Callable

import numpy as np

from common.errors import require
from envs.mapf.worlds import NUM_ACTIONS, Worlds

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
    """Closer moves, then waiting, then the rest, with random ties. Behind a collision shield, this is PIBT."""
    noise, svo = random_moves(worlds, rng)
    bits = np.take_along_axis(worlds.closer, worlds.cells[..., None], axis=-1)
    return noise + 2 * (bits >> np.arange(NUM_ACTIONS) & 1) + (np.arange(NUM_ACTIONS) == 0), svo


def noisy_greedy(worlds: Worlds, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """A move along a shortest route, but one time in five a random action, which also makes parked agents give way."""
    (merit, svo), (noise, _) = by_distance(worlds, rng), random_moves(worlds, rng)
    strays = rng.random(worlds.cells.shape) < _NOISE
    return np.where(strays[..., None], noise, merit), svo
