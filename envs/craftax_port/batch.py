"""Many games at once, in place. This is all that Python calls.

Shapes: B games.
"""

import numpy as np

from envs.compiled import threaded_kernel
from envs.craftax_port.game import is_over, play_step
from envs.craftax_port.state import WORLD
from envs.craftax_port.view import observe
from envs.craftax_port.worlds import generate_world


@threaded_kernel
def reset_games(
    worlds: np.ndarray,  # [B] records; those that are due must be zeros
    keys: np.ndarray,  # [B, 2] uint32
    due: np.ndarray,  # [B] bool
    bits: np.ndarray,  # [B, ...] the observations
    values: np.ndarray,
) -> None:
    for game in range(len(worlds)):
        if due[game]:
            generate_world(worlds[game], (np.int64(keys[game, 0]), np.int64(keys[game, 1])))  # type: ignore[arg-type]
            observe(worlds[game], bits[game], values[game])


@threaded_kernel
def step_games(
    worlds: np.ndarray,
    keys: np.ndarray,
    actions: np.ndarray,  # [B]
    bits: np.ndarray,
    values: np.ndarray,
    outcomes: np.ndarray,  # [B, 2 + achievements] the reward, whether the game is over, and what it has achieved
) -> None:
    for game in range(len(worlds)):
        world = worlds[game]
        key = np.int64(keys[game, 0]), np.int64(keys[game, 1])
        outcomes[game, 0] = play_step(world, np.int64(actions[game]), key)  # type: ignore[arg-type]
        outcomes[game, 1] = is_over(world)
        for achievement, achieved in enumerate(world.achieved):
            outcomes[game, 2 + achievement] = achieved
        observe(world, bits[game], values[game])


def compile_kernels() -> None:
    """Or load them from the cache, by calls on no games."""
    worlds, keys = np.zeros(0, WORLD), np.zeros((0, 2), np.uint32)
    bits, values = np.zeros((0, 1), np.uint8), np.zeros((0, 1), np.float32)
    reset_games(worlds, keys, np.zeros(0, bool), bits, values)
    step_games(worlds, keys, np.zeros(0, np.int32), bits, values, values)
